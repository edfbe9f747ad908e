"""`sril audit`, `sort`, `merge`, `threshold` and `rebuild`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import sril
from sril.cli.common import (
    AsJson,
    Device,
    ModelFolder,
    Overrides,
    TaskText,
    print_json,
    print_table,
    say,
    with_options,
)
from sril.cli.photos import ClassLevel, SkipBad
from sril.cli.upkeep import editing
from sril.errors import SrilError, count

_ROWS_SHOWN = 20


def audit(
    model: ModelFolder,
    report: Annotated[
        Path | None, typer.Option(help="Write an HTML page of the doubted photos.")
    ] = None,
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """List taught photos, the likeliest wrong label first."""
    suspects = sril.load(model, device=device).audit(report=report)
    if as_json:
        for suspect in suspects:
            print_json({**vars(suspect), "key": suspect.key.hex()})
        return
    doubted = [each for each in suspects if each.suggestion != each.label]
    say([f"Judged {count(len(suspects), 'photo')}; {len(doubted):,} look like another class."])
    rows = [
        (f"{each.score:.1%}", each.label, each.suggestion, each.path or "(no path recorded)")
        for each in doubted[:_ROWS_SHOWN]
    ]
    if rows:
        print_table([("Score", "Label", "Suggestion", "Path"), *rows])
    if doubted[_ROWS_SHOWN:] and not report:
        say(["--report shows more of them with their photos, and --json lists all."])


def sort(
    model: ModelFolder,
    pile: Annotated[Path, typer.Argument(help="A folder or a zip of unlabelled photos.")],
    out: Annotated[Path | None, typer.Option(help="The CSV file to write. It must be new.")] = None,
    suggest: Annotated[int, typer.Option(help="How many photos to rank for labelling.")] = 20,
    task: TaskText = None,
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """Label the sure photos, group the unknown ones, and rank what to label next."""
    if out is None and not as_json:
        raise SrilError("name a file with --out FILE.csv, or pass --json")
    if not pile.exists():
        raise SrilError(f"{pile} does not exist")
    rows = sril.load(model, device=device).sort(pile, suggest=suggest, out=out, task=task)
    if as_json:
        for row in rows:
            print_json(asdict(row))
        return
    statuses = Counter(row.status for row in rows).most_common()
    groups = count(len({row.group for row in rows} - {None}), "group")
    suggested = count(sum(row.rank is not None for row in rows), "row")
    say(
        [
            f"Sorted {count(len(rows), 'photo')}: {', '.join(f'{n:,} {s}' for s, n in statuses)}.",
            f"The unknown photos form {groups}, each of which may be a new class.",
            f"Fill in `label` in the first {suggested} of {out}, and give that file to `learn`.",
        ]
    )


def merge(
    model: ModelFolder,
    classes: Annotated[list[str], typer.Argument(metavar="CLASS...")],
    into: Annotated[str, typer.Argument(metavar="INTO", help="A class, or a new name.")],
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """Join classes. `undo` parts them again."""
    with editing(model, device) as learner:
        verdict = learner.merge(*classes, into=into)
    if as_json:
        print_json(verdict.as_dict())
    else:
        say([f"Merged {', '.join(classes)} into {into}.", *verdict.findings()])


def threshold(
    model: ModelFolder,
    precision: Annotated[
        float, typer.Option(metavar="PERCENT", help="How often an accepted answer must be right.")
    ],
    photos: Annotated[
        Path | None, typer.Argument(help="Labelled photos that the model was not taught.")
    ] = None,
    skip_bad: SkipBad = False,
    class_level: ClassLevel = None,
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """Make predictions say whether they are sure enough to be `accepted`."""
    with editing(model, device) as learner:
        result = learner.threshold(precision, photos, skip_bad=skip_bad, class_level=class_level)
    if as_json:
        print_json(result and result.model_dump())
    else:
        say(result.lines() if result else ["Removed the threshold."])


def rebuild(
    model: ModelFolder,
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The folder of the new model.")],
    method: Annotated[str | None, typer.Option(help="See `sril list`.")] = None,
    backbone: Annotated[str | None, typer.Option(help="A timm name, or a local file.")] = None,
    weights: Annotated[str | None, typer.Option(help="The backbone's weights file.")] = None,
    seed: int | None = None,
    device: Device = None,
    changes: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Teach a new model the same photos, from their recorded paths, and compare the two."""
    from sril.learner.folder import holds_model

    settings = with_options(changes, method=method, backbone=backbone, weights=weights, seed=seed)
    if holds_model(new):
        raise SrilError(f"{new} already holds a model; name a new folder")
    result = sril.load(model, device=device).rebuild(**settings)
    result.learner.save(new)
    if as_json:
        print_json({name: value for name, value in vars(result).items() if name != "learner"})
    else:
        say([*result.lines(), f"Created the model {new}."])
