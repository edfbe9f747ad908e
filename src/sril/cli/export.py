"""`sril export`."""

from pathlib import Path
from typing import Annotated

import typer

import sril
from sril.cli.common import ModelFolder, TaskText, say


def export(
    model: ModelFolder,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    task: TaskText = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="A quarter of the size. Says how many answers change.")
    ] = False,
    photos: Annotated[
        Path | None, typer.Option(help="Compare --int8 on these. The default is some taught ones.")
    ] = None,
) -> None:
    """Write a self-contained model for ONNX Runtime."""
    changes = sril.load(model, device="cpu").export(file, task=task, int8=int8, photos=photos)
    if changes is None:
        say([f"Wrote {file}; ONNX Runtime agrees with PyTorch on it."])
    else:
        say([f"Wrote {file}, {file.expanduser().stat().st_size / 1e6:.1f} MB.", str(changes)])
