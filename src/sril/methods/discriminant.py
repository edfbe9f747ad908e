"""Linear discriminant analysis on frozen features: class means and one shared covariance."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.frozen import Frozen, FrozenSettings
from sril.methods.ridge import Gram
from sril.methods.samples import Samples
from sril.networks.classifiers import Classifier, Discriminant

_LEAST_SHRINKAGE = 0.01
"""Keeps the covariance well enough conditioned for float32."""
_NO_SPREAD = 1e-12
_MOST_AXES = 512
_RANK_TOLERANCE = 1e-5


class DiscriminantSettings(FrozenSettings):
    features: Literal["final", "layers"] = "layers"
    shrinkage: float | None = Field(None, ge=1e-3, le=1)
    """The weight of a spherical covariance. By default the photos decide it."""


def oracle_shrinkage(gram: Tensor, degrees_of_freedom: int, width: int) -> float:
    """Oracle approximating shrinkage (Chen et al., 2010), from either Gram matrix."""
    squared_trace, trace_of_square = float(gram.trace()) ** 2, float(gram.norm(dim=1).norm()) ** 2
    anisotropy = (degrees_of_freedom + 1) * (trace_of_square - squared_trace / width)
    return min((trace_of_square + squared_trace) / anisotropy, 1.0) if anisotropy > 0 else 1.0


class SharedCovariance(Frozen):
    Settings = DiscriminantSettings
    settings: DiscriminantSettings
    summary = "Frozen backbone, shared-covariance discriminant. The default for photos."
    classifier_name = "discriminant"

    def new_classifier(self) -> Classifier:
        return Discriminant()

    def fit(self, samples: Samples, seed: int) -> Classifier:
        return fit_discriminant(samples, self.settings.shrinkage)


def fit_discriminant(samples: Samples, shrinkage: float | None = None) -> Discriminant:
    means, width = samples.class_means(), samples.width
    freedom = max(len(samples) - samples.classes, 1)

    def residuals(part: slice) -> Tensor:
        return (samples.embeddings(part) - means[samples.labels[part]]) * freedom**-0.5

    covariance = Gram(residuals, len(samples), width)
    variance = float(covariance.matrix.trace()) / width
    shrinkage = shrinkage or max(
        oracle_shrinkage(covariance.matrix, freedom, width), _LEAST_SHRINKAGE
    )
    # Centring keeps the logits small, so that float32 can tell them apart.
    centre = means.double().mean(0).float()
    offsets = means - centre
    if variance < _NO_SPREAD:  # One photo a class: the plain distance is all there is.
        variance, shrinkage = 1 / width, 1
    if shrinkage == 1:
        weights = offsets / variance
    else:
        penalty = variance * shrinkage / (1 - shrinkage)
        weights = covariance.solve(penalty, offsets.T).T / (1 - shrinkage)
    biases = -((centre + offsets / 2) * weights).sum(1)
    return Discriminant(means, weights, biases, _separating_axes(offsets, weights))


def _separating_axes(offsets: Tensor, weights: Tensor) -> Tensor:
    """A basis for the span of the class means in which the shared covariance is the identity."""
    furthest = offsets.norm(dim=1).topk(min(len(offsets), _MOST_AXES)).indices
    offsets, weights = offsets[furthest].double(), weights[furthest].double()
    separation, directions = torch.linalg.eigh(offsets @ weights.T)
    # Centred means have one dimension fewer than there are classes; its axis is left at zero.
    scale = torch.where(separation > _RANK_TOLERANCE * separation.max(), separation.rsqrt(), 0)
    return (weights.T @ (directions * scale)).float()
