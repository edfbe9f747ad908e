"""EASE (Zhou et al., CVPR 2024): adapters for each task, and class means under all of them."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from sril.methods.pretrained.base import AdapterSettings, Pretrained
from sril.networks.adapters import Adapters
from sril.networks.backbone import Backbone, unit
from sril.networks.classifiers import Classifier, NearestMean
from sril.networks.heads import CosineHead
from sril.networks.sharing import freeze
from sril.networks.steering import SideBySide
from sril.parts.closed_form.gaussians import PerClass
from sril.parts.pretrained.local import grown, has_rivals
from sril.training.task import Task


class EaseSettings(AdapterSettings):
    other_subspaces: float = Field(0.1, ge=0)
    """The weight of all other tasks' cosines together, beside that of a class's own task."""

    benchmark_defaults: ClassVar[dict[str, Any]] = {"lr": 0.025}


class SubspaceMeans(PerClass):
    """Each class's mean in each subspace, which is the embedding under one task's adapters."""

    sums: Tensor
    """(classes, subspaces, width)"""
    counts: Tensor
    """(classes, subspaces): 0 for a subspace that came after the class's photos."""
    own: Tensor
    """(classes,): the newest subspace when the class was first taught."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(0, 0, width))
        self.register_buffer("counts", torch.zeros(0, 0))
        self.register_buffer("own", torch.zeros(0, dtype=torch.int64))

    def add(self, embeddings: Tensor, labels: Tensor, classes: int) -> None:
        """`embeddings` is (images, subspaces, width)."""
        known, added = len(self.own), embeddings.shape[1] - self.counts.shape[1]
        self.grow(classes)
        self.own[known:] = embeddings.shape[1] - 1
        self.sums = F.pad(self.sums, (0, 0, 0, added)).index_add(0, labels, embeddings)
        self.counts = F.pad(self.counts, (0, added)) + labels.bincount(minlength=classes)[:, None]

    def completed(self) -> Tensor:
        """(classes, subspaces, width): the means, with the missing ones estimated.

        A missing mean mixes those of later classes, by their likeness in the class's own subspace.
        """
        means, measured = self.sums / self.counts.clamp(min=1)[..., None], self.counts > 0
        for own in self.own.unique().tolist():
            for later in range(own + 1, means.shape[1]):
                missing, donors = (self.own == own) & ~measured[:, later], measured[:, later]
                estimate = means[missing, own]  # It stands if every donor has been forgotten.
                if donors.any():
                    likeness = unit(estimate) @ unit(means[donors, own]).T
                    estimate = likeness.softmax(1) @ means[donors, later]
                means[missing, later] = estimate
        return means


class WeightedCosines(Classifier):
    """The cosine to a class's mean in its own subspace, plus a share of those in the others."""

    rough_temperature = NearestMean.rough_temperature
    prototypes: Tensor

    def __init__(self, means: SubspaceMeans, other_subspaces: float) -> None:
        super().__init__()
        subspaces = means.counts.shape[1]
        is_own = means.own[:, None] == torch.arange(subspaces)
        weights = torch.where(is_own, 1, other_subspaces / max(subspaces - 1, 1))
        self.register_buffer("prototypes", weights[..., None] * unit(means.completed()))

    def logits(self, embedding: Tensor) -> Tensor:
        by_subspace = unit(embedding.unflatten(1, self.prototypes.shape[1:]))
        return by_subspace.flatten(1) @ self.prototypes.flatten(1).T


class Ease(Pretrained):
    Settings = EaseSettings
    settings: EaseSettings
    summary = "Adapters for each task; class means under all of them, the missing ones estimated."

    def __init__(self, settings: EaseSettings, backbone: Backbone) -> None:
        super().__init__(settings, freeze(backbone))
        self.adapters = nn.ModuleList()
        self.means = SubspaceMeans(backbone.width)

    def train_task(self, task: Task) -> None:
        width, adapters = self.backbone.width, self._new_adapters()
        if has_rivals(task):
            disposable = grown(CosineHead(width), task.classes)
            task.train(self.settings.local_stage(task, self.backbone, adapters, disposable))
        if has_rivals(task) or not self.adapters:  # A lone class joins the newest subspace.
            self.adapters.append(adapters)
        embeddings = task.embed(self.encoder(), task.images).unflatten(1, (-1, width))
        self.means.add(embeddings, torch.from_numpy(task.images.labels), task.classes)

    def make_room(self, tensors: Mapping[str, Tensor]) -> None:
        subspaces = tensors["means.counts"].shape[1]
        with torch.device("meta"):
            self.adapters = nn.ModuleList(self._new_adapters() for _ in range(subspaces))

    def encoder(self) -> nn.Module:
        return SideBySide(self.backbone, list(self.adapters))

    def classifiers(self) -> dict[str, Classifier]:
        return {"ncm": WeightedCosines(self.means, self.settings.other_subspaces)}

    def _new_adapters(self) -> Adapters:
        return Adapters(self.backbone, self.settings.adapter_width)
