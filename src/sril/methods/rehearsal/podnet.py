"""PODNet: Pooled Outputs Distillation (Douillard et al., ECCV 2020), as its code has it."""

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.plugin import Offer
from sril.methods.rehearsal.base import Rehearsal
from sril.methods.rehearsal.imprinting import ImprintingSettings
from sril.networks.backbone import as_grid, unit
from sril.networks.heads import Network
from sril.parts.imprinting import balance, imprint, k_means_centres
from sril.parts.increment import Increment, OldClassesFrozen, Seen, adaptive_factor
from sril.parts.losses import cosine_distance, root
from sril.training.objective import Signals
from sril.training.task import Task


class PodnetSettings(ImprintingSettings):
    lambda_spatial: float = Field(3.0, ge=0)
    lambda_embedding: float = Field(1.0, ge=0)

    tuned = ("lambda_spatial", "lambda_embedding")


def pooled_distances(student: Tensor, teacher: Tensor) -> Tensor:
    """(batch,): the distance of two (batch, position, channel) maps, by row and column sums."""

    def pooled(feature_map: Tensor) -> Tensor:
        energy = as_grid(feature_map).float().square()
        return unit(torch.cat([energy.sum(1), energy.sum(2)], 1).flatten(1))

    return root((pooled(student) - pooled(teacher)).square().sum(1))


class PooledDistillation(OldClassesFrozen):
    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        view, skipped = self.network.backbone.by_position, self.network.backbone.class_tokens
        stages = [
            pooled_distances(view(own)[:, skipped:], view(other)[:, skipped:])
            for own, other in zip(seen.student.maps, seen.teacher.maps, strict=True)
        ]
        return {
            "spatial": torch.stack(stages).mean(),
            "embedding": cosine_distance(seen.student.embedding, seen.teacher.embedding),
        }


class Podnet(Rehearsal):
    Settings = PodnetSettings
    settings: PodnetSettings
    summary = "Distil each stage's maps, pooled along rows and columns."
    offers = Rehearsal.offers | Offer.IMPRINTED_HEAD | Offer.EMBEDDING_TERM

    def train_task(self, task: Task) -> None:
        teacher = self.teacher()
        self.network.head.grow(task.classes)
        if task.known_classes or self.settings.imprint_first_task:
            imprint(self.network, task, k_means_centres)
        task.train(self.main_stage(task, self.objective(task, teacher)))
        if task.known_classes and self.settings.finetune_epochs:
            balance(self.network, task, self.exemplars(task), self.settings)

    def increment(self, task: Task, teacher: Network) -> Increment:
        objective, chosen = PooledDistillation(self.network, teacher, task), self.settings
        factor = adaptive_factor(task)
        objective.weigh(
            spatial=factor * chosen.lambda_spatial, embedding=factor * chosen.lambda_embedding
        )
        return objective
