"""What `sril-analytic` and `sril-plus` share: a first task, and a discriminant of random features.

Its statistics cover every image taught.
"""

from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from sril.methods.rehearsal.base import Rehearsal, RehearsalSettings
from sril.networks.backbone import Backbone, unit
from sril.networks.classifiers import Classifier, Linear, OnColumns
from sril.networks.encoders import FinalEmbedding
from sril.networks.heads import Network
from sril.networks.random_features import Cells, RandomFeatures, RandomFeaturesThenEmbedding
from sril.parts.closed_form.class_statistics import ClassStatistics
from sril.parts.closed_form.samples import Samples
from sril.parts.embedding_cache import EmbeddingCache
from sril.parts.validation import Validation
from sril.training.objective import Objective
from sril.training.randomness import generator
from sril.training.task import Task

_IMAGES_FOR_SCALE = 2000


class RandomDiscriminantSettings(RehearsalSettings):
    first_muon: float = Field(0.35, ge=0)
    head: Literal["lsc"] = "lsc"
    imprint_first_task: bool = False
    proxies: Literal[1] = 1
    head_scale: float = Field(10.0, gt=0)
    learn_head_scale: bool = False
    random_features: int = Field(4096, ge=2, le=20_000)
    cell_share: float = Field(0.5, ge=0, le=1)
    cell_threshold: float = Field(0.5, ge=-2, le=2)
    patch_share: float = Field(0.0, ge=0, le=1)
    half_precision: bool = False
    discriminant_scale: float = Field(5.0, gt=0)

    pretrained_defaults: ClassVar[dict[str, Any]] = {"imprint_first_task": True, "first_muon": 0.0}

    @property
    def kept_as(self) -> torch.dtype:
        """For tensors that bear rounding. The shared scatter does not: it is inverted."""
        return torch.float16 if self.half_precision else torch.float32


class RandomDiscriminant(Rehearsal):
    """A subclass writes `learn_later_task`."""

    settings: RandomDiscriminantSettings

    def __init__(self, settings: RandomDiscriminantSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.features = RandomFeatures(
            settings.cell_share, settings.cell_threshold, settings.patch_share, settings.kept_as
        )
        self.statistics = ClassStatistics(settings.random_features, len(settings.views()))
        self.fitted = Linear(torch.zeros(0, settings.random_features), torch.zeros(0))

    def train_task(self, task: Task) -> None:
        if task.known_classes:
            self.learn_later_task(task)
            return
        self.network.head.grow(task.classes)
        if self.settings.imprint_first_task:
            embeddings = task.embed(FinalEmbedding(self.network.backbone), task.images)
            imprint_means(self.network, task, embeddings, task.images.labels)
        task.train(self.main_stage(task, Objective(self.network)))
        self._draw_features(task)
        self.add_statistics(task, EmbeddingCache(task, self.encoder(), task.images, keep=False))

    def learn_later_task(self, task: Task) -> None:
        raise NotImplementedError

    def add_statistics(self, task: Task, images: EmbeddingCache) -> None:
        self.statistics.grow(task.classes)
        for rows, labels in images.parts(self.settings.views()):
            self.add_rows(rows, labels, task.classes)
        self.refit()

    def add_rows(self, rows: Tensor, labels: Tensor, classes: int) -> None:
        self.statistics.add(rows[:, : self.settings.random_features], labels)

    def refit(self) -> None:
        self.fitted = self.statistics.discriminant(self.settings.discriminant_scale)

    def encoder(self) -> nn.Module:
        return RandomFeaturesThenEmbedding(self.network.backbone, self.features)

    def classifiers(self) -> dict[str, Classifier]:
        return {"discriminant": OnColumns(self.fitted, slice(self.settings.random_features))}

    def fit_to_exemplars(self, task: Task) -> None:
        """No classifier reads them."""

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        self.statistics.keep_classes(torch.from_numpy(new_label_of >= 0))
        self.refit()
        return super().forget(new_label_of, photos, task)

    def _draw_features(self, task: Task) -> None:
        examples = task.images[:: -(-len(task.images) // _IMAGES_FOR_SCALE)]
        cells = task.embed(Cells(self.network.backbone), examples)
        self.features.draw(cells, self.settings.random_features, generator(task.seed, "features"))


@torch.no_grad()
def imprint_means(network: Network, task: Task, embeddings: Tensor, labels: np.ndarray) -> None:
    """Start each added class at its mean embedding, less what the old classes have in common."""
    known, weight = task.known_classes, network.head.get_parameter("weight")
    means = Samples.of(unit(embeddings), torch.from_numpy(labels), task.classes).class_means()
    # What all embeddings share would make a new class look like everything.
    shared = means[:known].sum(0) / max(known, 1)
    weight[known : task.classes, 0] = means[known:] - shared
    weight.copy_(unit(weight))  # The logits stay, and every class learns at one rate.
