"""Turning logits into probabilities, and familiarity into the `unknown` flag."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from sril.methods.validation import Validation
from sril.settings import Settings

FALSE_ALARM_RATE = 0.05
FEWEST_PHOTOS = 10
_MOST_PHOTOS = 10_000
_BINS = 15


class Calibration(Settings):
    temperature: float = Field(default=1.0, gt=0)
    unknown_below: float | None = None
    photos: int = 0
    """How many unfitted photos it rests on. With 0, scores are rough and nothing is unknown."""


def calibrate(validation: Validation | None, rough_temperature: float) -> Calibration:
    if validation is None or len(validation.labels) < FEWEST_PHOTOS:
        return Calibration(temperature=rough_temperature)
    photos = len(validation.labels)
    stride = -(-photos // _MOST_PHOTOS)
    correct = validation.predicted == validation.labels
    rank = max(int(FALSE_ALARM_RATE * (photos + 1)), 1)
    return Calibration(
        temperature=_temperature(validation.top_logits[::stride], correct[::stride]),
        unknown_below=float(validation.familiarity.kthvalue(rank).values),
        photos=photos,
    )


def _temperature(top_logits: Tensor, correct: Tensor) -> float:
    """The one that makes the top score the best forecast of being right."""
    gaps = (top_logits - top_logits[:, :1]).double()
    typical_gap = float(-gaps[:, 1].median()) if gaps.shape[1] > 1 else 0.0
    if typical_gap <= 0:
        return 1.0
    # Platt's smoothing: a few photos, all right, do not prove certainty.
    right, wrong = int(correct.sum()), int((~correct).sum())
    targets = torch.where(correct, (right + 1) / (right + 2), 1 / (wrong + 2)).double()

    def loss(temperature: float) -> float:
        return float(F.binary_cross_entropy((gaps / temperature).softmax(1)[:, 0], targets))

    return min((typical_gap * torch.logspace(-2, 1, 121)).tolist(), key=loss)


def calibration_error(scores: Tensor, correct: Tensor) -> float:
    """The expected gap between score and accuracy, in points, over equal-width bins."""
    bins = (scores * _BINS).long().clamp(max=_BINS - 1)
    gaps = torch.zeros(_BINS).index_add_(0, bins, scores.float() - correct.float())
    return 100 * float(gaps.abs().sum()) / len(scores)
