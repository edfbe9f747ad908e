"""Measuring an update, class by class, on photos that were not fitted."""

import math
from collections import Counter
from statistics import fmean
from typing import NamedTuple

import numpy as np

from sril.data.images import rows_by_class
from sril.learner.ledger import UNMEASURED
from sril.learner.verdict import ENOUGH_PHOTOS, WEAK_BELOW, ClassLoss, Interval, Verdict, WeakClass

_Z = 1.96
_FEWEST_LOST = 3


class Measure(NamedTuple):
    """One class's accuracy, in per cent, and how many independent shots it rests on."""

    accuracy: float
    shots: int


def judge(
    labels: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    groups: np.ndarray,
    classes: dict[int, str],
    first_new_label: int,
    measured_by: str,
) -> Verdict:
    """Compare each photo's unfitted prediction before and after an update to `classes`.

    The arrays have a row for each photo ever taught. `groups` marks near-duplicates within a class.
    """

    def measure(predicted: np.ndarray, rows: np.ndarray) -> Measure:
        accuracy = 100 * float((predicted[rows] == labels[rows]).mean())
        return Measure(accuracy, len(set(groups[rows].tolist())))

    def commonest(rows: np.ndarray) -> str:
        return classes[Counter(after[rows].tolist()).most_common(1)[0][0]]

    new, old, paired, earlier = (list[Measure]() for _ in range(4))
    losses, weak, small, unmeasured = [], [], [], []
    taught = rows_by_class(labels)
    for label, name in classes.items():
        rows = taught[label][after[taught[label]] != UNMEASURED]
        if not len(rows):
            unmeasured.append(name)
            continue
        now = measure(after, rows)
        (old if label < first_new_label else new).append(now)
        if now.accuracy < WEAK_BELOW:
            rival = commonest(rows[after[rows] != label])
            weak.append(WeakClass(name, now.accuracy, len(rows), rival))
        elif len(taught[label]) < ENOUGH_PHOTOS:
            small.append(name)
        # Before and after are compared on the same photos.
        if len(rows := rows[before[rows] != UNMEASURED]):
            earlier.append(measure(before, rows))
            paired.append(measure(after, rows))
            was_right, is_right = before[rows] == label, after[rows] == label
            lost, gained = rows[was_right & ~is_right], rows[is_right & ~was_right]
            if len(lost) > len(gained):
                fall = earlier[-1].accuracy, paired[-1].accuracy
                clear = _is_clear(len(lost), len(gained), int(is_right.sum()))
                losses.append(ClassLoss(name, *fall, commonest(lost), clear))
    added = [name for label, name in classes.items() if label >= first_new_label]
    return Verdict(
        added_classes=added,
        old_classes=len(classes) - len(added),
        measured_by=measured_by if new or old else None,
        measured_photos=int((after[np.isin(labels, list(classes))] != UNMEASURED).sum()),
        new_accuracy=_mean(new),
        new_interval=interval(new, len(added)),
        old_accuracy=_mean(paired or old),
        old_interval=interval(paired or old, len(classes) - len(added)),
        old_accuracy_before=_mean(earlier),
        losses=sorted(losses, key=lambda loss: loss.after - loss.before),
        weak_classes=sorted(weak, key=lambda each: each.accuracy),
        small_classes=small,
        unmeasured_classes=unmeasured,
    )


def _is_clear(lost: int, gained: int, still_right: int) -> bool:
    """By McNemar's test. Three held-out photos never pass that, so losing all counts too."""
    return lost - gained > _Z * math.sqrt(lost + gained) or (
        lost >= _FEWEST_LOST and not still_right
    )


def _mean(measures: list[Measure]) -> float | None:
    return fmean(each.accuracy for each in measures) if measures else None


def interval(measures: list[Measure], classes: int) -> Interval | None:
    """Wilson's interval for the mean accuracy of `classes` classes, some of them unmeasured."""
    if not measures:
        return None
    mean = fmean(each.accuracy for each in measures) / 100
    spread = _Z**2 * sum(1 / each.shots for each in measures) / len(measures) ** 2
    middle = (mean + spread / 2) / (1 + spread)
    half = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4) / (1 + spread)
    covered = len(measures) / classes
    return 100 * covered * max(middle - half, 0), 100 * (1 - covered * max(1 - middle - half, 0))
