"""RanPAC (McDonnell et al., NeurIPS 2023) in full: adapters first, then its ridge head."""

from collections.abc import Callable

import numpy as np
from torch import nn

from sril.methods.pretrained.adapted_first import AdaptedFirst, AdaptedFirstSettings
from sril.networks.classifiers import Classifier, RandomRidge
from sril.networks.encoders import UnitEmbedding
from sril.networks.steering import Steered
from sril.parts.closed_form.random_ridge import RandomRidgeSettings
from sril.parts.closed_form.samples import Samples


class RanPacAdapterSettings(RandomRidgeSettings, AdaptedFirstSettings):
    pass


class RanPacAdapter(AdaptedFirst):
    Settings = RanPacAdapterSettings
    settings: RanPacAdapterSettings
    summary = "Adapters trained on the first task; ridge regression on random ReLU features."
    classifier_name = "ranpac"

    def encoder(self) -> nn.Module:
        return UnitEmbedding(Steered(self.backbone, self.adapters))

    def new_classifier(self) -> Classifier:
        return RandomRidge()

    def fitter(self, samples: Samples, seed: int) -> Callable[[np.ndarray], Classifier]:
        return self.settings.ridge_fitter(samples, seed)
