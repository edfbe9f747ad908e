"""LUCIR: Learning a Unified Classifier Incrementally via Rebalancing (Hou et al., CVPR 2019)."""

import math
from dataclasses import replace
from typing import Literal

from pydantic import Field
from torch import Tensor

from sril.methods.base import Task
from sril.methods.distillation import cosine_distance
from sril.methods.imprinting import Imprinting, ImprintingSettings, OldClassesFrozen
from sril.methods.incremental import Increment, Seen
from sril.networks.backbone import unit
from sril.networks.heads import ABSENT, CosineHead, Head, Network
from sril.training.stage import Decay, Signals, Stage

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


class Lucir(Imprinting):
    Settings = LucirSettings
    settings: LucirSettings
    summary = "A cosine head, embedding distillation and a margin against new classes."
    distils_embedding = True

    def make_head(self, width: int) -> Head:
        return CosineHead(width, self.settings.head_scale, self.settings.learn_head_scale)

    def imprint(self, embeddings: Tensor) -> Tensor:
        return unit(unit(embeddings).mean(0))

    def increment(self, task: Task, teacher: Network) -> Increment:
        objective, new = LessForgetting(self.network, teacher, task), len(task.taught_classes)
        factor = math.sqrt((task.classes - new) / new)
        objective.weigh(embedding=self.settings.lambda_embedding * factor, ranking=1)
        return objective

    def balancing_stage(self, task: Task) -> Stage:
        stage = super().balancing_stage(task)
        self.network.eval()
        return replace(stage, schedule=replace(stage.schedule, decay="steps", drops=(0.5,)))
