"""A learner as a scikit-learn classifier."""

from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from sril.data.names import class_name
from sril.errors import SrilError
from sril.learner.calibration import calibrate
from sril.learner.learner import Learner
from sril.methods.registry import DEFAULT_FOR_PHOTOS
from sril.parts.closed_form.discriminant import fitter
from sril.parts.closed_form.samples import Samples
from sril.parts.near_duplicates import FOLDS, assign_folds
from sril.parts.validation import Validation


class IncrementalClassifier(ClassifierMixin, BaseEstimator):
    """`X` holds images in any form that `Learner` takes, such as a list of paths.

    A numeric table is taken as ready embeddings, one row an image, and gets the default head.
    `partial_fit` may bring new classes at any time. `settings` are the method's own. After fitting
    on images, `learner_` can be saved, exported or asked anything else.
    """

    def __init__(
        self,
        method: str = DEFAULT_FOR_PHOTOS,
        backbone: str | None = None,
        *,
        seed: int = 1,
        device: str | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.method = method
        self.backbone = backbone
        self.seed = seed
        self.device = device
        self.settings = settings

    def fit(self, X: Any, y: Any) -> Self:
        for name in ("classes_", "learner_", "head_", "n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """`classes` is accepted as scikit-learn's tools pass it, but is never needed."""
        is_first = not hasattr(self, "classes_")
        on_images = _holds_images(X) if is_first else hasattr(self, "learner_")
        if on_images:
            y = column_or_1d(y, warn=True)
        else:
            X, y = validate_data(self, X, y, reset=is_first, dtype=np.float64)
        check_classification_targets(y)
        known = [] if is_first else [self.classes_]
        all_classes = unique_labels(y, *known, *([] if classes is None else [classes]))
        if on_images:
            learner = self._new_learner() if is_first else self.learner_
            learner.learn(list(X), y.tolist())
            self.learner_: Learner = learner
        elif (self.method, self.backbone) != (DEFAULT_FOR_PHOTOS, None):
            raise ValueError("a table of numbers gets the default head; give images instead")
        else:
            self.head_: _Head = _Head(X, y) if is_first else self.head_.extended(X, y)
        self.classes_: np.ndarray = all_classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """(images, classes), in the order of `classes_`."""
        check_is_fitted(self, "classes_")
        if hasattr(self, "head_"):
            X = validate_data(self, X, reset=False, dtype=np.float64)
            probabilities = np.zeros((len(X), len(self.classes_)))
            taught = np.searchsorted(self.classes_, self.head_.classes)
            probabilities[:, taught] = self.head_.probabilities(X)
            return probabilities
        names, rows = list(map(class_name, self.classes_.tolist())), []
        for prediction in self.learner_.predict_each(list(X), top=len(names)):
            if prediction.error:
                raise SrilError(prediction.error)
            scores = dict(prediction.top)
            rows.append([scores.get(name, 0.0) for name in names])
        return np.array(rows)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def _new_learner(self) -> Learner:
        how = {"seed": self.seed, "device": self.device, **(self.settings or {})}
        return Learner(self.method, self.backbone, **how)


def _holds_images(X: Any) -> bool:
    if getattr(X, "ndim", 1) != 1:
        return bool(X.ndim > 2)
    first = next(iter(X), None) if hasattr(X, "__iter__") else None
    is_file = isinstance(first, str | bytes | PathLike | Image.Image) or hasattr(first, "read")
    return is_file or getattr(first, "ndim", 0) >= 2


class _Head:
    """The default head on a table of embeddings, with a cross-validated temperature."""

    @torch.no_grad()
    def __init__(self, table: np.ndarray, targets: np.ndarray) -> None:
        self._table, self._targets = table.copy(), targets.copy()
        self.classes, labels = np.unique(targets, return_inverse=True)
        # The head computes in float32, and expects rows about one unit long.
        self._centre = table.mean(0)
        self._scale = float(np.sqrt(table.var(0).sum())) or 1.0
        samples = Samples.of(
            self._standardised(table).float(), torch.tensor(labels), len(self.classes)
        )
        fit_without, no_keys = fitter(samples), torch.zeros(len(labels), 1, dtype=torch.uint8)
        folds = assign_folds(np.arange(len(labels)), labels, no_keys.numpy())
        parts = [
            Validation.of(
                fit_without(held), samples.stored[rows], no_keys[rows], samples.labels[rows]
            )
            for held in (folds == fold for fold in range(FOLDS))
            if len(rows := samples.rows[held])
        ]
        self._classifier = fit_without(np.zeros(len(labels), bool))
        rough = self._classifier.rough_temperature
        self._temperature = calibrate(Validation.joined(parts), rough).temperature

    def extended(self, table: np.ndarray, targets: np.ndarray) -> _Head:
        return _Head(np.concatenate([self._table, table]), np.concatenate([self._targets, targets]))

    def probabilities(self, table: np.ndarray) -> np.ndarray:
        logits = (
            self._standardised(table) @ self._classifier.weights.double().T
            + self._classifier.biases
        )
        return (logits / self._temperature).softmax(1).numpy()

    def _standardised(self, table: np.ndarray) -> torch.Tensor:
        return torch.from_numpy((table - self._centre) / self._scale)
