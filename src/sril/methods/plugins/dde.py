"""DDE: Distilling Causal Effect of Data (Hu et al., CVPR 2021), with its scripts' fixed shares."""

import math
from dataclasses import replace

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from sril.methods.plugin import Offer, Plugin, PluginSettings
from sril.methods.rehearsal.base import Rehearsal
from sril.networks.backbone import unit
from sril.networks.classifiers import ROWS_AT_ONCE, TrainedHead
from sril.networks.encoders import UnitEmbedding
from sril.networks.heads import Head, LocalSimilarityHead
from sril.parts.increment import Addition, Increment, Seen
from sril.training import ranks
from sril.training.objective import Batch, Signals
from sril.training.randomness import generator
from sril.training.stage import Stage
from sril.training.task import Task

_DRIFT_MOMENTUM = 0.9


class DdeSettings(PluginSettings):
    neighbours: int = Field(10, ge=1, le=100)
    removal_alpha: float = Field(0.5, ge=0)
    removal_beta: float = Field(1.0, ge=0, le=1)


def nearest_new(embeddings: Tensor, is_new: Tensor, count: int) -> Tensor:
    """For each row, the nearest other rows of new classes. Too few are repeated."""
    candidates, found = is_new.nonzero()[:, 0], []
    distinct = min(count, max(len(candidates) - 1, 1))
    targets = embeddings[candidates].T
    for rows in torch.arange(len(embeddings)).split(ROWS_AT_ONCE):
        cosines = (embeddings[rows] @ targets).masked_fill(rows[:, None] == candidates, -2)
        found.append(candidates[cosines.topk(distinct).indices])
    return torch.cat(found)[:, torch.arange(count) % distinct]


def colliding_losses(logits: Tensor, neighbours: Tensor, labels: Tensor) -> Tensor:
    """Half of each probability is the sample's own, and half the mean of its neighbours'."""
    theirs = neighbours.log_softmax(2).logsumexp(1) - math.log(neighbours.shape[1])
    mixed = torch.logaddexp(logits.log_softmax(1), theirs) - math.log(2)
    return -mixed.gather(1, labels[:, None])[:, 0]


class CollidingEffect(Addition):
    drifts: Tensor
    """The running mean embedding of the task before, and of this one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("drifts", torch.zeros(2, width))

    def losses(self, objective: Increment, batch: Batch, seen: Seen, losses: Tensor) -> Tensor:
        assert batch.companions is not None
        head, logits = objective.network.head, seen.student.logits
        with torch.no_grad():
            theirs = objective.network(batch.companions).logits.unflatten(0, (len(logits), -1))
        if isinstance(head, LocalSimilarityHead):
            return head.losses((logits + theirs.mean(1)) / 2, seen.labels)
        return colliding_losses(logits, theirs, seen.labels)

    @torch.no_grad()
    def terms(self, objective: Increment, seen: Seen) -> Signals:
        self.drifts[1] = _DRIFT_MOMENTUM * self.drifts[1] + ranks.mean(
            seen.student.embedding.mean(0)
        )
        return {}


class WithoutDrift(TrainedHead):
    """Takes out of each logit what the direction of recent training alone would give it."""

    directions: Tensor
    effects: Tensor

    def __init__(self, head: Head, drifts: Tensor, alpha: float, beta: float) -> None:
        super().__init__(head)
        shares = alpha * torch.tensor([[1 - beta], [beta]])
        self.register_buffer("directions", unit(drifts))
        self.register_buffer("effects", shares * super().logits(drifts).detach())

    def logits(self, embedding: Tensor) -> Tensor:
        return super().logits(embedding) - unit(embedding) @ self.directions.T @ self.effects


class Dde(Plugin):
    Options = DdeSettings
    summary = "Classify each image with its neighbours in the old space, and remove the drift."
    needs = Offer.TEACHER | Offer.IMPRINTED_HEAD

    def __init__(self, host: Rehearsal) -> None:
        super().__init__(host)
        self.colliding = host.colliding = CollidingEffect(host.network.backbone.width)

    def add_to_objective(self, task: Task, objective: Increment) -> None:
        last = self.colliding.drifts[1]
        self.colliding.drifts = torch.stack([last, torch.zeros_like(last)])
        objective.additions.append(self.colliding)

    def wrap_stage(self, task: Task, stage: Stage) -> Stage:
        """Each epoch finds every image's neighbours afresh, among augmented images."""
        objective, augmentation = stage.objective, self.settings.augmentation()
        if not isinstance(objective, Increment):
            return stage
        encoder = UnitEmbedding(objective.teacher.backbone)
        is_new = torch.from_numpy(np.isin(stage.images.labels, task.taught_classes))

        def neighbours(epoch: int) -> Tensor:
            random = generator(task.seed, task.number, "neighbours", epoch)

            def augmented(pixels: Tensor) -> Tensor:
                noise = augmentation.draw(len(pixels), random)
                return augmentation(pixels, noise.to(pixels.device))

            embeddings = task.embed(encoder, stage.images, augmented)
            return nearest_new(embeddings, is_new, self.settings.neighbours)

        return replace(stage, companions=neighbours)

    def wrap_classifier(self, classifier: TrainedHead) -> TrainedHead:
        shares = self.settings.removal_alpha, self.settings.removal_beta
        return WithoutDrift(classifier.head, self.colliding.drifts, *shares)
