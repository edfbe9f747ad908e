"""The discriminant: the cosine to each class's mean, after centring and whitening.

The mean of a few photos is noisy, and in thousands of dimensions that noise is much of its length.
Linear discriminant analysis charges a class for its length, and so loses the small classes. Here
each length is corrected for the noise that the class's size implies.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sril.networks.classifiers import ROWS_AT_ONCE, Discriminant
from sril.parts.closed_form.covariance import FactoredScatter, Moments, Whitening, whitening_of_few
from sril.parts.closed_form.samples import Samples

_LIFT = 0.25
"""The centre's squared height above the means, as a share of their squared distance from it."""
_LEAST_SIGNAL = 0.25
"""The least squared distance of the true means from their centre, as a share of a photo's noise."""
_NOISE_ALONG_AXES = 0.15
"""The share of a new photo's noise that lies along the axes even when its class's mean is exact."""
_RIVAL_POWER = 0.15
_RIVAL_POWER_IF_ADAPTED = 0.3
_MOST_EMPHASIS = 3.5
_FREEDOM_AT_HALF_EMPHASIS = 40
_MOST_AXES = 512
_RANK_TOLERANCE = 1e-5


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
    """Whether the samples' Gram matrix is much smaller than their scatter."""
    return 2 * len(samples) <= samples.width


def _emphasis(samples: Samples) -> Tensor:
    """Each column's weight. Until there are photos enough to show which of the early layers'
    colours and textures are noise, the backbone's own embedding counts for more.
    """
    weights, freedom = torch.ones(samples.width), len(samples) - samples.classes
    if 0 < samples.final_width < samples.width:
        fading = 1 + (freedom / _FREEDOM_AT_HALF_EMPHASIS) ** 2
        weights[-samples.final_width :] += (_MOST_EMPHASIS - 1) / fading
    return weights


def sum_up(samples: Samples, moments: Moments, scatter: Tensor) -> Moments:
    """Add `samples` to `scatter` in place, and return the moments with them."""
    for start in range(0, len(samples), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        moments, rows = moments.added(samples.embeddings(part), samples.labels[part])
        scatter.addmm_(rows.T, rows)
    return moments


def totals_of(samples: Samples) -> tuple[Moments, Tensor]:
    """The moments and the scatter."""
    scatter = torch.zeros(samples.width, samples.width)
    return sum_up(samples, Moments.empty(samples.classes, samples.width), scatter), scatter


def fit_discriminant(samples: Samples, shrinkage: float | None = None) -> Discriminant:
    return fitter(samples, shrinkage)(np.zeros(len(samples), bool))


def fit_adapted_discriminant(samples: Samples) -> Discriminant:
    """For a network that was trained on `samples`.

    It puts an untaught look-alike between its two nearest classes, so how close those lie to each
    other counts for more in the familiarity.
    """
    fitted = fit_discriminant(samples)
    fitted.powers[1] = _RIVAL_POWER_IF_ADAPTED
    return fitted


def fitter(
    samples: Samples,
    shrinkage: float | None = None,
    totals: Callable[[Samples], tuple[Moments, Tensor]] = totals_of,
) -> Callable[[np.ndarray], Discriminant]:
    """A function from a mask over `samples` to the discriminant of all the others."""

    def fit_few_without(held: np.ndarray) -> Discriminant:
        kept = samples.where(~held)
        labelled = kept.embeddings(), kept.labels, kept.classes
        return discriminant(*whitening_of_few(*labelled, shrinkage, _emphasis(samples)))

    if _are_few(samples):
        return fit_few_without
    moments, scatter = totals(samples)
    factored = FactoredScatter.of(scatter, moments.freedom, shrinkage)

    def fit_without(held: np.ndarray) -> Discriminant:
        if not held.any():
            return discriminant(moments, factored.whitening())
        left_out = samples.where(held)
        remaining, rows = moments.added(left_out.embeddings(), left_out.labels, sign=-1)
        return discriminant(remaining, factored.whitening(without=rows))

    return fit_without
