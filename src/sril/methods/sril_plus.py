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
from torch import Tensor, nn
from torch.nn import functional as F

from sril.data.images import ImageSet
from sril.methods.base import Task
from sril.methods.class_statistics import ClassStatistics
from sril.methods.distillation import soft_cross_entropy
from sril.methods.incremental import Increment, Incremental, Seen
from sril.methods.rehearsal import RehearsalSettings
from sril.methods.samples import Samples
from sril.methods.validation import Validation
from sril.networks.backbone import Backbone, unit
from sril.networks.classifiers import Classifier, Linear, OnColumns, Sum
from sril.networks.heads import ABSENT, Network, Output
from sril.networks.random_features import (
    Cells,
    RandomFeatures,
    RandomFeaturesThenEmbedding,
    cells_of,
)
from sril.training.randomness import generator
from sril.training.stage import Objective, Signals, Stage, paused

_IMAGES_AT_ONCE = 4096
_IMAGES_FOR_SCALE = 2000
_NEW_TO_STORED_AT_FULL_RATE = 2.5


class SrilPlusSettings(RehearsalSettings):
    first_epochs: int | None = Field(200, ge=1)
    first_lr: float | None = Field(0.1, gt=0)
    first_muon: float = Field(0.35, ge=0)
    epochs: int = Field(4, ge=1)
    lr: float = Field(0.03, gt=0)
    muon: float = Field(0.25, ge=0)
    memory: int = Field(20, ge=1)

    head: Literal["lsc"] = "lsc"
    imprint_first_task: bool = False
    proxies: Literal[1] = 1
    head_scale: float = Field(10.0, gt=0)
    learn_head_scale: bool = False
    classifier: Literal["combined"] = "combined"  # type: ignore[assignment]
    random_features: int = Field(4096, ge=2, le=20_000)
    discriminant_scale: float = Field(5.0, gt=0)
    head_share: float = Field(0.125, gt=0)
    lambda_layout: float = Field(3.0, ge=0)
    lambda_logits: float = Field(1.0, ge=0)

    tuned = ("lambda_layout", "lambda_logits")
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        **RehearsalSettings.pretrained_defaults,
        "imprint_first_task": True,
        "first_muon": 0.0,
        "muon": 0.0,
    }


class Combined(Network):
    """A network whose logits are the fixed discriminant's plus a share of its own head's."""

    class_weights: Tensor
    class_biases: Tensor

    def __init__(self, network: Network, method: "SrilPlus") -> None:
        super().__init__(network.backbone, network.head)
        self.random_features, self.head_share = method.features, method.settings.head_share
        weights, biases = method.fitted.weight, method.fitted.bias
        padding = len(network.head.active) - len(biases)
        self.register_buffer("class_weights", F.pad(weights, (0, 0, 0, padding)))
        self.register_buffer("class_biases", F.pad(biases, (0, padding)))

    def forward(self, images: Tensor) -> Output:
        own, embedding, maps = super().forward(images)
        with torch.autocast(images.device.type, enabled=False):
            features = self.random_features(cells_of(self.backbone, maps))
            logits = F.linear(features, self.class_weights, self.class_biases)
        logits = (logits + self.head_share * own).masked_fill(~self.head.active, ABSENT)
        return Output(logits, embedding, maps)


class Adaptation(Increment):
    """Cross-entropy, with the old classes' logits and the maps' layout held near the teacher's."""

    network: Combined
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


