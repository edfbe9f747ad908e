"""Class means and a shared scatter that cover every image taught, and follow a changing network."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sril.networks.classifiers import Linear
from sril.parts.closed_form.ridge import solve_ridge

_PENALTY_FOR_A_FEATURE_AN_IMAGE = 0.3
_DRIFT_PENALTY = 0.5
_TINY = 1e-8


class ClassStatistics(nn.Module):
    counts: Tensor
    means: Tensor
    scatter: Tensor
    """The sum of each feature row's outer product, about its class's mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(0))
        self.register_buffer("means", torch.zeros(0, width))
        self.register_buffer("scatter", torch.zeros(0, 0))

    def grow(self, classes: int) -> None:
        added, width = classes - len(self.counts), self.means.shape[1]
        self.counts = torch.cat([self.counts, torch.zeros(added)])
        self.means = torch.cat([self.means, torch.zeros(added, width)])
        if not len(self.scatter):
            self.scatter = torch.zeros(width, width)

    def keep_classes(self, kept: Tensor) -> None:
        self.counts, self.means = self.counts[kept], self.means[kept]

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Exact however the rows are split up (Chan et al., 1979)."""
        classes, local, arrived = labels.unique(return_inverse=True, return_counts=True)
        sums = torch.zeros(len(classes), features.shape[1]).index_add_(0, local, features)
        means, known = sums / arrived[:, None], self.counts[classes]
        share, gaps = arrived / (known + arrived), means - self.means[classes]
        rows = torch.cat([features - means[local], gaps * (known * share).sqrt()[:, None]])
        self.scatter.addmm_(rows.T, rows)
        self.means[classes] += share[:, None] * gaps
        self.counts[classes] += arrived

    def carry(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Move to a new feature space, given some images' features before and after.

        Their change is regressed on the old features. What that leaves unexplained is noise,
        which widens the scatter.
        """
        width, origin = len(self.scatter), self.means.mean(0)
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
        slopes = solve_ridge(cross, inputs, _DRIFT_PENALTY * _mean_variance(inputs))
        self.means += change_sum / count + (self.means - origin - input_sum / count) @ slopes
        unexplained = changes.addmm_(cross.T, slopes, alpha=-1)
        slopes.diagonal().add_(1)
        noise = float(self.counts.sum()) / count
        self.scatter = unexplained.addmm_(slopes.T, self.scatter @ slopes, beta=noise)

    def discriminant(self, scale: float) -> Linear:
        """Equal priors. Logits are scaled so that classes lie equally far apart on any data."""
        centre, rows_a_feature = self.means.mean(0), float(self.counts.sum()) / len(self.scatter)
        offsets = self.means - centre
        # With one image a class there is no scatter, and the means' own spread sets the scale.
        variance = _mean_variance(self.scatter) + 1e-3 * float(offsets.square().mean())
        penalty = variance * max(_PENALTY_FOR_A_FEATURE_AN_IMAGE / rows_a_feature, 0.01)
        weights = solve_ridge(offsets.T, self.scatter, penalty).T
        separation = float((offsets * weights).sum(1).mean())
        weights = weights * (scale / separation if separation > 0 else 0)
        return Linear(weights, -((centre + offsets / 2) * weights).sum(1))


def _mean_variance(scatter: Tensor) -> float:
    return max(float(scatter.diagonal().mean()), _TINY)
