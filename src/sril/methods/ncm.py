"""Nearest class mean on frozen features: SimpleCIL (Zhou et al., IJCV 2024)."""

from collections.abc import Callable

import numpy as np

from sril.methods.frozen import Frozen, FrozenSettings
from sril.methods.samples import Samples
from sril.networks.classifiers import Classifier, NearestMean


class NearestClassMean(Frozen):
    Settings = FrozenSettings
    summary = "Frozen backbone, nearest class mean."
    classifier_name = "ncm"

    def new_classifier(self) -> Classifier:
        return NearestMean()

    def fitter(self, samples: Samples, seed: int) -> Callable[[np.ndarray], Classifier]:
        sums = samples.class_sums()  # A sum has its mean's direction.
        return lambda held: NearestMean(sums - samples.where(held).class_sums())