class SrilPlus(Incremental):
    Settings = SrilPlusSettings
    settings: SrilPlusSettings
    summary = "Adapt the last stages, and carry a discriminant of all images across the drift."
    adapts: ClassVar[bool] = True

    def __init__(self, settings: SrilPlusSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.features = RandomFeatures()
        self.statistics = ClassStatistics(settings.random_features)
        self.fitted = Linear(torch.zeros(0, settings.random_features), torch.zeros(0))

    def train_task(self, task: Task) -> None:
        if not task.known_classes:
            super().train_task(task)
            self._draw_features(task)
            self._add_statistics(task)
            return
        self._add_statistics(task)
        before = deepcopy(self.encoder())
        with paused(self._held_parameters()):
            super().train_task(task)
        if self.adapts:
            self._carry_statistics(task, before)

    @torch.no_grad()
    def add_classes(self, task: Task) -> None:
        super().add_classes(task)
        known, weight = task.known_classes, self.network.head.get_parameter("weight")
        if not (known or self.settings.imprint_first_task):
            return
        if task.classes > known:
            images = task.images[task.images.labels >= known] + self.memory.images
            labels = torch.from_numpy(images.labels)
            means = Samples.of(unit(self.embed(task, images)), labels, task.classes).class_means()
            # What all embeddings share would make a new class look like everything.
            shared = means[:known].sum(0) / max(known, 1)
            weight[known : task.classes, 0] = means[known:] - shared
        weight.copy_(unit(weight))  # The logits stay, and every class learns at one rate.

    def increment(self, task: Task, teacher: Network) -> Increment:
        both = Combined(self.network, self), Combined(teacher, self)
        objective = Adaptation(*both, task, self.memory.images)
        objective.weigh(layout=self.settings.lambda_layout, logits=self.settings.lambda_logits)
        return objective

    def main_stage(self, task: Task, objective: Objective) -> Stage:
        stage = super().main_stage(task, objective)
        return stage.with_muon(self.settings.muon) if task.number else stage

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        self.statistics.keep_classes(torch.from_numpy(new_label_of >= 0))
        self._refit()
        return super().forget(new_label_of, photos, task)

    def encoder(self) -> nn.Module:
        return RandomFeaturesThenEmbedding(self.network.backbone, self.features)

    def classifiers(self) -> dict[str, Classifier]:
        """The head is trained to complement the discriminant, and is no classifier alone."""
        split = self.settings.random_features
        discriminant = OnColumns(self.fitted, slice(split))
        head = OnColumns(self.head_classifier(), slice(split, None))
        combined = Sum(discriminant, head, self.settings.head_share)
        return {"combined": combined, "discriminant": discriminant}

    def fit_to_exemplars(self, task: Task) -> None:
        """Neither classifier reads them."""

    def _held_parameters(self) -> list[nn.Parameter]:
        backbone = self.network.backbone
        held = backbone.residual_stages()[:-2] if self.adapts else [backbone]
        return [weight for part in held for weight in part.parameters()]

    def _draw_features(self, task: Task) -> None:
        examples = task.images[:: -(-len(task.images) // _IMAGES_FOR_SCALE)]
        cells = task.embed(Cells(self.network.backbone), examples)
        self.features.draw(cells, self.settings.random_features, generator(task.seed, "features"))

    def _add_statistics(self, task: Task) -> None:
        self.statistics.grow(task.classes)
        for features, labels in self._features_of(task, self.encoder(), task.images):
            self.statistics.add(features, labels)
        self._refit()

    def _carry_statistics(self, task: Task, before: nn.Module) -> None:
        images = task.images + self.memory.images
        old, new = (self._features_of(task, each, images) for each in (before, self.encoder()))
        self.statistics.carry((then, now) for (then, _), (now, _) in zip(old, new, strict=True))
        self._refit()

    def _refit(self) -> None:
        self.fitted = self.statistics.discriminant(self.settings.discriminant_scale)

    def _features_of(
        self, task: Task, encoder: nn.Module, images: ImageSet
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """With their labels, a part at a time, mirror images included."""
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            part = images[start : start + _IMAGES_AT_ONCE]
            for view in self.views():
                features = task.embed(encoder, part, view)[:, : self.settings.random_features]
                yield features, torch.from_numpy(part.labels)


class SrilFrozen(SrilPlus):
    summary = "sril-plus with the backbone frozen after the first task."
    adapts = False
