"""Finding a model's photos again, to teach another model, and comparing the two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from sril.data.places import recorded_path
from sril.data.preprocessing import Preprocessing
from sril.data.problems import Problems
from sril.errors import SrilError, count
from sril.learner.ledger import UNMEASURED, TaughtPhoto, read_again
from sril.learner.listing import listed
from sril.learner.model import Model

if TYPE_CHECKING:
    from sril.learner.learner import Learner


@dataclass(frozen=True)
class Rebuilt:
    """Accuracies are means over classes, in per cent, on photos that neither model had fitted."""

    learner: Learner
    photos: int
    missing: list[str]
    """A message for each photo that is gone, has changed, or has no recorded path."""
    lost_classes: list[str]
    compared_photos: int
    old_accuracy: float | None
    new_accuracy: float | None
    only_old_right: int
    only_new_right: int

    def lines(self) -> list[str]:
        left_out = f", without {len(self.missing):,} that could not be found" * bool(self.missing)
        lines = [f"Taught the new model {count(self.photos, 'photo')}{left_out}."]
        if self.lost_classes:
            lines += ["No photo is left of these classes:", *listed(self.lost_classes)]
        if not self.compared_photos:
            return [*lines, "No photo was held out of both models; compare them with `evaluate`."]
        return [
            *lines,
            f"On {count(self.compared_photos, 'photo')} held out of both, by class:",
            f"  old model: {self.old_accuracy:.1f}%, alone right on {self.only_old_right:,}",
            f"  new model: {self.new_accuracy:.1f}%, alone right on {self.only_new_right:,}",
        ]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def find_again(
    photos: Sequence[TaughtPhoto], uploads: Mapping[bytes, Path]
) -> tuple[dict[bytes, Any], list[str]]:
    """The source of each photo that is as it was, by key, and a message for each other one."""
    sources, problems = dict[bytes, Any](), Problems()
    by_key = {p.key: p._replace(path=recorded_path(uploads.get(p.key)) or p.path) for p in photos}
    for photo in by_key.values():
        if not photo.path:
            problems.add(f"a photo of {photo.label!r} has no recorded path", "no path")
    with_paths = [photo for photo in by_key.values() if photo.path]
    for chunk in read_again(with_paths, 1, Preprocessing(), only_identified=by_key):
        for decoded in chunk:
            if decoded.problem:
                problems.add(decoded.problem, decoded.cause)
            else:
                sources[decoded.key] = decoded.photo.source
    if not sources:
        advice = "show the model its photos again with `learn`, which records where they are"
        raise SrilError(f"none of the taught photos can be found; {advice}", problems.messages[:3])
    problems.report(skip_bad=True)
    return sources, problems.messages


def compared(old: Model, learner: Learner, missing: list[str]) -> Rebuilt:
    new = learner._model
    before, after = _right_answers(old), _right_answers(new)
    by_class: dict[str, list[tuple[bool, bool]]] = {}
    for key, label in before.keys() & after.keys():
        by_class.setdefault(label, []).append((before[key, label], after[key, label]))
    pairs = [pair for each in by_class.values() for pair in each]

    def accuracy(model: int) -> float | None:
        shares = [fmean(pair[model] for pair in each) for each in by_class.values()]
        return 100 * fmean(shares) if shares else None

    return Rebuilt(
        learner,
        photos=len(new.taught),
        missing=missing,
        lost_classes=sorted(set(old.record.classes) - set(new.record.classes)),
        compared_photos=len(pairs),
        old_accuracy=accuracy(0),
        new_accuracy=accuracy(1),
        only_old_right=pairs.count((True, False)),
        only_new_right=pairs.count((False, True)),
    )


def _right_answers(model: Model) -> dict[tuple[bytes, str], bool]:
    classes, taught = model.record.classes, model.taught
    return {
        (photo.key, photo.label): classes[predicted] == photo.label
        for photo, predicted in zip(taught.photos(classes), taught.predicted.tolist(), strict=True)
        if predicted != UNMEASURED
    }
