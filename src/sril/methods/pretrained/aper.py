"""APER (Zhou et al., IJCV 2024): nearest class mean on the adapted and the frozen embedding."""

from collections.abc import Callable

import numpy as np
from torch import nn

from sril.methods.frozen.base import nearest_mean_fitter
from sril.methods.pretrained.adapted_first import AdaptedFirst, AdaptedFirstSettings
from sril.networks.classifiers import Classifier, NearestMean
from sril.networks.steering import SideBySide, Steering
from sril.parts.closed_form.samples import Samples


class Aper(AdaptedFirst):
    Settings = AdaptedFirstSettings
    summary = "Adapters trained on the first task; nearest mean of adapted and frozen embeddings."
    classifier_name = "ncm"

    def encoder(self) -> nn.Module:
        return SideBySide(self.backbone, [self.adapters, Steering()])

    def new_classifier(self) -> Classifier:
        return NearestMean()

    def fitter(self, samples: Samples, seed: int) -> Callable[[np.ndarray], Classifier]:
        return nearest_mean_fitter(samples)
