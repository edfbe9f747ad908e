"""FeCAM (Goswami et al., NeurIPS 2023): a Mahalanobis distance for each class, and no training."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sril.data.images import rows_by_class
from sril.methods.frozen.base import Frozen, FrozenSettings
from sril.networks.classifiers import Classifier, Mahalanobis
from sril.parts.closed_form.ridge import ridge_factor
from sril.parts.closed_form.samples import Samples

_LEAST_VARIANCE = 1e-12


def class_metric(embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One class's mean, precisions and axes, as `Mahalanobis` holds them.

    The covariance `S` is shrunk to `S + mean(diag S) I`, and rescaled to a correlation matrix.
    Woodbury's identity inverts that with no more axes than the class has photos.
    """
    mean = embeddings.mean(0)
    rows = embeddings - mean
    # In these units, the shrunk covariance is `rows' rows + I`.
    rows = rows / rows.square().sum(0).mean().clamp(min=_LEAST_VARIANCE).sqrt()
    if len(rows) > rows.shape[1]:
        rows = torch.linalg.qr(rows, "r").R
    diagonal = rows.square().sum(0) + 1
    axes = torch.linalg.solve_triangular(ridge_factor(rows @ rows.T, 1), rows, upper=False)
    return mean, diagonal, axes * diagonal.sqrt()


class Fecam(Frozen):
    Settings = FrozenSettings
    summary = "Frozen backbone, Mahalanobis distance under each class's own covariance."
    classifier_name = "fecam"

    def new_classifier(self) -> Classifier:
        return Mahalanobis()

    def fitter(self, samples: Samples, seed: int) -> Callable[[np.ndarray], Classifier]:
        by_class = rows_by_class(samples.labels.numpy())

        def fitted_without(held: np.ndarray) -> Classifier:
            kept = (by_class[label][~held[by_class[label]]] for label in range(samples.classes))
            metrics = (class_metric(samples.embeddings(torch.from_numpy(rows))) for rows in kept)
            means, precisions, axes = map(list, zip(*metrics, strict=True))
            return Mahalanobis(
                torch.stack(means), torch.stack(precisions), pad_sequence(axes, batch_first=True)
            )

        return fitted_without
