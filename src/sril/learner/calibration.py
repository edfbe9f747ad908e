"""Turning logits into probabilities, and familiarity into the `unknown` flag."""

import math

import torch
from pydantic import Field
from torch import Tensor

from sril.parts.validation import Validation
from sril.settings import Settings

FALSE_ALARM_RATE = 0.05
FEWEST_PHOTOS = 10
_MOST_PHOTOS = 10_000
_BINS = 15
_COARSE = 6
_WRONG_LABEL_SHARES = (0.0, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2)
_USUAL_WRONG_LABEL_SHARE = 0.05


class Calibration(Settings):
    temperature: float = Field(default=1.0, gt=0)
    unknown_below: float | None = None
    accept_from: float | None = None
    """The least score of an `accepted` prediction. With None, predictions lack that field."""
    photos: int = 0
    """How many unfitted photos it rests on. With 0, scores are rough and nothing is unknown."""


def calibrate(
    validation: Validation | None,
    rough_temperature: float,
    most_doubt: float = math.inf,
    held_out: bool = False,
) -> Calibration:
    """Classes count equally, so that a large one does not set the terms for the small ones.

    The two numbers are the classifier's attributes of those names. `held_out` says that the
    photos were set aside from training, where the others are cross-validated.
    """
    if validation is None or len(validation.labels) < FEWEST_PHOTOS:
        return Calibration(temperature=rough_temperature)
    labels = validation.labels
    weights = 1 / labels.bincount()[labels].double()
    some = slice(None, None, -(-len(labels) // _MOST_PHOTOS))
    correct = validation.predicted == labels
    evidence = validation.top_logits[some], correct[some], weights[some]
    return Calibration(
        temperature=_temperature(*evidence, most_doubt),
        unknown_below=_threshold(validation.familiarity, weights, held_out),
        photos=len(labels),
    )


def _effective_count(weights: Tensor) -> float:
    return float(weights.sum() ** 2 / weights.square().sum())


def _threshold(familiarity: Tensor, weights: Tensor, held_out: bool) -> float:
    """Few photos seldom show how far a class ranges, so they aim one standard error low.

    Held-out photos need no such margin: those with few near-duplicates are chosen, so they tend
    to be their classes' odd ones.
    """
    error = (FALSE_ALARM_RATE * (1 - FALSE_ALARM_RATE) / _effective_count(weights)) ** 0.5
    rate = FALSE_ALARM_RATE if held_out else FALSE_ALARM_RATE - error
    ordered, order = familiarity.sort()
    below = int((weights[order].cumsum(0) / weights.sum() <= rate).sum())
    return float(ordered[max(below - 1, 0)])


def _temperature(top_logits: Tensor, correct: Tensor, weights: Tensor, most_doubt: float) -> float:
    """The one that makes the top score the best forecast of being right.

    Some labels may be wrong. Their share is fitted too, so that a sure answer that differs from
    its label does not lower every score.
    """
    gaps, classes = top_logits - top_logits[:, :1], top_logits.shape[1]
    typical_gap = float(-gaps[:, 1].median()) if classes > 1 else 0.0
    if typical_gap <= 0:
        return 1.0
    photos = _effective_count(weights)
    weights, wrong_labels = weights * photos / weights.sum(), torch.tensor(_WRONG_LABEL_SHARES)

    def scores(temperature: float) -> Tensor:
        return (1 / (gaps / temperature).exp().sum(1).double()).clamp(max=1 - 1e-7)

    def loss(temperature: float) -> float:
        score = scores(temperature)
        agreement = score + wrong_labels[:, None] * (1 / classes - score)
        surprise = -torch.where(correct, agreement, 1 - agreement).log() @ weights
        # Platt's one imagined mistake: a few photos, all right, do not prove certainty.
        doubt = -(1 - scores(min(temperature, most_doubt))).log() @ weights / photos
        return float((surprise + wrong_labels / _USUAL_WRONG_LABEL_SHARE).min() + doubt)

    # Every sixth step finds the valley, and then the steps around it find its floor.
    # They descend, so that of equally good temperatures the most cautious wins.
    steps = (typical_gap * torch.logspace(1, -2, 121)).tolist()
    near = min(range(0, len(steps), _COARSE), key=lambda step: loss(steps[step]))
    return min(steps[max(near - _COARSE, 0) : near + _COARSE + 1], key=loss)


def calibration_error(scores: Tensor, correct: Tensor) -> float:
    """The expected gap between score and accuracy, in points, over equal-width bins."""
    bins = (scores * _BINS).long().clamp(max=_BINS - 1)
    gaps = torch.zeros(_BINS).index_add_(0, bins, scores.float() - correct.float())
    return 100 * float(gaps.abs().sum()) / len(scores)
