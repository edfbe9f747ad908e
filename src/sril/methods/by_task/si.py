"""SI: Synaptic Intelligence (Zenke et al., 2017)."""

import torch
from pydantic import Field
from torch import Tensor, nn

from sril.methods.by_task.base import TaskMethod, TaskSettings
from sril.methods.by_task.tethered import Tethered
from sril.networks.backbone import Backbone
from sril.parts.by_task.axes import as_block
from sril.training.objective import Signals
from sril.training.task import Task

_SI_DAMPING = 0.1


class SiSettings(TaskSettings):
    lambda_si: float = Field(640.0, ge=0)
    tuned = ("lambda_si",)


class PathIntegral(nn.Module):
    """How much each entry of a weight has lowered the loss on its way."""

    start: Tensor
    previous: Tensor
    work: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("start", weight.detach().clone())
        self.register_buffer("previous", weight.detach().clone())
        self.register_buffer("work", torch.zeros_like(weight))

    def follow(self, weight: Tensor, gradient: Tensor) -> None:
        self.work.sub_(gradient * (weight - self.previous))

    def omega(self, weight: Tensor) -> Tensor:
        """A negative importance would push a weight away without bound, so it counts as 0."""
        return self.work.clamp(min=0) / ((weight.detach() - self.start).square() + _SI_DAMPING)


class AlongPaths(Tethered):
    def __init__(self, method: Si, index: int) -> None:
        super().__init__(method, index, method.settings.lambda_si)
        self.paths = nn.ModuleList(map(PathIntegral, method.shared_weights().values()))

    def before_update(self, signals: Signals) -> None:
        for _, weight, path in self.each(self.paths):
            path.previous.copy_(weight)

    def after_update(self, gradients: dict[str, Tensor], lr: Tensor) -> None:
        super().after_update(gradients, lr)
        for name, weight, path in self.each(self.paths):
            path.follow(weight, gradients[name])


class Si(TaskMethod):
    Settings = SiSettings
    settings: SiSettings
    summary = "By task: hold weights by how much they lowered the loss."

    def __init__(self, settings: SiSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.hold_importances()

    def train_task(self, task: Task, index: int) -> None:
        objective = AlongPaths(self, index)
        self.train_and_settle(task, objective)
        paths = objective.each(objective.paths)
        self.consolidate([as_block(path.omega(weight)) for _, weight, path in paths])
