"""What an update did to old and new classes, and its wording. `judging` measures it."""

from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

from sril.errors import SrilError, count
from sril.learner.acceptance import Threshold
from sril.learner.inventory import Inventory
from sril.learner.listing import listed

WEAK_BELOW = 70
ENOUGH_PHOTOS = 5
_LEAST_COLLAPSE = 20
_LOSSES_SHOWN = 5
_UNCALIBRATED = "With too few photos to calibrate on, scores are rough and nothing is unknown."
_NOT_MEASURABLE = (
    "Accuracy is not measured, since this model's settings set no photos aside. "
    "Scores are rough and nothing is unknown. Use `evaluate` on other photos."
)
_ADAPT_BELOW = 97
_ADAPT = "If classes look alike, `rebuild --method sril` may do better, after minutes of training."
Interval = tuple[float, float]


@dataclass(frozen=True)
class ClassLoss:
    name: str
    before: float
    after: float
    lost_to: str
    clear: bool = False
    """Whether so many photos changed for the worse that chance is an unlikely cause."""

    def __str__(self) -> str:
        return f"{self.name}: {self.before:.0f}% to {self.after:.0f}%, mostly to {self.lost_to}"


@dataclass(frozen=True)
class WeakClass:
    name: str
    accuracy: float
    photos: int
    """How many it was measured on."""
    taken_for: str


