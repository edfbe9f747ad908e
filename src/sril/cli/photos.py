"""`sril learn` and `sril evaluate`."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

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
from sril.errors import SrilError, count

if TYPE_CHECKING:
    from sril.learner.learner import Learner

LabelledPhotos = Annotated[
    Path, typer.Argument(help="A folder or a zip of photos, or a table of paths and labels.")
]
ClassLevel = Annotated[
    int | None,
    typer.Option(help="Which level of nested folders holds the classes; 1 is the outermost."),
]
SkipBad = Annotated[
    bool, typer.Option("--skip-bad", help="Go on without photos that are unusable.")
]
_ROWS_SHOWN = 10


def learn(
    model: ModelFolder,
    photos: LabelledPhotos,
    method: Annotated[str | None, typer.Option(help="For a new model; see `sril list`.")] = None,
    backbone: Annotated[str | None, typer.Option(help="A timm name, or a local file.")] = None,
    weights: Annotated[str | None, typer.Option(help="The backbone's weights file.")] = None,
    task: TaskText = None,
    max_drop: Annotated[
        float | None, typer.Option(help="Refuse an update that costs old classes more points.")
    ] = None,
    skip_bad: SkipBad = False,
    relabel: Annotated[
        bool, typer.Option("--relabel", help="Move taught photos that now have another label.")
    ] = False,
    class_level: ClassLevel = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what was found in PHOTOS, and stop.")
    ] = False,
    seed: int | None = None,
    device: Device = None,
    changes: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Create MODEL from PHOTOS, or teach it more."""
    settings = with_options(changes, method=method, backbone=backbone, weights=weights, seed=seed)
    if not photos.exists():
        raise SrilError(f"{photos} does not exist")
    from sril.data import sources
    from sril.learner import folder
    from sril.learner.inventory import Inventory
    from sril.learner.learner import Learner, load
    from sril.learner.verdict import Verdict
    from sril.methods.registry import choose_for_photos

    if "method" in settings:
        settings["method"] = choose_for_photos(str(settings["method"]), settings)
    how = {key: settings.pop(key, None) for key in ("precision", "compile")}
    how["device"] = settings.pop("device", device)
    exists = folder.holds_model(model)
    created = not exists and not dry_run
    if dry_run and not exists:  # Without a learner, which would download its backbone.
        found = sources.labelled(photos, None, "train", (), class_level)
        verdict = Verdict(inventory=Inventory.of(found, ()), dry_run=True)
    else:
        with folder.locked(model) if exists and not dry_run else nullcontext():
            learner = load(model, **how) if exists else Learner(**settings, **how)
            if exists:
                require_same_settings(learner, settings, model)
            verdict = learner.learn(
                photos,
                task=task,
                max_drop=max_drop,
                skip_bad=skip_bad,
                relabel=relabel,
                class_level=class_level,
                dry_run=dry_run,
                on_inventory=None if as_json else lambda inventory: say(inventory.lines()),
            )
            if verdict.changed_the_model:
                learner.save(model)
    if as_json:
        print_json({**verdict.as_dict(), "created": created})
    else:
        say(str(verdict).split("\n") if dry_run else verdict.lines())
        if not exists:
            say([f"Created the model {model}." if created else f"{model} would be a new model."])


def require_same_settings(learner: Learner, given: dict[str, Any], model: Path) -> None:
    facts = learner.info()
    own = {key: value for key, value in given.items() if key not in ("method", "seed")}
    held = {**dict(learner._model.method.settings), **facts}
    # Checked first, since another method's settings would be reported as unknown.
    asked: dict[str, Any] = {key: given[key] for key in ("method", "seed") if key in given}
    if asked.get("method", facts["method"]) == facts["method"]:
        parsed = learner._model.method.settings.parse(
            facts["settings"] | own, f"{facts['method']} setting"
        )
        asked |= {key: getattr(parsed, key) for key in own}
    for key, value in asked.items():
        if value != held[key]:
            raise SrilError(
                f"{model} was made with {key} = {held[key]!r}, which cannot change to {value!r}; "
                "leave the option out, or name a new model"
            )


def evaluate(
    model: ModelFolder,
    photos: LabelledPhotos,
    report: Annotated[
        Path | None, typer.Option(help="Write an HTML page of the confusions, with their photos.")
    ] = None,
    task: TaskText = None,
    skip_bad: SkipBad = False,
    class_level: ClassLevel = None,
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """Measure accuracy, calibration and unknown detection on labelled photos."""
    from sril.learner.learner import load

    learner = load(model, device=device, compile=False)
    result = learner.evaluate(
        photos, task=task, skip_bad=skip_bad, report=report, class_level=class_level
    )
    if as_json:
        print_json(result.as_dict())
        return
    print(f"Accuracy: {result.accuracy:.1f}% of {count(result.photos, 'photo')}")
    print(f"Calibration error: {result.calibration_error:.1f} points")
    print(f"Wrongly flagged unknown: {result.false_alarm_rate:.1f}%")
    if result.unknown_photos:
        print(
            f"Never taught, so not in the accuracy: {count(result.unknown_photos, 'photo')} of "
            f"{count(len(result.unknown_classes), 'class')}; {result.unknown_detection_rate:.1f}% "
            f"flagged unknown, AUROC {result.unknown_auroc:.1f}"
        )
    worst = sorted(result.per_class.items(), key=lambda item: item[1])[:_ROWS_SHOWN]
    if weakest := [(name, f"{accuracy:.1f}%") for name, accuracy in worst if accuracy < 100]:
        print()
        print_table([("Weakest classes", "Accuracy"), *weakest])
    if confused := result.most_confused[:_ROWS_SHOWN]:
        print()
        rows = [(pair.label, pair.predicted, pair.count) for pair in confused]
        print_table([("Class", "Taken for", "Photos"), *rows])
