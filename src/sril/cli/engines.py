"""Choosing what computes a command's predictions."""

from pathlib import Path
from typing import TYPE_CHECKING

from sril.errors import SrilError

if TYPE_CHECKING:
    from sril.runtime import Classifier


def open_classifier(path: Path, device: str | None = None) -> "Classifier":
    """A model folder or an ONNX file, on the fastest engine that this machine has for it."""
    from sril.runtime import Classifier
    from sril.runtime.child_process import require_torch
    from sril.runtime.onnx_file import is_onnx_file

    path = path.expanduser()
    if is_onnx_file(path):
        if device not in (None, "auto", "cpu"):
            raise SrilError(f"an ONNX file runs on the CPU; for {device}, give the model folder")
        return Classifier(path)
    require_torch(path)
    from sril.learner.opening import open_in_torch

    return Classifier(open_in_torch(path, device))
