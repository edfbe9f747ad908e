"""LUCIR: Learning a Unified Classifier Incrementally via Rebalancing (Hou et al., CVPR 2019)."""

import math
from dataclasses import replace
from typing import Literal

from pydantic import Field
from torch import Tensor

from sril.methods.plugin import Offer
from sril.methods.rehearsal.base import Rehearsal
from sril.methods.rehearsal.imprinting import ImprintingSettings
from sril.networks.heads import ABSENT, CosineHead, Network
from sril.parts.imprinting import balance, imprint, mean_direction
from sril.parts.increment import Increment, OldClassesFrozen, Seen
from sril.parts.losses import cosine_distance
from sril.training.objective import Signals
from sril.training.stage import Decay, Schedule
from sril.training.task import Task

_MARGIN = 0.5
_HARD_NEGATIVES = 2


class LucirSettings(ImprintingSettings):
    head: Literal["cosine"] = "cosine"  # type: ignore[assignment]
    decay: Decay = "steps"
    gradient_clamp: float | None = Field(None, gt=0)
    lambda_embedding: float = Field(5.0, ge=0)
    finetune_epochs: int = Field(0, ge=0)
    finetune_lr: float = Field(0.01, gt=0)

    tuned = ("lambda_embedding",)

    def balancing_schedule(self) -> Schedule:
        return replace(super().balancing_schedule(), decay="steps", drops=(0.5,))


def ranking_losses(cosines: Tensor, labels: Tensor, is_new: Tensor) -> Tensor:
    """For each sample, how far the nearest new classes reach inside its own class's margin."""
    rivals = cosines.masked_fill(~is_new, ABSENT).topk(_HARD_NEGATIVES).values
    intrusions = (_MARGIN - cosines.gather(1, labels[:, None]) + rivals).relu()
    return intrusions.sum(1) / is_new.sum().clamp(max=_HARD_NEGATIVES)


class LessForgetting(OldClassesFrozen):
    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        head, embedding = self.network.head, seen.student.embedding
        assert isinstance(head, CosineHead)
        ranking = ranking_losses(head.cosines(embedding), seen.labels, self.is_new)
        return {
            "embedding": cosine_distance(embedding, seen.teacher.embedding),
            "ranking": (ranking * seen.old).sum(),
        }


class Lucir(Rehearsal):
    Settings = LucirSettings
    settings: LucirSettings
    summary = "A cosine head, embedding distillation and a margin against new classes."
    offers = Rehearsal.offers | Offer.IMPRINTED_HEAD | Offer.EMBEDDING_TERM

    def train_task(self, task: Task) -> None:
        teacher = self.teacher()
        self.network.head.grow(task.classes)
        if task.known_classes or self.settings.imprint_first_task:
            imprint(self.network, task, mean_direction)
        task.train(self.main_stage(task, self.objective(task, teacher)))
        if task.known_classes and self.settings.finetune_epochs:
            balance(self.network, task, self.exemplars(task), self.settings, batch_norm="fixed")

    def increment(self, task: Task, teacher: Network) -> Increment:
        objective, new = LessForgetting(self.network, teacher, task), len(task.taught_classes)
        factor = math.sqrt((task.classes - new) / new)
        objective.weigh(embedding=self.settings.lambda_embedding * factor, ranking=1)
        return objective
