"""Holding shared weights near where they were, by `lambda * sum(Omega * change^2)`.

ALICE, EWC, SI and MAS differ in how they measure Omega. The penalty is applied in closed form
after each update, which is stable for any lambda.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sril.parts.by_task.axes import Axes, as_block, like_weight


class Importance(nn.Module):
    """Omega for one weight tensor: how much earlier tasks depend on each of its coordinates."""

    omega: Tensor

    def __init__(self, weight: Tensor, rotatable: bool) -> None:
        super().__init__()
        shape = as_block(weight).shape
        self.register_buffer("omega", torch.zeros(shape))
        self.axes = Axes.identity(shape, rotatable)


class Tether(nn.Module):
    """Pulls one weight tensor back towards its anchor, harder where it is more important."""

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


class Importances(nn.ModuleList):
    """The `Importance` of each shared weight, summed over the tasks so far."""

    def tethers(self, anchors: Iterable[Tensor], strength: float) -> nn.ModuleList:
        pairs: Any = zip(anchors, self, strict=True)
        return nn.ModuleList(Tether(anchor, importance, strength) for anchor, importance in pairs)

    def add(self, measured: list[Tensor], kept: float) -> None:
        """Add a task's Omega, a block for each shared weight, to the share `kept` of the last."""
        pairs: Any = zip(self, measured, strict=True)
        for importance, omega in pairs:
            importance.omega = kept * importance.omega + omega
