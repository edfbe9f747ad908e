"""`sril predict`."""

import csv
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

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
    device: Device = None,
) -> None:
    """Classify photos. One that cannot be read is reported, and fails the command at the end."""
    if as_json and as_csv:
        raise SrilError("choose one of --json and --csv")
    from sril import progress

    if sys.stdout.isatty():  # The results scrolling by are the progress.
        os.environ["SRIL_QUIET"] = "1"
    classifier = open_classifier(model, device)
    top = (5 if as_json else 1) if top is None else top
    predictions = classifier.predict_each(paths, top, task=task)
    ranks = range(2, min(top, len(classifier.classes_of(task))) + 1)
    table = csv.writer(sys.stdout, lineterminator="\n")
    if as_csv:
        runners_up = [f"{column}_{rank}" for rank in ranks for column in ("label", "score")]
        table.writerow(["path", "label", "score", "unknown", "error", *runners_up])
    unread = 0
    for prediction in predictions:
        if prediction.error:
            unread += 1
            progress.warn(prediction.error)
        if as_json:
            print_json(prediction.as_dict())
        elif as_csv:
            table.writerow(_csv_row(prediction, len(ranks)))
        elif not prediction.error:
            candidates = ", ".join(f"{label} {score:.0%}" for label, score in prediction.top)
            flag = "unknown; nearest is " if prediction.unknown else ""
            say([f"{prediction.path}: {flag}{candidates}"])
    if unread:
        raise SrilError(f"{count(unread, 'photo')} could not be read")


def _csv_row(prediction: "Prediction", runners_up: int) -> list[str]:
    ranked = [cell for label, score in prediction.top for cell in (as_cell(label), f"{score:.4f}")]
    ranked = ranked or [""] * (2 + 2 * runners_up)
    unknown = "" if prediction.error else str(prediction.unknown).lower()
    return [as_cell(prediction.path), *ranked[:2], unknown, as_cell(prediction.error), *ranked[2:]]
