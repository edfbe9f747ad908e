"""Class means and a shared scatter that cover every image taught, and follow a changing network."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sril.networks.classifiers import Linear
from sril.parts.closed_form.covariance import FactoredScatter, Moments
from sril.parts.closed_form.discriminant import discriminant
from sril.parts.closed_form.ridge import solve_ridge
from sril.parts.closed_form.triangle import packed, packed_gram, unpacked

_PENALTY_FOR_A_FEATURE_AN_IMAGE = 0.3
_LEAST_PENALTY = 0.01
_DRIFT_PENALTY = 0.5
_TINY = 1e-8


class ClassStatistics(nn.Module):
    counts: Tensor
    means: Tensor
    triangle: Tensor
    """The scatter, packed: the sum of each feature row's outer product, about its class's mean."""

    def __init__(self, width: int, views: int = 1) -> None:
        """Each image is added as `views` rows: itself, and perhaps its mirror image."""
        super().__init__()
        self.views = views
        self.register_buffer("counts", torch.zeros(0))
        self.register_buffer("means", torch.zeros(0, width))
        self.register_buffer("triangle", torch.zeros(0))

    @property
    def width(self) -> int:
        return self.means.shape[1]

    def grow(self, classes: int) -> None:
        self.counts, self.means = Moments(self.counts, self.means).grown(classes)
        if not len(self.triangle):
            self.triangle = torch.zeros(self.width * (self.width + 1) // 2)

    def keep_classes(self, kept: Tensor) -> None:
        self.counts, self.means = self.counts[kept], self.means[kept]

    def add(self, features: Tensor, labels: Tensor) -> None:
        (self.counts, self.means), rows = Moments(self.counts, self.means).added(features, labels)
        self.triangle += packed_gram(rows)

    def carry(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Move to a new feature space, given some images' features before and after.

        Their change is regressed on the old features. What that leaves unexplained is noise,
        which widens the scatter.
        """
        width, origin = self.width, self.means.mean(0)
        inputs, cross, changes = (torch.zeros(width, width) for _ in range(3))
        input_sum, change_sum, count = torch.zeros(width), torch.zeros(width), 0
        for before, after in pairs:
            start, change = before - origin, after - before
            inputs.addmm_(start.T, start)
            cross.addmm_(start.T, change)
            changes.addmm_(change.T, change)
            input_sum, change_sum = input_sum + start.sum(0), change_sum + change.sum(0)
            count += len(before)
        inputs.addr_(input_sum, input_sum, alpha=-1 / count)
        cross.addr_(input_sum, change_sum, alpha=-1 / count)
        changes.addr_(change_sum, change_sum, alpha=-1 / count)
        slopes = solve_ridge(
            cross, inputs, _DRIFT_PENALTY * max(float(inputs.diagonal().mean()), _TINY)
        )
        self.means += change_sum / count + (self.means - origin - input_sum / count) @ slopes
        unexplained = changes.addmm_(cross.T, slopes, alpha=-1)
        slopes.diagonal().add_(1)
        noise = float(self.counts.sum()) / count
        scatter = unexplained.addmm_(slopes.T, unpacked(self.triangle) @ slopes, beta=noise)
        self.triangle = packed(scatter)

    def discriminant(self, scale: float) -> Linear:
        """The discriminant's logits, on a scale that is the same on any data.

        At a class's mean, its own logit lies `scale` above the average logit.
        """
        rows = Moments(self.counts, self.means)
        penalty = _PENALTY_FOR_A_FEATURE_AN_IMAGE * self.width / float(self.counts.sum())
        penalty = max(penalty, _LEAST_PENALTY)
        factored = FactoredScatter.of(
            unpacked(self.triangle), rows.freedom, penalty / (1 + penalty)
        )
        # An image's views are one sample, so a small class still counts as small.
        fitted = discriminant(Moments(self.counts / self.views, self.means), factored.whitening())
        offsets = self.means - self.means.mean(0)
        separation = float((offsets * fitted.weights).sum(1).mean())
        factor = scale / separation if separation > 0 else 0
        return Linear(factor * fitted.weights, factor * fitted.biases)
