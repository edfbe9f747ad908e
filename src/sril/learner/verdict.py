"""What an update did to old and new classes, measured on photos that were not fitted."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from sril.data.images import rows_by_class
from sril.errors import SrilError, count

UNMEASURED = -1
_LOSSES_SHOWN = 5
_UNCALIBRATED = "With too few photos to calibrate on, scores are rough and nothing is unknown."


@dataclass(frozen=True)
class ClassLoss:
    name: str
    before: float
    after: float
    lost_to: str


@dataclass(frozen=True)
class Verdict:
    """Accuracies are in per cent, and None where they could not be measured."""

    photos: int = 0
    added_classes: list[str] = field(default_factory=list)
    old_classes: int = 0
    repeats: int = 0
    skipped: list[str] = field(default_factory=list)
    measured_by: str | None = None
    measured_photos: int = 0
    new_accuracy: float | None = None
    old_accuracy: float | None = None
    old_accuracy_before: float | None = None
    losses: list[ClassLoss] = field(default_factory=list)
    unmeasured_classes: list[str] = field(default_factory=list)
    calibrated: bool = False
    task: str | None = None
    other_tasks: int = 0
    """They cannot be measured, and the figures above leave them out."""

    @property
    def drop(self) -> float | None:
        """The points of accuracy that the old classes lost."""
        if self.old_accuracy is None or self.old_accuracy_before is None:
            return None
        return self.old_accuracy_before - self.old_accuracy

    def lines(self) -> list[str]:
        repeats = f" Passed over {count(self.repeats, 'repeated photo')}." if self.repeats else ""
        if not self.photos:
            return [f"Nothing new to learn, so the model is unchanged.{repeats}"]
        added = count(len(self.added_classes), "new class")
        task = "" if self.task is None else f" for {self.task!r}"
        learned = f"Learned {count(self.photos, 'photo')}{task}, with {added}.{repeats}"
        others = f"Not measured: {count(self.other_tasks, 'other task')}; use `evaluate --task`."
        return [learned, *self.findings(), *([others] if self.other_tasks else [])]

    def findings(self) -> list[str]:
        caveat = [] if self.calibrated else [_UNCALIBRATED]
        if not self.measured_by:
            return [
                "Accuracy is not measured: there are too few distinct photos a class to set any "
                "aside, or the method keeps none.",
                *caveat,
            ]
        lines = [f"Measured by {self.measured_by}, on {count(self.measured_photos, 'photo')}:"]
        if self.added_classes:
            lines.append(f"  new classes: {_per_cent(self.new_accuracy)}")
        if self.old_classes:
            before = f" (before: {_per_cent(self.old_accuracy_before)})"
            lines.append(f"  old classes: {_per_cent(self.old_accuracy)}{before}")
        lines += [
            f"    {loss.name}: {loss.before:.0f}% to {loss.after:.0f}%, mostly to {loss.lost_to}"
            for loss in self.losses
        ]
        if names := self.unmeasured_classes:
            shown = ", ".join(names[:_LOSSES_SHOWN]) + (", ..." if names[_LOSSES_SHOWN:] else "")
            lines.append(
                f"  too few distinct photos to measure {count(len(names), 'class')}: {shown}"
            )
        return lines + caveat

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def require_drop_at_most(self, limit: float) -> None:
        if self.other_tasks:
            raise UpdateRefused("the drop on other tasks cannot be measured", self)
        if not self.old_classes:
            return
        if self.drop is None:
            raise UpdateRefused("the drop on old classes cannot be measured", self)
        if self.drop > limit:
            problem = f"old classes would lose {self.drop:.1f} points, past the limit of {limit:g}"
            raise UpdateRefused(problem, self)


class UpdateRefused(SrilError):
    """`max_drop` stopped an update."""

    def __init__(self, reason: str, verdict: Verdict) -> None:
        super().__init__(f"update refused: {reason}; the model is unchanged", verdict.findings())
        self.verdict = verdict


def judge(
    labels: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    classes: dict[int, str],
    first_new_label: int,
    measured_by: str,
) -> Verdict:
    """Compare each photo's unfitted prediction before and after an update to `classes`."""
    measured, is_old = after != UNMEASURED, labels < first_new_label
    added = [name for label, name in classes.items() if label >= first_new_label]
    # Before and after are compared on the same photos, where there are any.
    paired = measured & (before != UNMEASURED)
    losses = []
    paired_rows = np.flatnonzero(paired)
    for label, positions in rows_by_class(labels[paired]).items():
        rows = paired_rows[positions]
        was, now = before[rows] == label, after[rows] == label
        if now.sum() < was.sum():
            rival = Counter(after[rows][was & ~now].tolist()).most_common(1)[0][0]
            shares = 100 * float(was.mean()), 100 * float(now.mean())
            losses.append(ClassLoss(classes[label], *shares, classes[rival]))
    covered = set(labels[measured].tolist())

    def accuracy(predicted: np.ndarray, rows: np.ndarray) -> float | None:
        return 100 * float((predicted == labels)[rows].mean()) if rows.any() else None

    return Verdict(
        added_classes=added,
        old_classes=len(classes) - len(added),
        measured_by=measured_by if measured.any() else None,
        measured_photos=int(measured.sum()),
        new_accuracy=accuracy(after, measured & ~is_old),
        old_accuracy=accuracy(after, paired if paired.any() else measured & is_old),
        old_accuracy_before=accuracy(before, paired),
        losses=sorted(losses, key=lambda loss: loss.after - loss.before)[:_LOSSES_SHOWN],
        unmeasured_classes=[name for label, name in classes.items() if label not in covered],
    )


def _per_cent(accuracy: float | None) -> str:
    return "not measured" if accuracy is None else f"{accuracy:.1f}%"
