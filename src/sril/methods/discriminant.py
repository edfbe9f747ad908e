"""The default head: the cosine to each class's mean, after centring and whitening.

The mean of a few photos is noisy, and in thousands of dimensions that noise is much of its length.
Linear discriminant analysis charges a class for its length, and so loses the small classes. Here
each length is corrected for the noise that the class's size implies.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from sril.methods.covariance import FactoredScatter, Moments, Whitening, whitening_of_few
from sril.methods.frozen import Frozen, FrozenSettings
from sril.methods.samples import Samples
from sril.methods.validation import Validation
from sril.networks.backbone import Backbone
from sril.networks.classifiers import ROWS_AT_ONCE, Classifier, Discriminant
from sril.training.task import Task

_LIFT = 0.25
"""The centre's squared height above the means, as a share of their squared distance from it."""
_LEAST_SIGNAL = 0.25
"""The least squared distance of the true means from their centre, as a share of a photo's noise."""
_NOISE_ALONG_AXES = 0.15
"""The share of a new photo's noise that lies along the axes even when its class's mean is exact."""
_RIVAL_POWER = 0.15
_MOST_AXES = 512
_RANK_TOLERANCE = 1e-5
_MOST_PHOTOS_UNSUMMED = 1024


def discriminant(moments: Moments, whitening: Whitening) -> Discriminant:
    counts, means = moments.counts.clamp(min=1), moments.means
    classes, noise = len(counts), whitening.noise
    centre = means.double().mean(0).float()
    offsets = means - centre
    directions = whitening.solve(offsets)
    squared_lengths = (offsets * directions).sum(1).clamp(min=0)

    # The centre is made of the means, so it shares some of each one's noise.
    errors = noise / counts
    shared = errors / classes - errors.sum() / classes**2
    excess = errors * (1 - 1 / classes) - shared
    signal = max(float((squared_lengths - excess).mean()), _LEAST_SIGNAL * noise, 1e-6)
    # Seen from a centre among the means, a class that lies between two others has no direction.
    lift = _LIFT * signal
    true_lengths = (squared_lengths * signal / (signal + excess) + lift).sqrt()
    # The second factor makes a logit about 1 at its class's mean, on any data.
    divisors = true_lengths * (signal + lift) ** 0.5
    weights = directions / divisors[:, None]
    biases = (lift + shared) / divisors - weights @ centre

    # With few classes there are few axes, and the plain distance must do more.
    axes, plain_power = _separating_axes(offsets, directions), 0.1 + 1 / max(classes, 2)
    along_axes = _NOISE_ALONG_AXES + axes.shape[1] / max(noise, axes.shape[1]) + 1 / counts
    typical = along_axes.sqrt() * (1 + 1 / counts) ** plain_power
    powers = torch.tensor([plain_power, _RIVAL_POWER])
    return Discriminant(means, weights, biases, axes, typical, powers)


def _separating_axes(offsets: Tensor, directions: Tensor) -> Tensor:
    """A basis for the span of the class means in which the shared covariance is the identity."""
    furthest = offsets.norm(dim=1).topk(min(len(offsets), _MOST_AXES)).indices
    offsets, directions = offsets[furthest].double(), directions[furthest].double()
    separation, rotation = torch.linalg.eigh(offsets @ directions.T)
    # Centred means have one dimension fewer than there are classes; its axis is left at zero.
    scale = torch.where(separation > _RANK_TOLERANCE * separation.max(), separation.rsqrt(), 0)
    return (directions.T @ (rotation * scale)).float()


def _are_few(samples: Samples) -> bool:
    return 2 * len(samples) <= samples.width


def _sum_up(samples: Samples, moments: Moments, scatter: Tensor) -> Moments:
    """Add `samples` to `scatter` in place, and return the moments with them."""
    for start in range(0, len(samples), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        moments, rows = moments.added(samples.embeddings(part), samples.labels[part])
        scatter.addmm_(rows.T, rows)
    return moments


def fit_discriminant(samples: Samples, shrinkage: float | None = None) -> Discriminant:
    if _are_few(samples):
        labelled = samples.embeddings(), samples.labels, samples.classes
        return discriminant(*whitening_of_few(*labelled, shrinkage))
    scatter = torch.zeros(samples.width, samples.width)
    moments = _sum_up(samples, Moments.empty(samples.classes, samples.width), scatter)
    return discriminant(
        moments, FactoredScatter.of(scatter, moments.freedom, shrinkage).whitening()
    )


class RunningTotals(nn.Module):
    """The moments and scatter of the earliest photos, so that an update sums only the later ones.

    They advance once many photos are waiting. Until then, undo states share their files.
    """

    counts: Tensor
    means: Tensor
    triangle: Tensor
    """The scatter's lower triangle, row by row."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("counts", "means", "triangle"):
            self.register_buffer(name, torch.zeros(0))

    def of_all(self, samples: Samples) -> tuple[Moments, Tensor]:
        """The moments and the scatter of `samples`, which must be all the stored embeddings."""
        width = samples.width
        scatter, lower = np.zeros((width, width), np.float32), np.tri(width, dtype=bool)
        if len(self.triangle):
            scatter[lower] = scatter.T[lower] = self.triangle.numpy()
        moments = Moments(self.counts, self.means.view(-1, width)).grown(samples.classes)
        waiting = samples.where(samples.rows.numpy() >= int(self.counts.sum()))
        moments = _sum_up(waiting, moments, torch.from_numpy(scatter))
        if len(waiting) > _MOST_PHOTOS_UNSUMMED:
            self.counts, self.means = moments.counts, moments.means.clone()
            self.triangle = torch.from_numpy(scatter[lower])
        return moments, torch.from_numpy(scatter)


class DiscriminantSettings(FrozenSettings):
    features: Literal["final", "layers"] = "layers"
    shrinkage: float | None = Field(None, ge=1e-3, le=1)
    """The weight of a spherical covariance. By default the photos decide it."""


class SharedCovariance(Frozen):
    Settings = DiscriminantSettings
    settings: DiscriminantSettings
    summary = "Frozen backbone, whitened cosine to each class mean. The default for photos."
    classifier_name = "discriminant"

    def __init__(self, settings: DiscriminantSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.archive.totals = RunningTotals()

    def new_classifier(self) -> Classifier:
        return Discriminant()

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        # Subtracting the photos would leave their rounding errors behind.
        self.archive.totals = RunningTotals()
        return super().forget(new_label_of, photos, task)

    def fitter(self, samples: Samples, seed: int) -> Callable[[np.ndarray], Classifier]:
        shrinkage = self.settings.shrinkage
        if _are_few(samples):
            return lambda held: fit_discriminant(samples.where(~held), shrinkage)
        moments, scatter = self.archive.totals.of_all(samples)
        factored = FactoredScatter.of(scatter, moments.freedom, shrinkage)

        def fit_without(held: np.ndarray) -> Classifier:
            if not held.any():
                return discriminant(moments, factored.whitening())
            left_out = samples.where(held)
            remaining, rows = moments.added(left_out.embeddings(), left_out.labels, sign=-1)
            return discriminant(remaining, factored.whitening(without=rows))

        return fit_without
