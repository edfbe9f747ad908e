"""Which photos look alike to a model, and so which taught photos explain an answer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sril.data.images import split_keys
from sril.learner.ledger import TaughtPhoto
from sril.networks.backbone import unit
from sril.networks.classifiers import Classifier
from sril.parts.closed_form.samples import Remembered
from sril.training.randomness import generator

_SKETCH_WIDTH = 512
_SIMILAR_SHOWN = 3
_CLASSES_WORTH_THE_APPEARANCE = 2


def sketch(embeddings: Tensor) -> Tensor:
    """Unit rows that are short enough to hold for a large pile, and keep the photos' distances."""
    width = embeddings.shape[1]
    if width <= _SKETCH_WIDTH:
        return unit(embeddings)
    signs = torch.randn(width, generator=generator("sketch")).sign()
    columns = torch.arange(width) % _SKETCH_WIDTH
    folded = torch.zeros(len(embeddings), _SKETCH_WIDTH).index_add_(1, columns, embeddings * signs)
    return unit(folded)


class Explainer:
    """Appearance alone finds the same shelf, whatever is on it. So the logits count for most."""

    @torch.no_grad()
    def __init__(
        self, known: Remembered, taught: Sequence[TaughtPhoto], classifier: Classifier
    ) -> None:
        photo_of, samples = {photo.key: photo for photo in taught}, known.samples
        self._photos = [photo_of[key] for key in split_keys(known.keys)]
        self._classifier = classifier
        rows = [(classifier.logits(part), sketch(part)) for part in samples.in_parts()]
        logits, sketches = map(torch.cat, zip(*rows, strict=True))
        self._centre = sketches.mean(0)
        self._positions = self._position(logits, sketches)

    def _position(self, logits: Tensor, sketches: Tensor) -> Tensor:
        """Unit rows whose products mix two cosines: of the logits, and of the appearance."""
        classes = logits.shape[1]
        share = (classes - 1) / (classes + _CLASSES_WORTH_THE_APPEARANCE)
        classified, seen = unit(logits - logits.mean(1, True)), unit(sketches - self._centre)
        return torch.cat([share**0.5 * classified, (1 - share) ** 0.5 * seen], 1)

    @torch.no_grad()
    def similar(self, embedding: Tensor) -> list[dict[str, Any]]:
        """The nearest taught photos' `path`, `label` and `similarity`, which is at most 1."""
        asked = self._position(self._classifier.logits(embedding[None]), sketch(embedding[None]))
        best = (self._positions @ asked[0]).topk(min(_SIMILAR_SHOWN, len(self._photos)))
        photos = (self._photos[row] for row in best.indices.tolist())
        return [
            {"path": photo.path, "label": photo.label, "similarity": similarity}
            for photo, similarity in zip(photos, best.values.tolist(), strict=True)
        ]
