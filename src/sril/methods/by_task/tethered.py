"""What ALICE, EWC, SI and MAS share: an objective whose shared weights are tethered."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from sril.methods.by_task.base import TaskMethod, TaskSettings
from sril.parts.by_task.axes import as_block
from sril.parts.by_task.within_task import WithinTask
from sril.training.randomness import generator
from sril.training.sensitivity import Score, mean_sensitivity
from sril.training.task import Task


class Tethered(WithinTask):
    """Classification, with each shared weight pulled towards where the task found it.

    In a first task the pull has zero strength, so that all tasks share compiled code.
    """

    def __init__(self, method: TaskMethod, index: int, strength: float) -> None:
        super().__init__(method.network, method.task_of_class, index)
        shared = method.shared_weights()
        self.names = list(shared)
        anchors = (weight.detach() * bool(method.consolidated) for weight in shared.values())
        self.tethers = method.importances.tethers(anchors, strength)

    def each(self, *lists: Any) -> Iterator[tuple[Any, ...]]:
        """Each shared weight's name and tensor, with its entry in each of `lists`."""
        parameters = dict(self.named_parameters())
        return zip(self.names, map(parameters.get, self.names), *lists, strict=True)

    def decay_origins(self) -> dict[str, Tensor]:
        """Decay pulls towards the anchors: towards zero, it would wear away what was learned."""
        return {name: tether.anchor for name, _, tether in self.each(self.tethers)}

    def after_update(self, gradients: dict[str, Tensor], lr: Tensor) -> None:
        for _, weight, tether in self.each(self.tethers):
            tether.pull(weight, lr)


class SampledSettings(TaskSettings):
    importance_images: int = Field(1024, ge=1)


def sensitivity(
    method: TaskMethod, task: Task, index: int, score: Score, power: int
) -> list[Tensor]:
    """For each shared weight, the mean of |d `score` / d weight| ** power over some images."""
    chosen: Any = method.settings
    order = torch.randperm(len(task.images), generator=generator(task.seed, task.number))
    images = task.images[np.sort(order[: chosen.importance_images].numpy())]
    names = [name.removeprefix("network.") for name in method.shared_weights()]
    classes, execution = method.labels_of(index), task.trainer.execution
    means = mean_sensitivity(
        method.network, names, classes, images, score, power, execution, chosen.batch_size
    )
    return [as_block(mean) for mean in means]
