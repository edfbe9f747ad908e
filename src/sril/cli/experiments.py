"""`sril run`, `sril tune`, `sril check` and `sril list`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from sril.cli.common import Device, Overrides, print_table, say, with_options
from sril.overrides import parse_overrides

RecipeName = Annotated[
    str, typer.Argument(help="A built-in name (see `sril list`) or a TOML file.")
]
MethodName = Annotated[
    str | None,
    typer.Option(help="A name, host+plugin, or your FILE.py. The default is the recipe's."),
]
Data = Annotated[
    Path | None,
    typer.Option(help="The official data set, or a folder, zip or manifest with splits."),
]
DataLevel = Annotated[
    int | None, typer.Option(help="The level of --data's folders that holds the classes, from 1.")
]
Out = Annotated[Path | None, typer.Option(help="The default is a folder under runs/.")]
Order = Annotated[
    int | None,
    typer.Option(help="The class order: from 0, or 1993 for PyCIL's. The default is the recipe's."),
]
Tensorboard = Annotated[
    bool, typer.Option("--tensorboard", help="Write training curves into the run folder.")
]


def run(
    recipe: RecipeName,
    method: MethodName = None,
    data: Data = None,
    class_level: DataLevel = None,
    out: Out = None,
    order: Order = None,
    seed: int = 1,
    device: Device = None,
    tensorboard: Tensorboard = False,
    changes: Overrides = None,
) -> None:
    """Run one experiment. The same command again resumes it."""
    overrides = with_options(changes, class_level=class_level, tensorboard=tensorboard or None)
    from sril import progress
    from sril.experiments import runner
    from sril.experiments.report import summary_notes, summary_table, task_table

    results = runner.run(
        recipe,
        method,
        data=data,
        out=out,
        order=order,
        seed=seed,
        device=device,
        overrides=overrides,
    )
    if progress.is_follower():
        return
    if results.get("parameters"):
        print_table(task_table(results))
        print()
    print_table(summary_table(results))
    say(summary_notes(results))


def tune(
    recipe: RecipeName,
    method: MethodName = None,
    data: Data = None,
    class_level: DataLevel = None,
    out: Out = None,
    trials: Annotated[int, typer.Option(help="How many settings to try.")] = 6,
    tasks: Annotated[int, typer.Option(help="How many of the recipe's tasks a trial runs.")] = 5,
    order: Order = None,
    seed: int = 1,
    device: Device = None,
    changes: Overrides = None,
) -> None:
    """Choose a method's loss weights on held-out training images, and write them as a recipe."""
    overrides = with_options(changes, class_level=class_level)
    from sril.experiments import tuning

    found = tuning.tune(
        recipe,
        method,
        data=data,
        out=out,
        trials=trials,
        tasks=tasks,
        order=order,
        seed=seed,
        device=device,
        overrides=overrides,
    )
    rows = [
        [
            *trial["settings"].values(),
            f"{trial['last_accuracy']:.2f}",
            f"{trial['backward_transfer']:.2f}",
            "best" if trial["settings"] == found["best"] else "",
        ]
        for trial in found["trials"]
    ]
    print_table([[*found["best"], "Validation accuracy", "Backward transfer", ""], *rows])
    say(["", f"Run the best with: sril run {shlex.quote(found['recipe'])}"])


def check(
    method: Annotated[str, typer.Argument(help="A name, host+plugin, or your FILE.py.")],
    changes: Overrides = None,
) -> None:
    """Check that a method learns, resumes exactly, saves, loads and exports."""
    overrides = parse_overrides(changes)
    from sril import conformance

    say(f"ok  {title}" for title in conformance.check(method, **overrides))


def list_names() -> None:
    """List the recipes, the suites, the methods and the plug-ins."""
    from sril.experiments.recipe import built_in_names, load_recipe
    from sril.methods.registry import METHODS, PLUGINS, others
    from sril.sweeps.suite import load_suite, suite_names

    groups = {
        "Recipes": {name: load_recipe(name).description for name in built_in_names()},
        "Suites": {name: load_suite(name)[0].description for name in suite_names()},
        "Methods": {name: method.summary for name, method in METHODS.items()},
        "Plug-ins, as host+plugin": {name: plugin.summary for name, plugin in PLUGINS.items()},
        "Yours": {name: getattr(kind, "summary", "") for name, kind in others().items()},
    }
    for title, entries in groups.items():
        if entries:
            say([title])
            print_table([(f"  {name}", summary) for name, summary in entries.items()])
