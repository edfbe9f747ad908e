"""WA: Weight Aligning (Zhao et al., CVPR 2020), as in PyCIL, which does not clip the weights."""

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.base import Task
from sril.methods.distillation import soft_cross_entropy
from sril.methods.incremental import Increment, Incremental, Seen
from sril.methods.rehearsal import LinearSettings
from sril.methods.trained import Share
from sril.networks.heads import Head, Network
from sril.training.stage import Signals


class WaSettings(LinearSettings):
    epochs: int = Field(170, ge=1)
    lr_drops: tuple[Share, ...] = (60 / 170, 100 / 170, 140 / 170)
    weight_decay: float = Field(2e-4, ge=0)


class LogitDistillation(Increment):
    """Classification and distillation, weighted by the shares of new and old classes."""

    def __init__(self, network: Network, teacher: Network, task: Task) -> None:
        super().__init__(network, teacher, task)
        new_share = len(task.taught_classes) / task.classes
        self.weigh(classification=new_share, distillation=1 - new_share)

    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        student, teacher = seen.student.logits, seen.teacher.logits
        return {"distillation": soft_cross_entropy(student, teacher, self.is_old)}


@torch.no_grad()
def align_weights(head: Head, known_classes: int) -> None:
    """Scale the added classes' rows to the earlier ones' mean length."""
    old, new = head.get_parameter("weight")[: head.classes].tensor_split([known_classes])
    if len(new):
        new *= old.norm(dim=1).mean() / new.norm(dim=1).mean()


class Wa(Incremental):
    Settings = WaSettings
    summary = "Distil the logits, then scale the new classes' weights to the old ones' length."

    def increment(self, task: Task, teacher: Network) -> Increment:
        return LogitDistillation(self.network, teacher, task)

    def after_increment(self, task: Task) -> None:
        align_weights(self.network.head, task.known_classes)
