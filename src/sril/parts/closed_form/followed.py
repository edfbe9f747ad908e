"""Every taught photo's embedding, kept up to date as the network changes without the photo."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sril.data.images import KEY_BYTES, ImageSet, split_keys, surviving
from sril.networks.classifiers import ROWS_AT_ONCE
from sril.parts.base import Part
from sril.parts.closed_form.discriminant import fit_discriminant
from sril.parts.closed_form.ridge import solve_ridge
from sril.parts.closed_form.samples import Samples

_TEMPERATURE = 0.05
"""About what calibration finds for a discriminant."""
_MOST_ANCHORS = 2048
_DRIFT_PENALTY = 0.1
_CLASS_SHARE = 0.1
"""Both are shares of an anchor's mean squared distance from the anchors' centre."""


class FollowedEmbeddings(Part):
    embeddings: Tensor
    """(photos, width), in half precision and in order of arrival."""
    labels: Tensor
    keys: Tensor

    def __init__(self, final_width: int) -> None:
        super().__init__()
        self._final_width = final_width
        self.register_buffer("embeddings", torch.zeros(0, dtype=torch.float16))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("keys", torch.zeros(0, KEY_BYTES, dtype=torch.uint8))

    @property
    def stored_embeddings(self) -> int:
        return len(self.labels)

    def add(self, images: ImageSet, embeddings: Tensor) -> None:
        """A photo that is here already, as after a relabelling, is replaced."""
        if len(self.labels):
            self.forget(np.arange(int(self.labels.max()) + 1), set(split_keys(images.keys)))
        self.embeddings = torch.cat([self.embeddings, embeddings.half()])
        self.labels = torch.cat([self.labels, torch.tensor(images.labels)])
        self.keys = torch.cat([self.keys, torch.tensor(images.keys)])

    def rows_of(self, images: ImageSet) -> Tensor:
        row_of = {key: row for row, key in enumerate(split_keys(self.keys.numpy()))}
        return torch.tensor([row_of[key] for key in split_keys(images.keys)], dtype=torch.int64)

    def directions(self, rows: Tensor | slice) -> Tensor:
        """The backbone's own embeddings, of length 1, with which the pooled layers end."""
        return self.embeddings[rows, -self._final_width :].float()

    def samples(self, classes: int, without: ImageSet | None = None) -> Samples:
        kept = np.ones(len(self.labels), bool)
        if without is not None:
            kept[self.rows_of(without).numpy()] = False
        return Samples.of(self.embeddings, self.labels, classes, self._final_width).where(kept)

    def loss_on(self, held: ImageSet) -> float:
        """The cross-entropy on `held` of a discriminant that is fitted on the other photos."""
        classes, rows = self.labels.unique(), self.rows_of(held)
        others = fit_discriminant(self.samples(len(classes), without=held))
        logits = others.logits(self.embeddings[rows].float()) / _TEMPERATURE
        return float(F.cross_entropy(logits, torch.searchsorted(classes, self.labels[rows])))

    def replace(self, images: ImageSet, now: Tensor) -> None:
        self.embeddings = self.embeddings.index_copy(0, self.rows_of(images), now.half())

    def follow(self, anchors: ImageSet, now: Tensor) -> None:
        """Move to a changed network, under which the photos `anchors` have the embeddings `now`.

        The anchors' change is regressed on their old embeddings and on their classes, since
        training moves a class as a whole. That predicts the change of the other photos.
        """
        rows, moved = self.rows_of(anchors), self.embeddings.clone()
        others = torch.from_numpy(np.setdiff1d(np.arange(len(moved)), rows.numpy()))
        if len(others):
            fitted = slice(None, None, math.ceil(len(rows) / _MOST_ANCHORS))
            before = moved[rows[fitted]].float()
            change, centre = now[fitted].float() - before, before.mean(0)
            offsets, shift = before - centre, change.mean(0)
            spread = float(offsets.square().sum(1).mean()) or 1.0

            def likeness(photos: Tensor) -> Tensor:
                same_class = self.labels[photos, None] == self.labels[rows[fitted]]
                alike = (self.embeddings[photos].float() - centre) @ offsets.T
                return alike / spread + _CLASS_SHARE * same_class

            shares = solve_ridge(change - shift, likeness(rows[fitted]), _DRIFT_PENALTY)
            for part in others.split(ROWS_AT_ONCE):
                moved[part] = (moved[part] + shift + likeness(part) @ shares).half()
        moved[rows] = now.half()
        self.embeddings = moved

    def relabel(self, new_label_of: np.ndarray, moves: Mapping[bytes, int]) -> None:
        unmoved = new_label_of[self.labels.numpy()].tolist()
        self.labels = torch.tensor(
            list(map(moves.get, split_keys(self.keys.numpy()), unmoved, strict=True))
        )

    def forget(self, new_label_of: np.ndarray, photos: set[bytes]) -> None:
        labels = new_label_of[self.labels.numpy()]
        kept = surviving(self.keys.numpy(), labels, photos)
        self.embeddings, self.keys = self.embeddings[kept], self.keys[kept]
        self.labels = torch.from_numpy(labels[kept])
