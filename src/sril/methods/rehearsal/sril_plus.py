"""SRIL+, this project's own recipe. docs/methods.md describes it.

The trained head is joined by a discriminant of random features, whose statistics cover every
image taught. Later tasks train the last stages through both, and carry the statistics along.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from sril.data.images import ImageSet
from sril.methods.kind import MethodKind
from sril.methods.rehearsal.random_discriminant import (
    RandomDiscriminant,
    RandomDiscriminantSettings,
    imprint_means,
)
from sril.networks.backbone import Features
from sril.networks.classifiers import Classifier, Linear, OnColumns, Sum
from sril.networks.heads import ABSENT, Network, Output
from sril.networks.random_features import (
    RandomFeatures,
    RandomFeaturesThenEmbedding,
    cells_of,
)
from sril.parts.embedding_cache import EmbeddingCache
from sril.parts.increment import Increment, Seen
from sril.parts.losses import soft_cross_entropy
from sril.training.objective import Batch, Signals, paused
from sril.training.task import Task

_NEW_TO_STORED_AT_FULL_RATE = 2.5


class SrilPlusSettings(RandomDiscriminantSettings):
    first_epochs: int | None = Field(200, ge=1)
    first_lr: float | None = Field(0.1, gt=0)
    epochs: int = Field(4, ge=1)
    lr: float = Field(0.03, gt=0)
    muon: float = Field(0.25, ge=0)
    memory: int = Field(20, ge=1)

    classifier: Literal["combined"] = "combined"  # type: ignore[assignment]
    head_share: float = Field(0.125, gt=0)
    lambda_layout: float = Field(3.0, ge=0)
    lambda_logits: float = Field(1.0, ge=0)

    adapts: ClassVar[bool] = True
    """Whether later tasks train the backbone."""
    tuned = ("lambda_layout", "lambda_logits")
    pretrained_defaults: ClassVar[dict[str, Any]] = {"muon": 0.0}


class SrilFrozenSettings(SrilPlusSettings):
    adapts = False

    def unused(self) -> dict[str, str]:
        return super().unused() | dict.fromkeys(("muon", "lambda_layout"), "a frozen backbone")


class SrilPlus(RandomDiscriminant):
    Settings = SrilPlusSettings
    settings: SrilPlusSettings
    summary = "Adapt the last stages, and carry a discriminant of all images across the drift."

    def learn_later_task(self, task: Task) -> None:
        network, chosen = self.network, self.settings
        # A frozen backbone is its own teacher, and only the head needs copying.
        teacher = (
            self.teacher() if chosen.adapts else Network(network.backbone, deepcopy(network.head))
        )
        old = RandomFeaturesThenEmbedding(teacher.backbone, self.features)
        arrived, stored = (
            EmbeddingCache(task, old, task.images),
            EmbeddingCache(task, old, self.memory.images),
        )
        # 1. The discriminant takes in the new images, under the old network.
        self.add_statistics(task, arrived)
        # 2. New classes' weights start at their mean embeddings.
        network.head.grow(task.classes)
        columns = slice(chosen.random_features, None)
        embeddings = torch.cat(
            [r[:, columns] for each in (arrived, stored) for r, _ in each.parts()]
        )
        labels = np.concatenate([task.images.labels, self.memory.images.labels])
        usable = (labels >= task.known_classes) | (np.arange(len(labels)) >= len(task.images))
        imprint_means(network, task, embeddings[torch.from_numpy(usable)], labels[usable])
        # 3. The head and the last stages train through the sum of both classifiers.
        held = network.backbone.residual_stages()[:-2] if chosen.adapts else [network.backbone]
        with paused(weight for part in held for weight in part.parameters()):
            task.train(self.main_stage(task, self.increment(task, teacher)).with_muon(chosen.muon))
        # 4. The statistics follow the features to where training has moved them.
        if chosen.adapts:
            self.statistics.carry(self._before_and_after(task, arrived, stored))
            self.refit()

    def increment(self, task: Task, teacher: Network) -> Increment:
        chosen = self.settings
        teacher.head.reserve(task.classes)
        parts = self.features, self.fitted, chosen.head_share
        kind = Adaptation if chosen.adapts else HeadAdaptation
        objective = kind(
            Combined(self.network, *parts), Combined(teacher, *parts), task, self.memory.images
        )
        objective.weigh(layout=chosen.lambda_layout, logits=chosen.lambda_logits)
        return objective

    def classifiers(self) -> dict[str, Classifier]:
        """The head is trained to complement the discriminant, and is no classifier alone."""
        discriminant = super().classifiers()["discriminant"]
        head = OnColumns(self.wrapped_head(), slice(self.settings.random_features, None))
        combined = Sum(discriminant, head, self.settings.head_share)
        return {"combined": combined, "discriminant": discriminant}

    def _before_and_after(
        self, task: Task, *sets: EmbeddingCache
    ) -> Iterator[tuple[Tensor, Tensor]]:
        views, width = self.settings.views(), self.settings.random_features
        for before in sets:
            after = EmbeddingCache(task, self.encoder(), before.images, keep=False)
            for (then, _), (now, _) in zip(before.parts(views), after.parts(views), strict=True):
                yield then[:, :width], now[:, :width]


SRIL_FROZEN = MethodKind(
    SrilPlus,
    SrilFrozenSettings,
    "sril-plus with the backbone frozen after the first task.",
    shares_table_with="sril-plus",
)


class Combined(Network):
    """A network whose logits are the fixed discriminant's plus a share of its own head's."""

    class_weights: Tensor
    class_biases: Tensor

    def __init__(
        self, network: Network, features: RandomFeatures, discriminant: Linear, head_share: float
    ) -> None:
        super().__init__(network.backbone, network.head)
        self.random_features, self.head_share = features, head_share
        padding = len(self.head.active) - len(discriminant.bias)
        self.register_buffer("class_weights", F.pad(discriminant.weight, (0, 0, 0, padding)))
        self.register_buffer("class_biases", F.pad(discriminant.bias, (0, padding)))

    def forward(self, images: Tensor) -> Output:
        features = self.features(images)
        return self.combine(features, self.discriminant_logits(features))

    def discriminant_logits(self, features: Features) -> Tensor:
        with torch.autocast(features.embedding.device.type, enabled=False):
            random = self.random_features(cells_of(self.backbone, features.maps))
            return F.linear(random, self.class_weights, self.class_biases)

    def combine(self, features: Features, discriminant_logits: Tensor) -> Output:
        own = self.classify(features)
        logits = discriminant_logits + self.head_share * own.logits
        return own._replace(logits=logits.masked_fill(~self.head.active, ABSENT))


class Adaptation(Increment):
    """Cross-entropy, with the old classes' logits and the maps' layout held near the teacher's."""

    network: Combined
    teacher: Combined
    log_counts: Tensor
    pace: Tensor

    def __init__(self, network: Combined, teacher: Combined, task: Task, stored: ImageSet) -> None:
        super().__init__(network, teacher, task)
        network.eval()
        counts = torch.from_numpy((task.images + stored).labels).bincount(None, len(self.is_new))
        self.register_buffer("log_counts", counts.clamp(min=1).log())
        # A small task is mostly exemplars, which a full rate would overfit task after task.
        pace = len(task.images) / (_NEW_TO_STORED_AT_FULL_RATE * max(len(stored), 1))
        self.register_buffer("pace", torch.tensor(min(pace, 1.0)))

    def update_scales(self) -> dict[str, Tensor]:
        names = (name for name, _ in self.network.backbone.named_parameters("network.backbone"))
        rows = torch.where(self.is_new, 1.0, self.pace)[:, None, None]
        return {**dict.fromkeys(names, self.pace), "network.head.weight": rows}

    def losses(self, seen: Seen) -> Tensor:
        # Adding the log counts in training keeps the few exemplars from being outvoted.
        return F.cross_entropy(seen.student.logits + self.log_counts, seen.labels, reduction="none")

    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        network, own, other = self.network, seen.student, seen.teacher
        now, before = (
            network.random_features.layout(cells_of(network.backbone, each.maps))
            for each in (own, other)
        )
        return {
            "layout": F.mse_loss(now, before),
            "logits": soft_cross_entropy(own.logits, other.logits, self.is_old, temperature=1),
        }


class HeadAdaptation(Adaptation):
    """The same over a frozen backbone, whose one pass serves the student and the teacher."""

    def outputs(self, batch: Batch) -> tuple[Output, Output]:
        with torch.no_grad():
            features = self.network.features(batch.images)
            shared = self.network.discriminant_logits(features)
            teacher = self.teacher.combine(features, shared)
        self.before_forward(batch, teacher)
        return self.network.combine(features, shared), teacher
