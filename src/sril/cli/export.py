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
) -> None:
    """Write a self-contained model for ONNX Runtime."""
    sril.load(model, device="cpu").export(file, task=task)
    say([f"Wrote {file}; ONNX Runtime agrees with PyTorch on it."])
