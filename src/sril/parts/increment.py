"""The objective of a later task: a student beside its teacher, the network as the task found it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sril.networks.heads import Head, Network, Output
from sril.networks.lora import sharing_frozen_blocks
from sril.parts.losses import soft_cross_entropy
from sril.training import ranks
from sril.training.objective import Batch, Gradients, Objective, Signals
from sril.training.task import Task


def group_weights(members: Tensor) -> Tensor:
    """Weights that turn a sum over the batch into a mean over `members`, or 0 without any."""
    return members / ranks.mean(members.sum()).clamp(min=1e-6)


def adaptive_factor(task: Task) -> float:
    """sqrt(classes / new classes): distillation weighs more as the new classes' share falls."""
    return math.sqrt(task.classes / len(task.taught_classes))


def competing_classes(head: Head, task: Task) -> Tensor:
    """(capacity,): the task's classes. A single one has nothing to learn from but all the rest."""
    taught = torch.from_numpy(task.taught_classes)
    own = torch.zeros_like(head.active).index_fill(0, taught, True)
    return own if len(taught) > 1 else head.active.clone()


class Seen(NamedTuple):
    """One batch, as both networks saw it."""

    labels: Tensor
    student: Output
    teacher: Output
    new: Tensor
    """(batch,): 1 / n for the n samples of new classes, else 0. `(x * new).sum()` is a mean."""
    old: Tensor
    """(batch,): the same for samples of old classes."""


class Addition(nn.Module):
    """Loss terms or an update rule that any `Increment` can hold: see `Increment.additions`."""

    def before_forward(self, objective: Increment, batch: Batch, teacher: Output) -> None:
        """Edit weights in place, before the student sees the batch."""

    def losses(self, objective: Increment, batch: Batch, seen: Seen, losses: Tensor) -> Tensor:
        """(batch,): each sample's classification loss, in place of the objective's `losses`."""
        return losses

    def terms(self, objective: Increment, seen: Seen) -> Signals:
        """More scalar terms, or others in place of the objective's of the same names."""
        return {}

    def edit_gradients(self, objective: Increment, gradients: Gradients, batch: Batch) -> Gradients:
        """As `Objective.edit_gradients`."""
        return gradients

    def before_update(self, objective: Increment, signals: Signals) -> None:
        """As `Objective.before_update`."""


class Increment(Objective):
    """A weighted sum of named terms. A class is new if the task has images of it, else old."""

    is_new: Tensor
    """(capacity,): True for the columns of the logits that are new classes."""
    is_old: Tensor

    def __init__(self, network: Network, teacher: Network, task: Task) -> None:
        super().__init__(network)
        teacher.head.reserve(task.classes)  # Its logits get the student's shape.
        self.teacher = teacher.eval().requires_grad_(False)
        taught, active = torch.from_numpy(task.taught_classes), network.head.active
        self.register_buffer("is_new", torch.zeros_like(active).index_fill(0, taught, True))
        self.register_buffer("is_old", active & ~self.is_new)
        self.additions = nn.ModuleList()
        self.weights = nn.Module()
        self.weigh(classification=1)

    def weigh(self, **weights: float) -> None:
        """Add the terms of these names to the loss. Other terms are only reported."""
        for name, weight in weights.items():
            self.weights.register_buffer(name, torch.tensor(float(weight)))

    def losses(self, seen: Seen) -> Tensor:
        """(batch,): each sample's classification loss."""
        return self.network.head.losses(seen.student.logits, seen.labels)

    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        """The method's own scalar terms, by name and before their weights."""
        return {}

    def groups(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`Seen.new` and `Seen.old`."""
        is_new = self.is_new[labels].float()
        return group_weights(is_new), group_weights(1 - is_new)

    def outputs(self, batch: Batch) -> tuple[Output, Output]:
        """The student's output and the teacher's."""
        shared: dict[int, Tensor] = {}
        with torch.no_grad(), sharing_frozen_blocks(self.teacher.backbone, shared):
            teacher = self.teacher(batch.images)
        self.before_forward(batch, teacher)
        with sharing_frozen_blocks(self.network.backbone, shared):
            return self.network(batch.images), teacher

    def forward(self, batch: Batch) -> Signals:
        seen = Seen(batch.labels, *self.outputs(batch), *self.groups(batch.labels))
        losses = self.losses(seen)
        for addition in self._additions():
            losses = addition.losses(self, batch, seen, losses)
        with torch.autocast(batch.images.device.type, enabled=False):
            terms = {"classification": losses.mean(), **self.terms(seen, losses)}
            for addition in self._additions():
                terms |= addition.terms(self, seen)
        weighted = [weight * terms[name] for name, weight in self.weights.named_buffers()]
        return {"loss": sum(weighted[1:], weighted[0]), **terms}

    @torch.no_grad()
    def before_forward(self, batch: Batch, teacher: Output) -> None:
        for addition in self._additions():
            addition.before_forward(self, batch, teacher)

    def edit_gradients(self, gradients: Gradients, batch: Batch) -> Gradients:
        for addition in self._additions():
            gradients = addition.edit_gradients(self, gradients, batch)
        return gradients

    def before_update(self, signals: Signals) -> None:
        for addition in self._additions():
            addition.before_update(self, signals)

    def _additions(self) -> list[Addition]:
        return list(self.additions)  # type: ignore[arg-type]


class OldClassesFrozen(Increment):
    """An `Increment` in which the old classes' rows of the head stay as they are."""

    def update_scales(self) -> dict[str, Tensor]:
        axes = self.network.head.get_parameter("weight").ndim
        return {"network.head.weight": self.is_new.float().view(-1, *[1] * (axes - 1))}


class LogitDistillation(Increment):
    """Classification and Hinton's distillation, weighted by the shares of new and old classes."""

    def __init__(self, network: Network, teacher: Network, task: Task) -> None:
        super().__init__(network, teacher, task)
        new_share = len(task.taught_classes) / task.classes
        self.weigh(classification=new_share, distillation=1 - new_share)

    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        student, teacher = seen.student.logits, seen.teacher.logits
        return {"distillation": soft_cross_entropy(student, teacher, self.is_old)}
