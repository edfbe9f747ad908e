"""What the closed-form methods share: a frozen backbone, and each photo's hash and embedding.

Every choice among photos goes by their hashes, so that, rounding apart, the model does not depend
on the order in which they arrived.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.images import KEY_BYTES, rows_by_class, split_keys, surviving
from sril.methods.base import Method, MethodSettings
from sril.networks.backbone import Backbone
from sril.networks.catalogue import DEFAULT_VIT
from sril.networks.classifiers import ROWS_AT_ONCE, Classifier, NearestMean
from sril.networks.encoders import PooledLayers, UnitEmbedding
from sril.networks.sharing import freeze
from sril.parts.closed_form.archive import Embeddings
from sril.parts.closed_form.samples import Remembered, Samples
from sril.parts.near_duplicates import (
    FOLDS,
    MOST_CLUSTERED,
    assign_folds,
    group_numbers,
    typical_distance,
)
from sril.parts.validation import Validation
from sril.training.task import Task

_UNGROUPED = -1


class FrozenSettings(MethodSettings):
    backbone: str = DEFAULT_VIT
    features: Literal["final", "layers"] = "final"


class Frozen(Method):
    """Subclasses write `new_classifier` and `fitter`."""

    settings: FrozenSettings
    trains_weights = False
    relabels_without_photos = True
    validated_by = "cross-validation that keeps near-duplicates together"
    cross_validates = True
    classifier_name: ClassVar[str]
    labels: Tensor
    keys: Tensor
    groups: Tensor
    """Each photo's group of near-duplicates, numbered within its class."""
    grouped_at: Tensor
    """The typical distance between photos for which `groups` holds."""

    def __init__(self, settings: FrozenSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.backbone = freeze(backbone)
        # A model folder reads what is under this name only to learn or forget.
        self.archive: Any = nn.ModuleDict({"embeddings": Embeddings()})
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("keys", torch.zeros(0, KEY_BYTES, dtype=torch.uint8))
        self.register_buffer("groups", torch.zeros(0, dtype=torch.int32))
        self.register_buffer("grouped_at", torch.zeros(()))
        self.classifier = self.new_classifier()

    def new_classifier(self) -> Classifier:
        """An unfitted classifier, for saved tensors to be put into."""
        raise NotImplementedError

    def fitter(self, samples: Samples, seed: int) -> Callable[[np.ndarray], Classifier]:
        """A function from a mask over `samples` to a classifier fitted on all the others.

        Cross-validation calls it for each fold, so work that the folds share belongs outside it.
        """
        raise NotImplementedError

    def learn(self, task: Task) -> Validation | None:
        if len(images := task.images[_by_hash(task.images.keys)]):
            embeddings = task.embed(self.encoder(), images, dtype=torch.float16)
            self.archive.embeddings.append(embeddings)
            self.keys = torch.cat([self.keys, torch.from_numpy(images.keys)])
            self.labels = torch.cat([self.labels, torch.from_numpy(images.labels)])
            self.groups = nn.functional.pad(self.groups, (0, len(images)), value=_UNGROUPED)
        return self.refit_and_validate(task)

    def relabel(self, new_label_of: np.ndarray, moves: Mapping[bytes, int], task: Task) -> None:
        keys, unmoved = split_keys(self.keys.numpy()), new_label_of[self.labels.numpy()].tolist()
        self.labels = torch.tensor(list(map(moves.get, keys, unmoved, strict=True)))
        self.groups = torch.full_like(self.groups, _UNGROUPED)

    def remembered(self, task: Task) -> Remembered:
        order = _by_hash(self.keys.numpy())
        stored = Samples.of(self.archive.embeddings, self.labels, task.classes, self.backbone.width)
        return Remembered(self.keys.numpy()[order], stored.where(order))

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        labels, order = new_label_of[self.labels.numpy()], _by_hash(self.keys.numpy())
        kept = order[surviving(self.keys.numpy(), labels, photos)[order]]
        self.archive.embeddings.keep(kept)
        self.keys, self.labels = self.keys[kept], torch.from_numpy(labels[kept])
        self.groups = self.groups.new_full((len(kept),), _UNGROUPED)
        return self.refit_and_validate(task)

    def make_room(self, tensors: Mapping[str, Tensor]) -> None:
        self.archive.embeddings.make_room(tensors, "archive.embeddings.")

    def encoder(self) -> nn.Module:
        kind = PooledLayers if self.settings.features == "layers" else UnitEmbedding
        return kind(self.backbone)

    def classifiers(self) -> dict[str, Classifier]:
        return {self.classifier_name: self.classifier}

    @property
    def stored_embeddings(self) -> int:
        return len(self.labels)

    @torch.no_grad()
    def refit_and_validate(self, task: Task) -> Validation | None:
        order, stored = _by_hash(self.keys.numpy()), self.archive.embeddings
        self._regroup(order)
        labels, groups = self.labels[order], self.groups[order]
        folds = assign_folds(groups.numpy(), labels.numpy(), self.keys[order].numpy())
        samples = Samples(
            stored, torch.from_numpy(order), labels, folds, task.classes, self.backbone.width
        )
        fit_without = self.fitter(samples, task.seed)
        self.classifier = fit_without(np.zeros(len(samples), bool))
        parts: list[Validation] = []
        for held in (folds == fold for fold in range(FOLDS)):
            if held.any():
                unbiased = fit_without(held)
                for rows in samples.rows[held].split(ROWS_AT_ONCE):
                    part = Validation.of(unbiased, stored[rows], self.keys[rows], self.labels[rows])
                    parts.append(part._replace(groups=self.groups[rows]))
        return Validation.joined(parts)

    def _regroup(self, order: np.ndarray) -> None:
        """Find the near-duplicates in each class that has new photos."""

        def scenes(rows: np.ndarray) -> Tensor:
            """A row ends with the backbone's own embedding, which tells scenes apart best."""
            return self.archive.embeddings.read(rows, slice(-self.backbone.width, None))

        # Rounded to half an octave, it seldom changes, and then the other classes' groups stand.
        typical = torch.tensor(typical_distance(scenes(order[:MOST_CLUSTERED])))
        typical = (typical.square().log2().round() / 2).exp2()
        groups = self.groups.numpy().copy()
        if typical != self.grouped_at:
            groups[:] = _UNGROUPED
        for positions in rows_by_class(self.labels.numpy()[order]).values():
            rows = order[positions]
            if groups[rows].min() == _UNGROUPED:
                groups[rows] = group_numbers(scenes(rows), float(typical), FOLDS)
        self.groups, self.grouped_at = torch.from_numpy(groups), typical


def nearest_mean_fitter(samples: Samples) -> Callable[[np.ndarray], Classifier]:
    sums = samples.class_sums()  # A sum has its mean's direction.
    return lambda held: NearestMean(sums - samples.where(held).class_sums())


def _by_hash(keys: np.ndarray) -> np.ndarray:
    return np.lexsort(np.ascontiguousarray(keys).view(">u8").T[::-1])
