"""Nearest class mean on frozen features: SimpleCIL (Zhou et al., IJCV 2024)."""

from collections.abc import Callable

import numpy as np

from sril.methods.frozen.base import Frozen, FrozenSettings, nearest_mean_fitter
from sril.networks.classifiers import Classifier, NearestMean
from sril.parts.closed_form.samples import Samples


class NearestClassMean(Frozen):
    Settings = FrozenSettings
    summary = "Frozen backbone, nearest class mean."
    classifier_name = "ncm"

    def new_classifier(self) -> Classifier:
        return NearestMean()

    def fitter(self, samples: Samples, seed: int) -> Callable[[np.ndarray], Classifier]:
        return nearest_mean_fitter(samples)
