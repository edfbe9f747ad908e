"""A-GEM: Averaged Gradient Episodic Memory (Chaudhry et al., ICLR 2019)."""

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.rehearsal.replaying import Replaying, ReplayingSettings
from sril.training.objective import Batch, Gradients, Objective
from sril.training.task import Task


class AgemSettings(ReplayingSettings):
    momentum: float = Field(0.0, ge=0, lt=1)
    """Momentum would carry on along directions that the projection has since ruled out."""


def _dot(one: Gradients, other: Gradients) -> Tensor:
    return torch.stack([(one[name] * other[name]).sum() for name in one]).sum()


def projected(gradients: Gradients, reference: Gradients) -> Gradients:
    """`gradients`, less any part of them that points against `reference`."""
    conflict = _dot(gradients, reference).clamp(max=0) / _dot(reference, reference).clamp(min=1e-30)
    return {name: gradient - conflict * reference[name] for name, gradient in gradients.items()}


class Projecting(Objective):
    """No step may raise the loss of a batch from memory."""

    def edit_gradients(self, gradients: Gradients, batch: Batch) -> Gradients:
        (replayed,) = batch.replayed
        loss = replayed.weight * self(Batch(replayed.images, replayed.labels))["loss"]
        return projected(gradients, self.gradients_of(loss))


class Agem(Replaying):
    Settings = AgemSettings
    summary = "A-GEM: remove the part of each step that would raise the memory's loss."

    def replay_objective(self, task: Task) -> Objective:
        return Projecting(self.network)

    def train_task(self, task: Task) -> None:
        if task.online:
            super().train_task(task)
            return
        # As in the paper, a task's images constrain only later tasks.
        self.add_classes(task)
        if len(self.memory):
            task.train(self.replay_stage(task, offering=False))
        else:
            task.train(self.main_stage(task, Objective(self.network)))
        self.memory.offer(task, self.capacity(task))
