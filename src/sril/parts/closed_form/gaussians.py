"""Each class's mean embedding, and its covariance, as they were when its photos were taught."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sril.data.images import rows_by_class
from sril.parts.base import Part

_ADDED_VARIANCE = 1e-4
_ADDED_SHARE = 0.01
_TINY = 1e-8


class PerClass(Part):
    """A part whose every buffer has one row a class."""

    def grow(self, classes: int) -> None:
        """Add rows of zeros. Every buffer is a new tensor afterwards, and so safe to edit."""
        for name, rows in list(self.named_buffers()):
            added = rows.new_zeros(classes - len(rows), *rows.shape[1:])
            setattr(self, name, torch.cat([rows, added]))

    def forget(self, new_label_of: np.ndarray, photos: set[bytes]) -> None:
        for name, rows in list(self.named_buffers()):
            setattr(self, name, rows[torch.from_numpy(new_label_of >= 0)])


class ClassMeans(PerClass):
    counts: Tensor
    """(classes,)"""
    means: Tensor
    """(classes, width)"""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(0))
        self.register_buffer("means", torch.zeros(0, width))

    def add(self, embeddings: Tensor, labels: np.ndarray, classes: int) -> None:
        self.grow(classes)
        for label, rows in rows_by_class(labels).items():
            self.add_to_class(label, embeddings[rows])

    def add_to_class(self, label: int, embeddings: Tensor) -> None:
        self.counts[label] += len(embeddings)
        self.means[label] += (embeddings - self.means[label]).sum(0) / self.counts[label]


class ClassGaussians(ClassMeans):
    factors: Tensor
    """(classes, width, width): a triangular `R` whose `R'R` is the class's scatter.

    Drawing from a factor needs no Cholesky decomposition, which rounding could make fail.
    """

    def __init__(self, width: int, kept_as: torch.dtype = torch.float32) -> None:
        super().__init__(width)
        self.register_buffer("factors", torch.zeros(0, width, width, dtype=kept_as))

    def add_to_class(self, label: int, embeddings: Tensor) -> None:
        before, added, mean = int(self.counts[label]), len(embeddings), embeddings.mean(0)
        shift = (before * added / (before + added)) ** 0.5 * (mean - self.means[label])
        # Adding the shift to every row, over sqrt(added), puts its square into the scatter.
        rows = torch.cat([self.factors[label, :before], embeddings - mean + shift / added**0.5])
        factor = torch.linalg.qr(rows, "r").R
        self.factors[label] = F.pad(factor, (0, 0, 0, len(mean) - len(factor)))
        super().add_to_class(label, embeddings)

    def covariances(self, prior_rows: int) -> Tensor:
        """Each class's, as if it had that many more rows with the covariance of all classes."""
        factors = self.factors.float()
        scatters = factors.mT @ factors
        shared = scatters.sum(0) / self.counts.sum()
        shared.diagonal().add_(_ADDED_SHARE * shared.diagonal().mean() + _TINY)
        return (scatters + prior_rows * shared) / (self.counts + prior_rows)[:, None, None]

    def offsets(self, label: int, samples: int) -> Tensor:
        """(samples, width): draws about zero, with the class's covariance plus `1e-4 I`."""
        count = int(self.counts[label])
        factor = self.factors[label, :count].float() / max(count - 1, 1) ** 0.5
        noise = _ADDED_VARIANCE**0.5 * torch.randn(samples, factor.shape[1])
        return noise.addmm_(torch.randn(samples, len(factor)), factor)
