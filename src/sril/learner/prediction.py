"""Predicting with a model that PyTorch holds."""

from collections.abc import Iterator
from copy import deepcopy
from threading import Lock

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.loading import Decoded, chunks
from sril.data.sources import Photos
from sril.learner.model import View
from sril.runtime.predictions import Prediction
from sril.runtime.predictor import Outputs, Pixels, Predictor, paired, require_top
from sril.training.execution import Execution
from sril.training.inference import Embedder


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


class TorchPredictor(Predictor):
    """A copy of a model as it is now."""

    def __init__(self, view: View, execution: Execution) -> None:
        accept_from = view.calibration.accept_from
        super().__init__(view.classes, view.image_size, view.preprocessing, accept_from)
        self._embedder = Embedder(view.encoder, execution, view.largest_batch)
        self._decision = deepcopy(Decision(view))
        self.classifier = self._decision.classifier
        self._network_in_use = Lock()

    def outputs(self, pixels: Pixels) -> Outputs:
        return self.decide(self.embed(pixels))

    def with_embeddings(
        self, photos: Photos, top: int
    ) -> Iterator[tuple[Decoded, Prediction, Tensor | None]]:
        """As `with_photos`, with each usable photo's embedding too."""
        require_top(top)
        for chunk in self.decoded(photos):
            usable = [decoded.pixels for decoded in chunk if decoded.pixels is not None]
            embeddings = self.embed(usable) if usable else torch.zeros(0)
            rows = iter(embeddings)
            made = self.predictions(self.decide(embeddings), top) if usable else []
            for decoded, prediction in paired(chunk, made):
                yield decoded, prediction, None if decoded.problem else next(rows)

    def embed(self, pixels: Pixels) -> Tensor:
        """float32 (photos, width) on the CPU, by the engine that `learn` uses."""
        batches = map(np.stack, chunks(pixels, self._embedder.batch_size(self.image_size)))
        with self._network_in_use:
            return torch.cat(list(self._embedder.stream(batches)))

    @torch.no_grad()
    def decide(self, embeddings: Tensor) -> Outputs:
        return Outputs(*(output.numpy() for output in self._decision(embeddings)))
