"""From photos to labels, calibrated scores and the `unknown` flag, whichever engine computes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sril.data.loading import Decoded, decoded_chunks
from sril.data.preprocessing import Preprocessing
from sril.data.sources import Photos
from sril.errors import SrilError
from sril.runtime.predictions import Candidate, Prediction

Pixels = Sequence[np.ndarray]
"""Decoded photos, each uint8 (side, side, 3)."""


class Outputs(NamedTuple):
    """What a model computes for a batch. An ONNX export's outputs have these names."""

    probabilities: np.ndarray
    """(batch, classes)"""
    unknown: np.ndarray
    familiarity: np.ndarray


class Predictor:
    """A model, or one task of it, which later updates leave alone. Threads may share it."""

    def __init__(
        self,
        classes: list[str],
        image_size: int,
        preprocessing: Preprocessing,
        accept_from: float | None,
    ) -> None:
        self.classes = classes
        self.image_size = image_size
        self.preprocessing = preprocessing
        self.accept_from = accept_from

    def outputs(self, pixels: Pixels) -> Outputs:
        """Each engine writes this. `pixels` is not empty."""
        raise NotImplementedError

    def predict(self, photos: Photos, top: int) -> Iterator[Prediction]:
        require_top(top)
        return (prediction for _, prediction in self.with_photos(photos, top))

    def with_photos(self, photos: Photos, top: int) -> Iterator[tuple[Decoded, Prediction]]:
        for chunk in self.decoded(photos):
            usable = [decoded.pixels for decoded in chunk if decoded.pixels is not None]
            yield from paired(chunk, self.predict_pixels(usable, top))

    def decoded(self, photos: Photos) -> Iterator[list[Decoded]]:
        return decoded_chunks(photos, self.image_size, "Predicting", (), self.preprocessing)

    def predict_pixels(self, pixels: Pixels, top: int) -> list[Prediction]:
        require_top(top)
        return self.predictions(self.outputs(pixels), top) if len(pixels) else []

    def predictions(self, outputs: Outputs, top: int) -> list[Prediction]:
        return [self._prediction(*row, top) for row in zip(*outputs, strict=True)]

    def _prediction(
        self, scores: np.ndarray, unknown: np.bool, familiarity: np.float32, top: int
    ) -> Prediction:
        ranked = np.argsort(-scores, kind="stable")[:top]
        best = [Candidate(self.classes[label], float(scores[label])) for label in ranked]
        accepted = None
        if self.accept_from is not None:
            accepted = best[0].score >= self.accept_from and not unknown
        return Prediction(
            None, *best[0], bool(unknown), best, float(familiarity), accepted=accepted
        )


def paired(chunk: list[Decoded], made: list[Prediction]) -> Iterator[tuple[Decoded, Prediction]]:
    """Each photo with its path and its prediction or error. `made` has only the usable ones'."""
    predictions = iter(made)
    for decoded in chunk:
        path = decoded.photo.name if hasattr(decoded.photo.source, "read_bytes") else None
        if decoded.problem:
            yield decoded, Prediction(path, error=decoded.problem)
        else:
            yield decoded, replace(next(predictions), path=path)


def require_top(top: int) -> None:
    if top < 1:
        raise SrilError(f"top must be 1 or more, not {top}")


class OpenModel(NamedTuple):
    """One revision of a model, ready to predict."""

    revision: str
    classes: list[str]
    tasks: list[str]
    predictor: Callable[[str | None], Predictor]
    """Takes a task's descriptor, and raises `SrilError` if the model has no such task."""
