"""Predicting with a model that PyTorch holds."""

from copy import deepcopy
from threading import Lock

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.loading import chunks
from sril.learner.model import View
from sril.runtime.predictor import Outputs, Pixels, Predictor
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
        self._network_in_use = Lock()

    def outputs(self, pixels: Pixels) -> Outputs:
        return self.decide(self.embed(pixels))

    def embed(self, pixels: Pixels) -> Tensor:
        """float32 (photos, width) on the CPU, by the engine that `learn` uses."""
        batches = map(np.stack, chunks(pixels, self._embedder.batch_size(self.image_size)))
        with self._network_in_use:
            return torch.cat(list(self._embedder.stream(batches)))

    @torch.no_grad()
    def decide(self, embeddings: Tensor) -> Outputs:
        return Outputs(*(output.numpy() for output in self._decision(embeddings)))
