"""`sril sweep` and `sril report`."""

import re
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from sril.cli.common import Device, Overrides, print_table, say, with_options
from sril.cli.experiments import Data, DataLevel, Tensorboard
from sril.errors import SrilError, count


def sweep(
    suite: Annotated[str, typer.Argument(help="A built-in name (see `sril list`) or a TOML file.")],
    data: Data = None,
    class_level: DataLevel = None,
    out: Annotated[Path, typer.Option(help="Gets a folder for each run.")] = Path("runs"),
    method: Annotated[list[str] | None, typer.Option(help="Only this method. Repeatable.")] = None,
    order: Annotated[list[int] | None, typer.Option(help="Only this order. Repeatable.")] = None,
    epochs: Annotated[int | None, typer.Option(help="Shorten every task to this many.")] = None,
    plan: Annotated[bool, typer.Option("--plan", help="Print the plan, and run nothing.")] = False,
    device: Device = None,
    per_device: Annotated[
        int | None, typer.Option(help="Runs at once on each GPU, or on the CPU.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Ray cluster: auto, local or host:port.")
    ] = None,
    tensorboard: Tensorboard = False,
    changes: Overrides = None,
) -> None:
    """Run a paper's table or your own grid. The same command again resumes it."""
    overrides = with_options(
        changes, class_level=class_level, epochs=epochs, tensorboard=tensorboard or None
    )
    from sril import sweeps

    outcome = sweeps.sweep(
        suite,
        data=data,
        out=out,
        methods=method or (),
        orders=order or (),
        device=device,
        per_device=per_device,
        ray=ray,
        plan_only=plan,
        overrides=overrides,
    )
    say(outcome["plan"] if plan else [])
    _print(outcome["table"])
    if failed := outcome["failed"]:
        details = [f"{folder}: {problem}" for folder, problem in failed.items()]
        raise SrilError(
            f"{count(len(failed), 'run')} failed; the same command tries again", details
        )


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Runs, or folders of them.")
    ],
    out: Annotated[Path, typer.Option(help="Gets the page, CSV, LaTeX and PDF files.")] = Path(
        "report"
    ),
    metric: Annotated[
        str,
        typer.Option(
            help="For paper.tex: average_accuracy, last_accuracy, forgetting or anytime_accuracy."
        ),
    ] = "average_accuracy",
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=LABEL", help="Rename a method or a protocol in paper.tex. Repeatable."
        ),
    ] = None,
) -> None:
    """Make tables and figures from finished runs."""
    from sril import reports

    _print(reports.report(*folders, out=out, metric=metric, labels=dict(map(_label, label or []))))


def _label(typed: str) -> tuple[str, str]:
    """A name may list settings, as `sril (memory=5)` and `digits, shots=5` do."""
    if not (match := re.fullmatch(r"((?:, \w+=|\([^)]*\)|[^=(])+)=(.+)", typed)):
        raise SrilError(f"--label takes NAME=LABEL, not {typed!r}")
    return match[1].strip(), match[2].strip()


def _print(table: list[dict[str, Any]]) -> None:
    from sril.reports.tables import rows_of

    for number, (title, records) in enumerate(groupby(table, lambda record: record["protocol"])):
        say(["", title] if number else [title])
        print_table(rows_of(list(records)))