@dataclass(frozen=True)
class Verdict:
    """Accuracies are means over classes, in per cent, and None where nothing could be measured."""

    photos: int = 0
    added_classes: list[str] = field(default_factory=list)
    old_classes: int = 0
    repeats: int = 0
    relabelled: int = 0
    """Taught photos that moved to another class."""
    recorded_paths: int = 0
    """Taught photos whose path was missing or out of date, and is now recorded."""
    skipped: list[str] = field(default_factory=list)
    inventory: Inventory | None = None
    dry_run: bool = False
    measured_by: str | None = None
    measured_photos: int = 0
    new_accuracy: float | None = None
    new_interval: Interval | None = None
    """A 95% interval, in which an unmeasured class may score anything."""
    old_accuracy: float | None = None
    old_interval: Interval | None = None
    old_accuracy_before: float | None = None
    losses: list[ClassLoss] = field(default_factory=list)
    """Every old class that lost accuracy, the largest loss first."""
    weak_classes: list[WeakClass] = field(default_factory=list)
    small_classes: list[str] = field(default_factory=list)
    """Measured and not weak, but taught from too few photos for that to mean much."""
    unmeasured_classes: list[str] = field(default_factory=list)
    measurable: bool = True
    """False if the method sets no photos aside, however many it is given."""
    calibrated: bool = False
    could_adapt: bool = False
    """Whether the network is frozen, so that training it might mend the mistakes."""
    threshold: dict[str, float] | None = None
    """The fields of the model's `Threshold`, if it has one, as refitted."""
    task: str | None = None
    other_tasks: int = 0
    """They cannot be measured, and the figures above leave them out."""

    @property
    def drop(self) -> float | None:
        """The points of accuracy that the old classes lost."""
        if self.old_accuracy is None or self.old_accuracy_before is None:
            return None
        return self.old_accuracy_before - self.old_accuracy

    @property
    def changed_the_model(self) -> bool:
        return bool(self.photos or self.relabelled or self.recorded_paths)

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "drop": self.drop}

    def lines(self) -> list[str]:
        if self.dry_run:
            return ["This was a dry run, so nothing was learned."]
        repeats = f" Passed over {count(self.repeats, 'repeated photo')}." if self.repeats else ""
        if self.recorded_paths:
            repeats += f" Recorded the paths of {count(self.recorded_paths, 'taught photo')}."
        if not self.photos and not self.relabelled:
            unchanged = "" if self.recorded_paths else ", so the model is unchanged"
            return [f"Nothing new to learn{unchanged}.{repeats}"]
        added = count(len(self.added_classes), "new class")
        task = "" if self.task is None else f" for {self.task!r}"
        done = {"learned": self.photos, "relabelled": self.relabelled}
        what = " and ".join(f"{verb} {count(n, 'photo')}" for verb, n in done.items() if n)
        learned = f"{what.capitalize()}{task}, with {added}.{repeats}"
        others = f"Not measured: {count(self.other_tasks, 'other task')}; use `evaluate --task`."
        return [learned, *self.findings(), *([others] if self.other_tasks else [])]

    def findings(self) -> list[str]:
        threshold = Threshold.parse(self.threshold).lines() if self.threshold else []
        if not self.measurable:
            return [_NOT_MEASURABLE, *threshold]
        return [
            *self._accuracies(),
            *self._doubts(),
            *([_ADAPT] if self._is_worth_adapting() else []),
            *([] if self.calibrated else [_UNCALIBRATED]),
            *threshold,
        ]

    def _is_worth_adapting(self) -> bool:
        lowest = min(
            100 if each is None else each for each in (self.new_accuracy, self.old_accuracy)
        )
        return self.could_adapt and self.measured_photos >= 100 and lowest < _ADAPT_BELOW

    def _accuracies(self) -> list[str]:
        if not self.measured_by:
            return ["Accuracy is not measured: no photo could be set aside."]
        photos = count(self.measured_photos, "photo")
        lines = [f"Measured by {self.measured_by}, on {photos}; each class counts equally:"]
        if self.added_classes:
            lines.append(f"  new classes: {_per_cent(self.new_accuracy, self.new_interval)}")
        if self.old_classes:
            now = _per_cent(self.old_accuracy, self.old_interval)
            lines.append(f"  old classes: {now}; before: {_per_cent(self.old_accuracy_before)}")
        return lines + [f"    {loss}" for loss in self.losses[:_LOSSES_SHOWN]]

    def _doubts(self) -> list[str]:
        weak = [f"{c.name} ({c.accuracy:.0f}%, taken for {c.taken_for})" for c in self.weak_classes]
        lines = []
        for heading, classes in (
            (f"Weak, below {WEAK_BELOW}%", weak),
            (f"Uncertain, with fewer than {ENOUGH_PHOTOS} photos", self.small_classes),
            ("Not measured, with no distinct photo set aside", self.unmeasured_classes),
        ):
            if classes:
                lines += [f"{heading}; add more photos of {count(len(classes), 'class')}:"]
                lines += listed(classes)
        return lines

    def __str__(self) -> str:
        return "\n".join([*(self.inventory.lines() if self.inventory else []), *self.lines()])

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"

    def require_drop_at_most(self, limit: float) -> None:
        """Refuse if the old classes together, or clearly one of them alone, would lose more."""
        if self.other_tasks:
            raise UpdateRefused("the drop on other tasks cannot be measured", self)
        if not self.old_classes:
            return
        if self.drop is None:
            raise UpdateRefused("the drop on old classes cannot be measured", self)
        if self.drop > limit:
            problem = f"old classes would lose {self.drop:.1f} points, past the limit of {limit:g}"
            raise UpdateRefused(problem, self)
        for loss in self.losses:
            if loss.clear and loss.before - loss.after > max(limit, _LEAST_COLLAPSE):
                fall = f"from {loss.before:.0f}% to {loss.after:.0f}%"
                raise UpdateRefused(f"the class {loss.name!r} would collapse {fall}", self)


class UpdateRefused(SrilError):
    """`max_drop` stopped an update."""

    def __init__(self, reason: str, verdict: Verdict) -> None:
        super().__init__(f"update refused: {reason}; the model is unchanged", verdict.findings())
        self.verdict = verdict


def _per_cent(accuracy: float | None, interval: Interval | None = None) -> str:
    if accuracy is None:
        return "not measured"
    return f"{accuracy:.1f}%" + (" (likely {:.0f} to {:.0f})".format(*interval) if interval else "")
