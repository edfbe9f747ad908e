"""RanPAC's ridge head on random features (McDonnell et al., NeurIPS 2023), without adapters."""

from collections.abc import Callable

import numpy as np

from sril.methods.frozen.base import Frozen, FrozenSettings
from sril.networks.classifiers import Classifier, RandomRidge
from sril.parts.closed_form.random_ridge import RandomRidgeSettings
from sril.parts.closed_form.samples import Samples


class RanPacSettings(RandomRidgeSettings, FrozenSettings):
    pass


class RanPac(Frozen):
    Settings = RanPacSettings
    settings: RanPacSettings
    summary = "Frozen backbone, ridge regression on random ReLU features."
    classifier_name = "ranpac"

    def new_classifier(self) -> Classifier:
        return RandomRidge()

    def fitter(self, samples: Samples, seed: int) -> Callable[[np.ndarray], Classifier]:
        return self.settings.ridge_fitter(samples, seed)
