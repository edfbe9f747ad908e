"""Small made-up photos and quick learners."""

import subprocess
import sys
import zlib
from functools import partialmethod

import numpy as np
import torch
from PIL import Image

import sril
from sril.methods.registry import METHODS

SIDE = 16
TRAINED = [name for name, method in METHODS.items() if method.trains_weights]
FROZEN = [name for name in METHODS if name not in TRAINED]
BY_TASK = [name for name, method in METHODS.items() if method.needs_identity]
TINY = ["--backbone", "resnet8", "--set", f"image_size={SIDE}"]


def pictures(name, count, draw=0):
    """Noisy variations on a pattern that depends on `name` alone."""
    identity = zlib.crc32(name.encode())
    pattern = np.random.default_rng(identity)
    base = pattern.uniform(40, 215, 3) + pattern.normal(0, 25, (4, 1, 3)).repeat(4, 0)
    random = np.random.default_rng([identity, draw])
    blotches = random.normal(0, 22, (count, 4, 4, 3)).repeat(4, 1).repeat(4, 2)
    tint = random.normal(0, 8, (count, 1, 1, 3))
    return (base + blotches + tint).clip(0, 255).astype(np.uint8)


def labelled(counts, draw=0):
    images = np.concatenate([pictures(name, count, draw) for name, count in counts.items()])
    return images, [name for name, count in counts.items() for _ in range(count)]


def write_photos(folder, counts, draw=0):
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, pixels in enumerate(pictures(name, count, draw)):
            Image.fromarray(pixels).save(folder / name / f"{draw}-{number}.png")
    return folder


def quick_settings(method):
    settings = {"image_size": SIDE}
    if method in TRAINED:
        settings |= {"epochs": 2, "batch_size": 8, "lr": 0.03}
    if method in BY_TASK:
        settings["least_steps"] = 0
    return settings | {"sril": {"finetune_epochs": 1}, "ranpac": {"random_features": 200}}.get(
        method, {}
    )


class OneTask(sril.Learner):
    """Gives a descriptor wherever a test gives none, so that one test serves every method."""

    learn = partialmethod(sril.Learner.learn, task="shelves")
    predict = partialmethod(sril.Learner.predict, task="shelves")
    evaluate = partialmethod(sril.Learner.evaluate, task="shelves")
    export = partialmethod(sril.Learner.export, task="shelves")


def quick_learner(method="discriminant", backbone="resnet8", **changes):
    kind = OneTask if method in BY_TASK else sril.Learner
    return kind(method, backbone, **{"device": "cpu", **quick_settings(method), **changes})


def reopened(path):
    learner = sril.load(path, device="cpu")
    if learner.tasks:
        learner.__class__ = OneTask
    return learner


def tensors(learner):
    return learner._model.state().tensors


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
