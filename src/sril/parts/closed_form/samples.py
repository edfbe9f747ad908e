"""Labelled embeddings for a closed-form fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sril.networks.classifiers import ROWS_AT_ONCE
from sril.parts.closed_form.archive import Embeddings
from sril.parts.near_duplicates import ALWAYS_FITTED


@dataclass(frozen=True)
class Samples:
    """Some of the stored embeddings, which are read a slice at a time and never copied whole."""

    stored: Tensor | Embeddings
    rows: Tensor
    labels: Tensor
    folds: np.ndarray
    classes: int
    final_width: int = 0
    """How many columns at a row's end are the backbone's own embedding, if that is known."""

    @classmethod
    def of(
        cls, stored: Tensor | Embeddings, labels: Tensor, classes: int, final_width: int = 0
    ) -> Samples:
        folds = np.full(len(labels), ALWAYS_FITTED)
        return cls(stored, torch.arange(len(labels)), labels, folds, classes, final_width)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.stored.shape[1]

    def where(self, chosen: np.ndarray) -> Samples:
        picked = self.rows[chosen], self.labels[chosen], self.folds[chosen]
        return Samples(self.stored, *picked, self.classes, self.final_width)

    def embeddings(self, part: slice | Tensor = slice(None)) -> Tensor:
        return self.stored[self.rows[part]].float()

    def in_parts(self) -> Iterator[Tensor]:
        return map(self.embeddings, torch.arange(len(self)).split(ROWS_AT_ONCE))

    def class_sums(self) -> Tensor:
        sums = torch.zeros(self.classes, self.width)
        for start in range(0, len(self), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            sums.index_add_(0, self.labels[part], self.embeddings(part))
        return sums

    def class_means(self) -> Tensor:
        counts = self.labels.bincount(minlength=self.classes)
        return self.class_sums() / counts.clamp(min=1)[:, None]


class Remembered(NamedTuple):
    """The taught photos that a method can still embed, or has kept the embedding of."""

    keys: np.ndarray
    samples: Samples

    def scenes(self) -> Tensor:
        """The backbone's own embedding of each, which tells scenes apart best."""
        final = slice(-self.samples.final_width, None)
        return torch.cat([part[:, final].clone() for part in self.samples.in_parts()])
