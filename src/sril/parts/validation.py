"""What a method reports for the verdict and the calibration."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sril.networks.classifiers import ROWS_AT_ONCE, Classifier

_LOGITS_KEPT = 128


class Validation(NamedTuple):
    """The default classifier's outputs for photos that it was not fitted on."""

    keys: Tensor
    labels: Tensor
    predicted: Tensor
    top_logits: Tensor
    """Each photo's highest logits, best first. The rest add next to nothing to a softmax."""
    familiarity: Tensor
    groups: Tensor
    """Photos of one class and one group are near-duplicates, and so no independent evidence."""

    @classmethod
    @torch.no_grad()
    def of(cls, classifier: Classifier, embeddings: Tensor, keys: Tensor, labels: Tensor) -> Self:
        parts = []
        for chunk in embeddings.split(ROWS_AT_ONCE):
            logits, familiarity = classifier(chunk.float())
            best = logits.topk(min(_LOGITS_KEPT, logits.shape[1]))
            parts.append((best.indices[:, 0], best.values, familiarity))
        predicted, top_logits, familiarity = map(torch.cat, zip(*parts, strict=True))
        return cls(keys, labels, predicted, top_logits, familiarity, torch.arange(len(labels)))

    @classmethod
    def joined(cls, parts: Sequence[Validation]) -> Validation | None:
        return cls(*map(torch.cat, zip(*parts, strict=True))) if parts else None
