"""`sril predict`."""

import csv
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import sril
from sril.cli.common import AsJson, Device, TaskText, print_json, say
from sril.cli.engines import open_classifier
from sril.errors import SrilError, as_cell, count

if TYPE_CHECKING:
    from sril.runtime import Prediction


def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder or an ONNX file.")],
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Photos or folders.")],
    top: Annotated[
        int | None, typer.Option(help="Candidates for each photo. The default is 1; in JSON, 5.")
    ] = None,
    task: TaskText = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add the nearest taught photos.")
    ] = False,
    device: Device = None,
) -> None:
    """Classify photos. One that cannot be read is reported, and fails the command at the end."""
    if as_json and as_csv:
        raise SrilError("choose one of --json and --csv")
    if explain and model.is_file():
        raise SrilError("an export knows no taught photos; --explain needs the model folder")
    from sril import progress

    if sys.stdout.isatty():  # The results scrolling by are the progress.
        os.environ["SRIL_QUIET"] = "1"
    top = (5 if as_json else 1) if top is None else top
    if explain:
        learner = sril.load(model, device=device, compile=False)
        predictions = learner.predict_each(paths, top, task=task, explain=True)
        classes, has_threshold = learner.classes_of(task), bool(learner.info()["threshold"])
    else:
        classifier = open_classifier(model, device)
        predictions = classifier.predict_each(paths, top, task=task)
        classes, has_threshold = classifier.classes_of(task), classifier.has_threshold
    ranks = range(2, min(top, len(classes)) + 1)
    extras = ["accepted"] * has_threshold + ["similar"] * explain
    table = csv.writer(sys.stdout, lineterminator="\n")
    if as_csv:
        runners_up = [f"{column}_{rank}" for rank in ranks for column in ("label", "score")]
        table.writerow(["path", "label", "score", "unknown", "error", *runners_up, *extras])
    unread = 0
    for prediction in predictions:
        if prediction.error:
            unread += 1
            progress.warn(prediction.error)
        if as_json:
            print_json(prediction.as_dict())
        elif as_csv:
            table.writerow(_csv_row(prediction, len(ranks), extras))
        elif not prediction.error:
            say(_lines(prediction))
    if unread:
        raise SrilError(f"{count(unread, 'photo')} could not be read")


def _lines(prediction: Prediction) -> list[str]:
    candidates = ", ".join(f"{label} {score:.0%}" for label, score in prediction.top)
    doubt = "not accepted; " if prediction.accepted is False else ""
    flag = "unknown; nearest is " if prediction.unknown else doubt
    similar = [
        f"  like {each['path'] or 'a photo with no recorded path'} ({each['label']})"
        for each in prediction.similar or ()
    ]
    return [f"{prediction.path}: {flag}{candidates}", *similar]


def _csv_row(prediction: Prediction, runners_up: int, extras: list[str]) -> list[str]:
    ranked = [cell for label, score in prediction.top for cell in (as_cell(label), f"{score:.4f}")]
    ranked = ranked or [""] * (2 + 2 * runners_up)
    unknown = "" if prediction.error else str(prediction.unknown).lower()
    more = {
        "accepted": str(bool(prediction.accepted)).lower(),
        "similar": as_cell("; ".join(each["path"] or "" for each in prediction.similar or ())),
    }
    row = [as_cell(prediction.path), *ranked[:2], unknown, as_cell(prediction.error), *ranked[2:]]
    return row + [more[column] for column in extras]
