"""EWC (Kirkpatrick et al., 2017), SI (Zenke et al., 2017) and MAS (Aljundi et al., 2018)."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from sril.methods.base import Task
from sril.methods.tasks.axes import as_block
from sril.methods.tasks.base import TaskSettings
from sril.methods.tasks.consolidation import Consolidating, Tethered
from sril.training.randomness import generator
from sril.training.sensitivity import Score, mean_sensitivity
from sril.training.stage import Signals

_SI_DAMPING = 0.1


class SampledSettings(TaskSettings):
    importance_images: int = Field(1024, ge=1)


class _Sampled(Consolidating):
    settings: SampledSettings

    def sensitivity(self, task: Task, index: int, score: Score, power: int) -> list[Tensor]:
        """For each shared weight, the mean over images of |gradient of `score`| ** power."""
        order = torch.randperm(len(task.images), generator=generator(task.seed, task.number))
        images = task.images[np.sort(order[: self.settings.importance_images].numpy())]
        names = [name.removeprefix("network.") for name in self.shared_weights()]
        rows, execution = self.labels_of(index), task.trainer.execution
        means = mean_sensitivity(self.network, names, rows, images, score, power, execution)
        return [as_block(mean) for mean in means]


class EwcSettings(SampledSettings):
    lambda_ewc: float = Field(1000.0, ge=0)
    tuned = ("lambda_ewc",)


def log_likelihood(logits: Tensor, is_true: Tensor) -> Tensor:
    return (logits.log_softmax(0) * is_true).sum()


class Ewc(_Sampled):
    Settings = EwcSettings
    settings: EwcSettings
    summary = "By task: hold weights by their Fisher information."

    def train_task(self, task: Task, index: int) -> None:
        self.train_and_settle(task, Tethered(self, index, self.settings.lambda_ewc / 2))
        fisher = self.sensitivity(task, index, log_likelihood, power=2)
        self.consolidate([block / 2 for block in fisher], kept=0.5)


class MasSettings(SampledSettings):
    lambda_mas: float = Field(0.35, ge=0)
    tuned = ("lambda_mas",)


def squared_output(logits: Tensor, is_true: Tensor) -> Tensor:
    return logits.square().sum()


class Mas(_Sampled):
    Settings = MasSettings
    settings: MasSettings
    summary = "By task: hold weights by the output's sensitivity to them."

    def train_task(self, task: Task, index: int) -> None:
        self.train_and_settle(task, Tethered(self, index, self.settings.lambda_mas))
        self.consolidate(self.sensitivity(task, index, squared_output, power=1))


class SiSettings(TaskSettings):
    lambda_si: float = Field(640.0, ge=0)
    tuned = ("lambda_si",)


class Path(nn.Module):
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
    def __init__(self, method: "Si", index: int) -> None:
        super().__init__(method, index, method.settings.lambda_si)
        self.paths = nn.ModuleList(map(Path, method.shared_weights().values()))

    def before_update(self, signals: Signals) -> None:
        for _, weight, path in self.each(self.paths):
            path.previous.copy_(weight)

    def after_update(self, gradients: dict[str, Tensor], lr: Tensor) -> None:
        super().after_update(gradients, lr)
        for name, weight, path in self.each(self.paths):
            path.follow(weight, gradients[name])


class Si(Consolidating):
    Settings = SiSettings
    settings: SiSettings
    summary = "By task: hold weights by how much they lowered the loss."

    def train_task(self, task: Task, index: int) -> None:
        objective = AlongPaths(self, index)
        self.train_and_settle(task, objective)
        paths = objective.each(objective.paths)
        self.consolidate([as_block(path.omega(weight)) for _, weight, path in paths])
