"""RanPAC's head (McDonnell et al., NeurIPS 2023): ridge regression on random ReLU features."""

from collections.abc import Callable

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from sril.networks.classifiers import Classifier, RandomRidge
from sril.parts.base import PartSettings
from sril.parts.closed_form.ridge import Ridge
from sril.parts.closed_form.samples import Samples
from sril.training.randomness import generator

# The paper's 1e-8 to 1e8 is for features of any scale. Embeddings here have length 1.
_PENALTIES = (1e0, 1e1, 1e2, 1e3, 1e4, 1e5)
_PENALTY_WITHOUT_VALIDATION = 1e2
_MOST_SCORED = 4000


class RandomRidgeSettings(PartSettings):
    random_features: int = Field(10_000, ge=1, le=20_000)
    penalty: float | None = Field(None, ge=1e-3)

    def ridge_fitter(self, samples: Samples, seed: int) -> Callable[[np.ndarray], Classifier]:
        """From a mask over `samples`, which are unit vectors, to a head fitted on the others."""
        shape = samples.width, self.random_features
        projection = torch.randn(shape, generator=generator(seed, "projection"))

        def features(rows: Tensor) -> Tensor:
            return (samples.embeddings(rows) @ projection).relu().double()

        ridge = Ridge(features, samples.labels, samples.classes, projection.shape[1])
        penalty = self.penalty or _best_penalty(samples, features, ridge)
        return lambda held: RandomRidge(projection, ridge.without(held)(penalty).float())


def _best_penalty(samples: Samples, features: Callable[[Tensor], Tensor], ridge: Ridge) -> float:
    """By squared error on one fold. The paper splits the newest task, so its order matters."""
    held = (samples.folds == samples.folds.max()) & (samples.folds >= 0)
    if held.all() or not held.any():
        return _PENALTY_WITHOUT_VALIDATION
    rows = torch.from_numpy(np.flatnonzero(held)[:_MOST_SCORED])
    scored, targets = features(rows), F.one_hot(samples.labels[rows], samples.classes).double()
    weights_at = ridge.without(held)
    return min(_PENALTIES, key=lambda each: float(F.mse_loss(scored @ weights_at(each), targets)))
