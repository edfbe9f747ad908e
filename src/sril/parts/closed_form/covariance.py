"""Class means, and the inverse of the covariance that the classes share.

The scatter is the sum, over photos, of the outer product of a photo's offset from its class's mean.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sril.parts.closed_form.ridge import ridge_factor
from sril.training.randomness import generator

_LEAST_SHRINKAGE = 0.01
"""Keeps the covariance well enough conditioned for float32."""
_MOST_SHRINKAGE = 0.999
_NO_SPREAD = 1e-12
_PROBES = 32
_ROUNDING = 1e-4


class Moments(NamedTuple):
    counts: Tensor
    """(classes,)"""
    means: Tensor
    """(classes, width); zero for a class without photos."""

    @classmethod
    def empty(cls, classes: int, width: int) -> Self:
        return cls(torch.zeros(classes), torch.zeros(classes, width))

    @property
    def freedom(self) -> int:
        """The scatter's degrees of freedom."""
        return max(int(self.counts.sum()) - int((self.counts > 0).sum()), 1)

    def grown(self, classes: int) -> Moments:
        added = Moments.empty(classes - len(self.counts), self.means.shape[1])
        return Moments(*map(torch.cat, zip(self, added, strict=True)))

    def added(self, features: Tensor, labels: Tensor, sign: int = 1) -> tuple[Moments, Tensor]:
        """The moments with these photos, and `rows` such that the scatter gains `rows.T @ rows`.

        Exact however the photos are split up (Chan et al., 1979). A `sign` of -1 takes the photos
        out, and the scatter loses as much. That must leave a photo in each class.
        """
        classes, local, arrived = labels.unique(return_inverse=True, return_counts=True)
        sums = torch.zeros(len(classes), features.shape[1]).index_add_(0, local, features)
        own_means, known = sums / arrived[:, None], self.counts[classes]
        share, gaps = arrived / (known + sign * arrived), own_means - self.means[classes]
        rows = torch.cat([features - own_means[local], gaps * (known * share).sqrt()[:, None]])
        counts = self.counts.index_add(0, classes, arrived.float(), alpha=sign)
        means = self.means.index_add(0, classes, share[:, None] * gaps, alpha=sign)
        return Moments(counts, means), rows


class Whitening(NamedTuple):
    solve: Callable[[Tensor], Tensor]
    """Multiplies each row of (n, width) by the inverse of the shrunk covariance."""
    noise: float
    """The squared whitened distance to expect between a new photo and its class's true mean."""


def oracle_shrinkage(gram: Tensor, freedom: int, width: int) -> float:
    """Oracle approximating shrinkage (Chen et al., 2010), from either Gram matrix."""
    squared_trace, trace_of_square = float(gram.trace()) ** 2, float(gram.norm(dim=1).norm()) ** 2
    anisotropy = (freedom + 1) * (trace_of_square - squared_trace / width)
    return min((trace_of_square + squared_trace) / anisotropy, 1.0) if anisotropy > 0 else 1.0


def _ridge(gram: Tensor, freedom: int, width: int, shrinkage: float | None) -> tuple[float, float]:
    """(penalty, unit): the shrunk covariance is `(scatter + penalty I) / unit`."""
    spread = float(gram.trace()) / width
    if spread < _NO_SPREAD * freedom:  # One photo a class: the plain distance is all there is.
        return 1.0, float(width)
    if shrinkage is None:
        # The oracle's amount is the best for the covariance, and too little for its inverse.
        oracle = oracle_shrinkage(gram, freedom, width)
        shrinkage = max(oracle, math.sqrt(oracle) / 2, _LEAST_SHRINKAGE)
    shrinkage = min(shrinkage, _MOST_SHRINKAGE)
    return spread * shrinkage / (1 - shrinkage), freedom / (1 - shrinkage)


def _probes(length: int) -> Tensor:
    """Random signs, with which Hutchinson's estimator gives a matrix's trace."""
    return torch.randn(_PROBES, length, generator=generator("probes")).sign()


def _noise(leverage: float, unit: float) -> float:
    """A fitted photo's squared whitened offset is its leverage `h`. Left out, it is h / (1 - h)."""
    return unit * max(leverage, 0) / max(1 - leverage, 1e-9)


def whitening_of_few(
    features: Tensor, labels: Tensor, classes: int, shrinkage: float | None, emphasis: Tensor
) -> tuple[Moments, Whitening]:
    """Through the (photos, photos) Gram matrix, which is the smaller while photos are few.

    `emphasis`, (width,), scales each column before the covariance is shrunk towards a sphere.
    """

    def centred(rows: Tensor) -> tuple[Moments, Tensor]:
        moments, offsets = Moments.empty(classes, rows.shape[1]).added(rows, labels)
        return moments, offsets[: len(rows)]

    moments, offsets = centred(features)
    offsets = offsets * emphasis
    gram = (offsets @ offsets.T).double()
    penalty, unit = _ridge(gram, moments.freedom, features.shape[1], shrinkage)
    factor = ridge_factor(gram, penalty)

    def solve(vectors: Tensor) -> Tensor:
        vectors = vectors * emphasis
        shares = torch.cholesky_solve((offsets @ vectors.T).double(), factor).float()
        return (vectors - shares.T @ offsets) * (emphasis * unit / penalty)

    # Centred as the photos are, the probes miss the directions that the class means took.
    probes = centred(_probes(len(labels)).T)[1].double()
    unexplained = penalty * float((probes * torch.cholesky_solve(probes, factor)).sum())
    total = float(probes.square().sum())
    return moments, Whitening(solve, _noise(1 - unexplained / total, unit) if total else 0.0)


@dataclass(frozen=True)
class FactoredScatter:
    """A (width, width) scatter, factored once, from which photos can then be left out cheaply."""

    scatter: Tensor
    factor: Tensor
    penalty: float
    unit: float
    noise: float

    @classmethod
    def of(cls, scatter: Tensor, freedom: int, shrinkage: float | None) -> Self:
        penalty, unit = _ridge(scatter, freedom, len(scatter), shrinkage)
        factor, probes = ridge_factor(scatter, penalty), _probes(len(scatter)).T
        inverse_trace = float(_forward(factor, probes).double().square().sum()) / _PROBES
        leverage = (len(scatter) - penalty * inverse_trace) / freedom
        # With few photos the estimate is rough. No leverage exceeds that of equal eigenvalues.
        eigenvalue = float(scatter.trace()) / freedom
        leverage = min(leverage, eigenvalue / (eigenvalue + penalty))
        return cls(scatter, factor, penalty, unit, _noise(leverage, unit))

    def whitening(self, without: Tensor | None = None) -> Whitening:
        """Of the scatter less `without.T @ without`, by Woodbury's identity if that is small."""
        factor, lost = self.factor, None
        if without is not None and 3 * len(without) > len(factor):
            factor = ridge_factor(self.scatter.addmm(without.T, without, alpha=-1), self.penalty)
        elif without is not None:
            lost = _forward(factor, without.T)
            remaining = (1 + _ROUNDING) * torch.eye(len(without)) - lost.T @ lost

        def solve(vectors: Tensor) -> Tensor:
            half = _forward(factor, vectors.T)
            if lost is not None:
                half = half + lost @ torch.linalg.solve(remaining, lost.T @ half)
            return torch.linalg.solve_triangular(factor.mT, half, upper=True).T * self.unit

        return Whitening(solve, self.noise)


def _forward(factor: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, columns, upper=False)
