"""From photos to labels, calibrated scores and the `unknown` flag."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.loading import Decoded, chunks, decoded_chunks
from sril.data.sources import Photos
from sril.learner.model import View
from sril.training.execution import Execution
from sril.training.inference import Embedder


class Candidate(NamedTuple):
    label: str
    score: float


@dataclass(frozen=True)
class Prediction:
    """For a photo that could not be read, `error` says why and the other results are None."""

    path: str | None
    label: str | None = None
    score: float | None = None
    unknown: bool | None = None
    top: list[Candidate] = field(default_factory=list)
    familiarity: float | None = None
    """Higher for photos more like what was taught. `unknown` is this against a threshold."""
    error: str | None = None

    def as_dict(self) -> dict[str, Any]:
        values = {**vars(self), "top": [candidate._asdict() for candidate in self.top]}
        if self.error is None:
            del values["error"]
        return values


class Decision(nn.Module):
    """Embeddings to (probabilities, unknown, familiarity). Prediction and export share it."""

    def __init__(self, view: View) -> None:
        super().__init__()
        calibration = view.calibration
        self.classifier = next(iter(view.classifiers.values()))
        self.temperature = calibration.temperature
        self.threshold = calibration.unknown_below
        if self.threshold is None:
            self.threshold = torch.finfo(torch.float32).min

    def forward(self, embedding: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, familiarity = self.classifier(embedding)
        return (logits / self.temperature).softmax(1), familiarity < self.threshold, familiarity


class Predictor:
    """A copy of a model as it is now, which later updates leave alone. Threads may share it."""

    def __init__(self, view: View, execution: Execution) -> None:
        self.classes = view.classes
        self._side, self._preprocessing = view.image_size, view.preprocessing
        self._embedder = Embedder(view.encoder, execution, view.largest_batch)
        self._decision = deepcopy(Decision(view))
        self._network_in_use = Lock()

    def predict(self, photos: Photos, top: int) -> Iterator[Prediction]:
        return (prediction for _, prediction in self.with_photos(photos, top))

    def with_photos(self, photos: Photos, top: int) -> Iterator[tuple[Decoded, Prediction]]:
        for chunk in decoded_chunks(photos, self._side, "Predicting", (), self._preprocessing):
            results = self._results([d.pixels for d in chunk if d.pixels is not None], top)
            for decoded in chunk:
                path = decoded.photo.name if hasattr(decoded.photo.source, "read_bytes") else None
                if decoded.problem:
                    yield decoded, Prediction(path, error=decoded.problem)
                else:
                    best, unknown, familiarity = next(results)
                    yield decoded, Prediction(path, *best[0], unknown, best, familiarity)

    def _results(
        self, pixels: list[np.ndarray], top: int
    ) -> Iterator[tuple[list[Candidate], bool, float]]:
        batches = map(np.stack, chunks(pixels, self._embedder.batch_size(self._side)))
        with self._network_in_use:
            embeddings = torch.cat(list(self._embedder.stream(batches)))
        with torch.no_grad():
            probabilities, unknown, familiarity = self._decision(embeddings)
        scores, labels = probabilities.topk(min(top, len(self.classes)))
        columns = (column.tolist() for column in (labels, scores, unknown, familiarity))
        for best_labels, best_scores, *flags in zip(*columns, strict=True):
            names = [self.classes[label] for label in best_labels]
            yield list(map(Candidate, names, best_scores)), flags[0], flags[1]
