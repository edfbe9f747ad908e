"""FOSTER: Feature Boosting and Compression (Wang et al., ECCV 2022), with its augmentation."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from sril.methods.plugin import Offer
from sril.methods.rehearsal.base import LinearSettings, Rehearsal
from sril.networks.backbone import Backbone
from sril.networks.classifiers import Classifier, TrainedHead
from sril.networks.encoders import FinalEmbedding
from sril.networks.expansion import expanded, shaped_like
from sril.networks.heads import Head, Network
from sril.parts.auxiliary import WithAuxiliaryHead
from sril.parts.losses import TEMPERATURE, soft_cross_entropy
from sril.parts.optimisation import Share
from sril.parts.validation import Validation
from sril.training.objective import Batch, Objective, Signals
from sril.training.stage import Decay, Schedule
from sril.training.task import Task


class FosterSettings(LinearSettings):
    epochs: int = Field(170, ge=1)
    first_epochs: int | None = Field(200, ge=1)
    compression_share: float = Field(130 / 170, gt=0)
    decay: Decay = "cosine"
    auto_augment: bool = True
    cutout: float = Field(0.5, ge=0, lt=1)
    boosting_beta: Share = 0.94
    compression_beta: Share = 0.97
    keep_boosted: bool = False

    benchmark_defaults: ClassVar[dict[str, Any]] = {
        "keep_boosted": True,
    }
    # The policy was searched on CIFAR, and it destroys the colours that tell products apart.
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "auto_augment": False,
        "cutout": 0.0,
    }

    def compression_schedule(self) -> Schedule:
        epochs = max(round(self.compression_share * self.epochs), 1)
        return replace(self.schedule(first_task=False), epochs=epochs)

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        steps = super().planned_steps(new_images, old_images, old_classes)
        return steps + (
            steps // self.epochs * self.compression_schedule().epochs if old_classes else 0
        )


def class_weights(counts: Tensor, beta: float, capacity: int) -> Tensor:
    """The inverse of each class's effective number of images, with a mean of 1."""
    weights = (1 - beta) / (1 - beta ** counts.clamp(min=1).float())
    return F.pad(weights / weights.mean(), (0, capacity - len(weights)), value=1)


def compression_loss(student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
    targets = F.normalize((teacher / TEMPERATURE).softmax(1) * weights, p=1)
    return -(targets * (student / TEMPERATURE).log_softmax(1)).sum(1).mean()


class Boosting(WithAuxiliaryHead):
    class_weights: Tensor

    def __init__(self, boosted: Network, old_head: Head, weights: Tensor) -> None:
        super().__init__(boosted, torch.arange(boosted.head.classes))
        self.old_head = old_head.requires_grad_(False)
        self.register_buffer("class_weights", weights)

    def forward(self, batch: Batch) -> Signals:
        output = self.network(batch.images)
        before = self.old_head(output.embedding[:, : -self.newest_width].detach()).float()
        terms = {
            "classification": F.cross_entropy(output.logits / self.class_weights, batch.labels),
            "auxiliary": self.auxiliary_loss(output, batch.labels),
            "distillation": soft_cross_entropy(output.logits, before, self.old_head.active),
        }
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}


class Compression(Objective):
    class_weights: Tensor

    def __init__(self, student: Network, boosted: Network, weights: Tensor) -> None:
        super().__init__(student)
        self.teacher = boosted.eval().requires_grad_(False)
        self.register_buffer("class_weights", weights)

    def forward(self, batch: Batch) -> Signals:
        student, teacher = (
            network(batch.images).logits for network in (self.network, self.teacher)
        )
        return {"loss": compression_loss(student, teacher, self.class_weights)}


class Foster(Rehearsal):
    Settings = FosterSettings
    settings: FosterSettings
    summary = "Boost with a second backbone, then compress both into one."
    offers = Offer.MEMORY
    boosted: Network | None

    def __init__(self, settings: FosterSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.register_module("boosted", None)

    def train_task(self, task: Task) -> None:
        network, chosen = self.network, self.settings
        if not task.known_classes:
            network.head.grow(task.classes)
            task.train(self.main_stage(task, Objective(network)))
            return
        # Boosting: a second backbone learns what the frozen first one gets wrong.
        network.head.reserve(task.classes)
        self.boosted, images = expanded(network, task.classes), task.images + self.memory.images
        counts = torch.from_numpy(images.labels).bincount(minlength=task.classes)
        boosting, compressing = (
            class_weights(counts, beta, len(network.head.active))
            for beta in (chosen.boosting_beta, chosen.compression_beta)
        )
        task.train(self.main_stage(task, Boosting(self.boosted, deepcopy(network.head), boosting)))
        # Compression: the single network learns to imitate the pair.
        network.head.grow(task.classes)
        objective = Compression(network, self.boosted, compressing)
        stage = self.stage("compression", objective, images, chosen.compression_schedule())
        task.train(stage.with_weight_decay(0))

    def update_memory(self, task: Task) -> None:
        """The boosted network herds, as in the authors' code."""
        self.memory.store(self.exemplars(task, (self.boosted or self.network).backbone))
        if not self.settings.keep_boosted:
            self.boosted = None

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        self.boosted = None
        return super().forget(new_label_of, photos, task)

    def also_scored(self) -> dict[str, tuple[nn.Module, Classifier]]:
        network = self.boosted or self.network
        scored = FinalEmbedding(network.backbone), TrainedHead(network.head)
        return {"boosted": scored} if self.settings.keep_boosted else {}

    def make_room(self, tensors: Mapping[str, Tensor]) -> None:
        saved = "boosted.head.weight" in tensors
        self.boosted = shaped_like(tensors, "boosted", self.network.backbone) if saved else None
