"""Choosing what computes a command's predictions."""

import ctypes
import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from sril.errors import SrilError

if TYPE_CHECKING:
    from sril.runtime import Classifier


def open_classifier(path: Path, device: str | None = None) -> Classifier:
    """A model folder or an ONNX file, on the fastest engine that this machine has for it."""
    from sril.runtime import Classifier
    from sril.runtime.child_process import require_torch
    from sril.runtime.model_folder import open_folder
    from sril.runtime.onnx_file import is_onnx_file

    path, is_free = path.expanduser(), device in (None, "auto")
    if is_onnx_file(path):
        if not is_free and device != "cpu":
            raise SrilError(f"an ONNX file runs on the CPU; for {device}, give the model folder")
        return Classifier(path)
    on_cpu = device == "cpu" or (is_free and not _may_have_gpu())
    if on_cpu and (model := open_folder(path)):
        return Classifier(model)
    if not on_cpu and find_spec("torch") is None:
        raise SrilError(f"the device {device} needs the full install of sril; leave --device out")
    require_torch(path)
    from sril.learner.opening import open_in_torch

    return Classifier(open_in_torch(path, device))


def _may_have_gpu() -> bool:
    """Only PyTorch knows for sure, and importing it takes longer than a prediction."""
    if find_spec("torch") is None:
        return False
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # AMD's driver.
    return True
