"""Holding shared weights near where they were, by `lambda * sum(Omega * change^2)`.

ALICE, EWC, SI and MAS differ in how they measure Omega. The penalty is applied in closed form
after each update, which is stable for any lambda.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sril.methods.tasks.axes import Axes, as_block, like_weight
from sril.methods.tasks.base import TaskMethod
from sril.methods.tasks.objectives import WithinTask
from sril.networks.backbone import Backbone


class Importance(nn.Module):
    """What earlier tasks need of one weight tensor: Omega, along some axes."""

    omega: Tensor

    def __init__(self, weight: Tensor, rotatable: bool) -> None:
        super().__init__()
        shape = as_block(weight).shape
        self.register_buffer("omega", torch.zeros(shape))
        self.axes = Axes.unturned(shape, rotatable)


class Tether(nn.Module):
    anchor: Tensor
    stiffness: Tensor

    def __init__(self, anchor: Tensor, importance: Importance, strength: float) -> None:
        super().__init__()
        self.register_buffer("anchor", anchor)
        self.register_buffer("stiffness", (strength * importance.omega).contiguous())
        self.axes = importance.axes

    def pull(self, weight: Tensor, lr: Tensor) -> None:
        """Divide the change by `1 + 2 * lr * lambda * Omega`."""
        change = self.axes.coordinates(as_block(weight - self.anchor))
        taken_back = change - change / (1 + 2 * lr * self.stiffness)
        weight.sub_(like_weight(self.axes.block(taken_back), weight))


class Tethered(WithinTask):
    """A first task has tethers too, with no stiffness, so that all tasks share compiled code."""

    def __init__(self, method: "Consolidating", index: int, strength: float) -> None:
        super().__init__(method.network, method.task_of_class, index)
        shared = method.shared_weights()
        self.names = list(shared)
        # Decay pulls towards the anchors: towards zero, it would wear away what was learned.
        self.tethers = nn.ModuleList(
            Tether(weight.detach() * bool(method.consolidated), importance, strength)
            for weight, importance in zip(shared.values(), method.importances, strict=True)
        )

    def each(self, *lists: Any) -> Iterator[tuple[Any, ...]]:
        """Each shared weight's name and tensor, with its entry in each of `lists`."""
        parameters = dict(self.named_parameters())
        return zip(self.names, map(parameters.get, self.names), *lists, strict=True)

    def decay_origins(self) -> dict[str, Tensor]:
        return {name: tether.anchor for name, _, tether in self.each(self.tethers)}

    def after_update(self, gradients: dict[str, Tensor], lr: Tensor) -> None:
        for _, weight, tether in self.each(self.tethers):
            tether.pull(weight, lr)


class Consolidating(TaskMethod):
    importances: Any
    consolidated: Tensor
    """How many times Omega has been added to."""

    def __init__(self, settings: Any, backbone: Backbone, rotatable: bool = False) -> None:
        super().__init__(settings, backbone)
        self.importances = nn.ModuleList(
            Importance(weight, rotatable) for weight in self.shared_weights().values()
        )
        self.register_buffer("consolidated", torch.tensor(0))

    def consolidate(self, measured: list[Tensor], kept: float = 1.0) -> None:
        """Add a task's Omega, a block for each shared weight, to a share of the earlier one."""
        for importance, omega in zip(self.importances, measured, strict=True):
            importance.omega = kept * importance.omega + omega
        self.consolidated += 1
