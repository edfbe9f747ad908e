"""Options and output that several commands share."""

import json
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from sril.errors import SrilError, printable

ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="The model folder.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N or mps. The default is the fastest present.")
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable."),
]
TaskText = Annotated[
    str | None,
    typer.Option("--task", metavar="TEXT", help="The task's descriptor, for alice and its kind."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_changes(changes: list[str] | None) -> dict[str, Any]:
    """Values are TOML; a bare word is text."""
    parsed = {}
    for change in changes or []:
        key, equals, text = (part.strip() for part in change.partition("="))
        if not (key and equals and text):
            raise SrilError(f"--set takes KEY=VALUE, not {change!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        parsed[key.replace("-", "_")] = value
    return parsed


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
