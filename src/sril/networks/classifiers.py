"""Classifiers over embeddings: what predicts, is evaluated and is exported."""

import torch
from torch import Tensor, nn

from sril.networks.backbone import unit
from sril.networks.heads import Head

ROWS_AT_ONCE = 1024


class Classifier(nn.Module):
    rough_temperature: float = 1.0
    """What divides the logits while there are too few photos to calibrate on."""

    def forward(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """A logit for each class, and a familiarity that is low for things never taught."""
        logits = self.logits(embedding)
        return logits, logits.amax(1)

    def logits(self, embedding: Tensor) -> Tensor:
        raise NotImplementedError

    def labels(self, embeddings: Tensor) -> Tensor:
        return torch.cat([self.logits(rows).argmax(1) for rows in embeddings.split(ROWS_AT_ONCE)])


class TrainedHead(Classifier):
    """A network's own head, without its padding."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head
        self.classes = head.classes

    def logits(self, embedding: Tensor) -> Tensor:
        return self.head.logits(embedding)[:, : self.classes]


class NearestMean(Classifier):
    """The cosine to each class's prototype."""

    rough_temperature = 0.05
    prototypes: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("prototypes", torch.zeros(0, 0))

    def fit(self, vectors: Tensor, labels: Tensor, classes: int) -> "NearestMean":
        sums = vectors.new_zeros(classes, vectors.shape[1]).index_add_(0, labels, vectors)
        self.prototypes = unit(sums)
        return self

    def logits(self, embedding: Tensor) -> Tensor:
        return unit(embedding) @ self.prototypes.T
