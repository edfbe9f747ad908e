"""What the closed-form methods share: a frozen backbone, and each photo's hash and embedding.

Rows are kept in hash order and every update refits from all of them, so the model does not depend
on the order in which photos arrived.
"""

from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.images import KEY_BYTES, surviving
from sril.methods.base import Method, MethodSettings, Task
from sril.methods.near_duplicates import FOLDS, assign_folds
from sril.methods.samples import Samples
from sril.methods.validation import Validation
from sril.networks.backbone import Backbone
from sril.networks.classifiers import ROWS_AT_ONCE, Classifier
from sril.networks.encoders import PooledLayers, UnitEmbedding

_ENOUGH_TO_VALIDATE = 4000


class FrozenSettings(MethodSettings):
    backbone: str = "vit_small_patch14_dinov2.lvd142m"
    features: Literal["final", "layers"] = "final"


class Frozen(Method):
    """Subclasses write `new_classifier` and `fit`."""

    settings: FrozenSettings
    trains_weights = False
    validated_by = "cross-validation that keeps near-duplicates together"
    classifier_name: ClassVar[str]
    embeddings: Tensor
    labels: Tensor
    keys: Tensor

    def __init__(self, settings: FrozenSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.backbone = backbone.requires_grad_(False)
        self.register_buffer("embeddings", torch.zeros(0, 0, dtype=torch.float16))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("keys", torch.zeros(0, KEY_BYTES, dtype=torch.uint8))
        self.classifier = self.new_classifier()

    def new_classifier(self) -> Classifier:
        """An unfitted classifier, for saved tensors to be put into."""
        raise NotImplementedError

    def fit(self, samples: Samples, seed: int) -> Classifier:
        raise NotImplementedError

    def learn(self, task: Task) -> Validation | None:
        images = task.images[np.lexsort(task.images.keys.T[::-1])]
        rows = task.embed(self.encoder(), images, dtype=torch.float16)
        keys = np.concatenate([self.keys.numpy(), images.keys])
        order = torch.from_numpy(np.lexsort(keys.T[::-1]))
        if len(self.keys):
            old_places, new_places = order.argsort().split([len(self.keys), len(rows)])
            rows = rows.new_empty(len(order), rows.shape[1]).index_copy_(0, new_places, rows)
            rows.index_copy_(0, old_places, self.embeddings)
        self.embeddings, self.keys = rows, torch.from_numpy(keys)[order]
        self.labels = torch.cat([self.labels, torch.from_numpy(images.labels)])[order]
        return self._refit_and_validate(task)

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        labels = new_label_of[self.labels.numpy()]
        stays = surviving(self.keys.numpy(), labels, photos)
        self.embeddings, self.keys = self.embeddings[stays], self.keys[stays]
        self.labels = torch.from_numpy(labels[stays])
        return self._refit_and_validate(task)

    def encoder(self) -> nn.Module:
        kind = PooledLayers if self.settings.features == "layers" else UnitEmbedding
        return kind(self.backbone)

    def classifiers(self) -> dict[str, Classifier]:
        return {self.classifier_name: self.classifier}

    @property
    def stored_embeddings(self) -> int:
        return len(self.labels)

    @torch.no_grad()
    def _refit_and_validate(self, task: Task) -> Validation | None:
        # The last part of a row is the backbone's own embedding, which tells scenes apart best.
        final = self.embeddings[:, -self.backbone.width :]
        folds = assign_folds(final, self.labels.numpy(), self.keys.numpy())
        samples = Samples.of(self.embeddings, self.labels, task.classes, folds)
        self.classifier = self.fit(samples, task.seed)
        parts: list[Validation] = []
        for fold in range(FOLDS):
            held = folds == fold
            if held.any() and sum(len(part.labels) for part in parts) < _ENOUGH_TO_VALIDATE:
                unbiased = self.fit(samples.where(~held), task.seed)
                for rows in torch.from_numpy(np.flatnonzero(held)).split(ROWS_AT_ONCE):
                    stored = self.embeddings[rows], self.keys[rows], self.labels[rows]
                    parts.append(Validation.of(unbiased, *stored))
        return Validation(*map(torch.cat, zip(*parts, strict=True))) if parts else None
