"""Nearest class mean on frozen features: SimpleCIL (Zhou et al., IJCV 2024)."""

from sril.methods.frozen import Frozen, FrozenSettings
from sril.methods.samples import Samples
from sril.networks.classifiers import Classifier, NearestMean


class NearestClassMean(Frozen):
    Settings = FrozenSettings
    summary = "Frozen backbone, nearest class mean."
    classifier_name = "ncm"

    def new_classifier(self) -> Classifier:
        return NearestMean()

    def fit(self, samples: Samples, seed: int) -> Classifier:
        return NearestMean(samples.class_means())
