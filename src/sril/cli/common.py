"""Options and output that several commands share."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from sril.errors import printable
from sril.overrides import parse_overrides

ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="The model folder.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N or mps. The default is the fastest present.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable."),
]
TaskText = Annotated[
    str | None,
    typer.Option("--task", metavar="TEXT", help="The task's descriptor, for alice and its kind."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_options(changes: list[str] | None, **options: object) -> dict[str, Any]:
    """The values of `--set`, and of those options that stand for a setting and were given."""
    return parse_overrides(changes) | {key: v for key, v in options.items() if v is not None}


def say(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def print_json(content: Any) -> None:
    print(json.dumps(content))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """The first row is the heading."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())
