"""Small made-up photos and quick learners."""

import subprocess
import sys
from pathlib import Path

from PIL import Image

from sril.conformance.subject import (
    SIDE,
    Subject,
    labelled,
    pictures,
    reopened,
    same_tensors,
    tensors,
)
from sril.methods.registry import METHODS

__all__ = ["SIDE", "labelled", "reopened", "same_tensors", "tensors"]

TRAINED = [name for name, method in METHODS.items() if method.trains_weights]
FROZEN = [name for name in METHODS if name not in TRAINED]
BY_TASK = [name for name, method in METHODS.items() if method.needs_identity]
ON_A_VIT = [name for name, method in METHODS.items() if method.host.needs_vit]
TINY = ["--backbone", "resnet8", "--set", f"image_size={SIDE}"]


def write_photos(folder, counts, draw=0):
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, pixels in enumerate(pictures(name, count, draw)):
            Image.fromarray(pixels).save(folder / name / f"{draw}-{number}.png")
    return folder


def quick_learner(method="discriminant", backbone=None, **changes):
    backbone = backbone or ("vit3" if method in ON_A_VIT else "resnet8")
    return Subject(method, Path(), {"backbone": backbone, **changes}).learner(epochs=2)


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
