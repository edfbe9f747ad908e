"""The default for photos: the discriminant of every photo's pooled layers, on a frozen backbone."""

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from sril.methods.frozen.base import Frozen, FrozenSettings
from sril.networks.backbone import Backbone
from sril.networks.classifiers import Classifier, Discriminant
from sril.parts.closed_form.covariance import Moments
from sril.parts.closed_form.discriminant import fitter, sum_up
from sril.parts.closed_form.samples import Samples
from sril.parts.closed_form.triangle import packed, unpacked
from sril.parts.validation import Validation
from sril.training.task import Task

_MOST_PHOTOS_UNSUMMED = 1024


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
        scatter = unpacked(self.triangle) if len(self.triangle) else torch.zeros(width, width)
        moments = Moments(self.counts, self.means.view(-1, width)).grown(samples.classes)
        waiting = samples.where(samples.rows.numpy() >= int(self.counts.sum()))
        moments = sum_up(waiting, moments, scatter)
        if len(waiting) > _MOST_PHOTOS_UNSUMMED:
            self.counts, self.means = moments.counts, moments.means.clone()
            self.triangle = packed(scatter)
        return moments, scatter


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

    def relabel(self, new_label_of: np.ndarray, moves: Mapping[bytes, int], task: Task) -> None:
        self.archive.totals = RunningTotals()
        super().relabel(new_label_of, moves, task)

    def fitter(self, samples: Samples, seed: int) -> Callable[[np.ndarray], Classifier]:
        return fitter(samples, self.settings.shrinkage, self.archive.totals.of_all)
