"""Methods that train each later task beside a frozen copy of the network, the teacher."""

import math
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sril.methods.base import Task
from sril.methods.rehearsal import Rehearsal
from sril.networks.heads import Network, Output
from sril.training import ranks
from sril.training.stage import Batch, Objective, Signals


def group_weights(members: Tensor) -> Tensor:
    """Weights that turn a sum over the batch into a mean over `members`, or 0 without any."""
    return members / ranks.mean(members.sum()).clamp(min=1e-6)


def adaptive_factor(task: Task) -> float:
    """PODNet's factor on distillation, which grows as the new classes' share falls."""
    return math.sqrt(task.classes / len(task.taught_classes))


class Seen(NamedTuple):
    """One batch, as both networks saw it."""

    labels: Tensor
    student: Output
    teacher: Output
    new: Tensor
    """`group_weights` of the samples of new classes."""
    old: Tensor


class Addition(nn.Module):
    """A plug-in's part in each step of an `Increment`."""

    def before_forward(self, objective: "Increment", batch: Batch, teacher: Output) -> None:
        """Edit weights in place, before the student sees the batch."""

    def losses(self, objective: "Increment", batch: Batch, seen: Seen, losses: Tensor) -> Tensor:
        """Each sample's classification loss, given the host's."""
        return losses

    def terms(self, objective: "Increment", seen: Seen) -> Signals:
        """More terms, or others in place of the host's of the same names."""
        return {}

    def before_update(self, objective: "Increment", signals: Signals) -> None:
        """As `Objective.before_update`."""


class Increment(Objective):
    """A weighted sum of terms. A class is new if the task has images of it, and otherwise old."""

    is_new: Tensor
    is_old: Tensor

    def __init__(self, network: Network, teacher: Network, task: Task) -> None:
        super().__init__(network)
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
        """Each sample's classification loss."""
        return self.network.head.losses(seen.student.logits, seen.labels)

    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        """The method's own terms, by name and before their weights."""
        return {}

    def groups(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        is_new = self.is_new[labels].float()
        return group_weights(is_new), group_weights(1 - is_new)

    def forward(self, batch: Batch) -> Signals:
        with torch.no_grad():
            teacher = self.teacher(batch.images)
            for addition in self._additions():
                addition.before_forward(self, batch, teacher)
        seen = Seen(batch.labels, self.network(batch.images), teacher, *self.groups(batch.labels))
        losses = self.losses(seen)
        for addition in self._additions():
            losses = addition.losses(self, batch, seen, losses)
        with torch.autocast(batch.images.device.type, enabled=False):
            terms = {"classification": losses.mean(), **self.terms(seen, losses)}
            for addition in self._additions():
                terms |= addition.terms(self, seen)
        weighted = [weight * terms[name] for name, weight in self.weights.named_buffers()]
        return {"loss": sum(weighted[1:], weighted[0]), **terms}

    def before_update(self, signals: Signals) -> None:
        for addition in self._additions():
            addition.before_update(self, signals)

    def _additions(self) -> list[Addition]:
        return list(self.additions)  # type: ignore[arg-type]


class Incremental(Rehearsal):
    """Subclasses write `increment`. The first task has the classification loss alone."""

    def increment(self, task: Task, teacher: Network) -> Increment:
        """The objective of a later task."""
        return Increment(self.network, teacher, task)

    def teacher(self) -> Network:
        return deepcopy(self.network)

    def add_classes(self, task: Task) -> None:
        self.network.head.grow(task.classes)

    def after_increment(self, task: Task) -> None:
        """What follows the main stage of a later task."""

    def train_task(self, task: Task) -> None:
        teacher = self.teacher() if task.known_classes else None
        self.add_classes(task)
        if teacher is None:
            task.train(self.main_stage(task, Objective(self.network)))
            return
        teacher.head.reserve(task.classes)
        task.train(self.main_stage(task, self.increment(task, teacher)))
        self.after_increment(task)
