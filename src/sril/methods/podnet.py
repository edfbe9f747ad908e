"""PODNet: Pooled Outputs Distillation (Douillard et al., ECCV 2020), as its code has it."""

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.base import Task
from sril.methods.distillation import cosine_distance, root
from sril.methods.imprinting import Imprinting, ImprintingSettings, OldClassesFrozen
from sril.methods.incremental import Increment, Seen, adaptive_factor
from sril.networks.backbone import as_grid, unit
from sril.networks.heads import Network
from sril.training.stage import Signals


class PodnetSettings(ImprintingSettings):
    lambda_spatial: float = Field(3.0, ge=0)
    lambda_embedding: float = Field(1.0, ge=0)

    tuned = ("lambda_spatial", "lambda_embedding")


def pooled_distances(student: Tensor, teacher: Tensor) -> Tensor:
    """Between two (sample, position, channel) maps, by their energy in each row and column."""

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


class Podnet(Imprinting):
    Settings = PodnetSettings
    settings: PodnetSettings
    summary = "Distil each stage's maps, pooled along rows and columns."
    distils_embedding = True

    def increment(self, task: Task, teacher: Network) -> Increment:
        objective, chosen = PooledDistillation(self.network, teacher, task), self.settings
        factor = adaptive_factor(task)
        objective.weigh(
            spatial=factor * chosen.lambda_spatial, embedding=factor * chosen.lambda_embedding
        )
        return objective
