"""RanPAC's ridge head on random features (McDonnell et al., NeurIPS 2023), without adapters."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from sril.methods.frozen import Frozen, FrozenSettings
from sril.methods.ridge import Gram
from sril.methods.samples import Samples
from sril.networks.classifiers import Classifier, RandomRidge
from sril.training.randomness import generator

# The paper's 1e-8 to 1e8 is for features of any scale. Embeddings here have length 1.
_PENALTIES = (1e0, 1e1, 1e2, 1e3, 1e4, 1e5)
_PENALTY_WITHOUT_VALIDATION = 1e2
_MOST_SCORED = 4000


class RanPacSettings(FrozenSettings):
    random_features: int = Field(10_000, ge=1, le=20_000)
    penalty: float | None = Field(None, ge=1e-3)


class RanPac(Frozen):
    Settings = RanPacSettings
    settings: RanPacSettings
    summary = "Frozen backbone, ridge regression on random ReLU features."
    classifier_name = "ranpac"

    def new_classifier(self) -> Classifier:
        return RandomRidge()

    def fit(self, samples: Samples, seed: int) -> Classifier:
        shape = samples.width, self.settings.random_features
        projection = torch.randn(shape, generator=generator(seed, "projection"))
        penalty = self.settings.penalty or _best_penalty(samples, projection)
        weights = _gram(samples, projection).regress(penalty, samples.labels, samples.classes)
        return RandomRidge(projection, weights.float())


def _gram(samples: Samples, projection: Tensor) -> Gram:
    def features(part: slice) -> Tensor:
        return (samples.embeddings(part) @ projection).relu().double()

    return Gram(features, len(samples), projection.shape[1])


def _best_penalty(samples: Samples, projection: Tensor) -> float:
    """By squared error on one fold. The paper splits the newest task, so its order matters."""
    held = (samples.folds == samples.folds.max()) & (samples.folds >= 0)
    if held.all() or not held.any():
        return _PENALTY_WITHOUT_VALIDATION
    fitted, scored = samples.where(~held), samples.where(held)
    gram = _gram(fitted, projection)
    features = (scored.embeddings(slice(_MOST_SCORED)) @ projection).relu().double()
    targets = F.one_hot(scored.labels[:_MOST_SCORED], samples.classes).double()

    def error(penalty: float) -> float:
        weights = gram.regress(penalty, fitted.labels, samples.classes)
        return float(F.mse_loss(features @ weights, targets))

    return min(_PENALTIES, key=error)
