"""Accuracy, confusions, calibration and unknown detection on labelled photos."""

from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sril import progress
from sril.data.names import require_distinct
from sril.data.problems import Problems
from sril.data.sources import Photos
from sril.errors import SrilError, count
from sril.learner.calibration import calibration_error
from sril.learner.tables import as_html
from sril.pages import require_page_path, thumbnail, write_page
from sril.runtime.predictor import Predictor

_CONFUSIONS_LISTED = 20
_PHOTOS_PER_CONFUSION = 8


@dataclass(frozen=True)
class Confusion:
    label: str
    predicted: str
    count: int


@dataclass(frozen=True)
class Evaluation:
    """Figures are in per cent. Photos of classes never taught count only towards `unknown_*`."""

    photos: int
    accuracy: float
    per_class: dict[str, float]
    most_confused: list[Confusion]
    calibration_error: float
    false_alarm_rate: float
    unknown_classes: list[str]
    unknown_photos: int
    unknown_detection_rate: float | None
    unknown_auroc: float | None
    taught_photos: int
    """How many of the photos the model had learned from, which flatters it."""
    skipped: list[str]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _repr_html_(self) -> str:
        figures = [[name, value] for name, value in vars(self).items() if isinstance(value, float)]
        by_class = [
            [name, self.per_class[name]]
            for name in sorted(self.per_class, key=self.per_class.__getitem__)
        ]
        return as_html([["Figure", "%"], *figures]) + as_html([["Class", "Accuracy"], *by_class])


class _Outcome(NamedTuple):
    label: str
    predicted: Any
    score: Any
    unknown: Any
    familiarity: Any


def evaluate(
    predictor: Predictor,
    photos: Photos,
    taught: Container[bytes],
    skip_bad: bool,
    report: Path | None,
) -> Evaluation:
    if report:
        require_page_path(report)
    classes = set(predictor.classes)
    outcomes, problems, taught_photos = [], Problems(), 0
    examples: dict[tuple[str, Any], list[tuple[str, bytes]]] = defaultdict(list)
    for (photo, key, pixels, problem, cause), guess in predictor.with_photos(photos, top=1):
        if pixels is None:
            problems.add(str(problem), cause)
            continue
        outcomes.append(
            _Outcome(photo.label, guess.label, guess.score, guess.unknown, guess.familiarity)
        )
        taught_photos += key in taught
        if report and photo.label in classes:
            shown = examples[photo.label, guess.label]
            if len(shown) < (1 if guess.label == photo.label else _PHOTOS_PER_CONFUSION):
                shown.append((Path(photo.name).name, thumbnail(pixels)))
    problems.report(skip_bad)
    require_distinct([*predictor.classes, *(outcome.label for outcome in outcomes)])
    evaluation = _summarise(outcomes, classes, taught_photos, problems.messages)
    if taught_photos:
        progress.warn(f"the model learned from {count(taught_photos, 'photo')} of these")
    if report:
        write_page(report, "evaluation.html", result=evaluation, examples=examples, b64=b64encode)
    return evaluation


def _summarise(
    outcomes: list[_Outcome], classes: set[str], taught_photos: int, skipped: list[str]
) -> Evaluation:
    known = [outcome for outcome in outcomes if outcome.label in classes]
    strangers = [outcome for outcome in outcomes if outcome.label not in classes]
    if not known:
        raise SrilError("none of these photos is of a class that the model knows; see `sril info`")
    pairs = Counter((outcome.label, outcome.predicted) for outcome in known)
    sizes = Counter(outcome.label for outcome in known)
    correct = [outcome.label == outcome.predicted for outcome in known]
    confusions = [Confusion(*pair, n) for pair, n in pairs.most_common() if pair[0] != pair[1]]
    scores = torch.tensor([outcome.score for outcome in known])
    return Evaluation(
        photos=len(known),
        accuracy=_share(correct),
        per_class={name: 100 * pairs[name, name] / sizes[name] for name in sorted(sizes)},
        most_confused=confusions[:_CONFUSIONS_LISTED],
        calibration_error=calibration_error(scores, torch.tensor(correct)),
        false_alarm_rate=_share([outcome.unknown for outcome in known]),
        unknown_classes=sorted({outcome.label for outcome in strangers}),
        unknown_photos=len(strangers),
        unknown_detection_rate=_share([o.unknown for o in strangers]) if strangers else None,
        unknown_auroc=_auroc(known, strangers) if strangers else None,
        taught_photos=taught_photos,
        skipped=skipped,
    )


def _share(flags: list[bool]) -> float:
    return 100 * sum(flags) / len(flags)


def _auroc(known: list[_Outcome], strangers: list[_Outcome]) -> float:
    from sklearn.metrics import roc_auc_score

    is_known = [True] * len(known) + [False] * len(strangers)
    return 100 * float(roc_auc_score(is_known, [o.familiarity for o in known + strangers]))
