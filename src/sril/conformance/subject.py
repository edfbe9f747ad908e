"""A method under test: quick learners of it, and made-up pictures to teach them."""

import zlib
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sril.learner.learner import Learner, load
from sril.methods.kind import MethodKind
from sril.methods.registry import method_named

SIDE = 16
_QUICK = {
    "backbone": "resnet8",
    "image_size": SIDE,
    "epochs": 1,
    "batch_size": 8,
    "lr": 0.03,
    "least_steps": 0,
    "finetune_epochs": 1,
    "correction_epochs": 3,
    "correction_lr": 0.01,
    "pixel_epochs": 2,
    "neighbours": 2,
    "proxies": 3,
    "random_features": 200,
    "components": 20,
    "alignment_samples": 64,
}


def pictures(name: str, count: int, draw: int = 0) -> np.ndarray:
    """Noisy variations on a pattern that depends on `name` alone."""
    identity = zlib.crc32(name.encode())
    pattern = np.random.default_rng(identity)
    base = pattern.uniform(40, 215, 3) + pattern.normal(0, 25, (4, 1, 3)).repeat(4, 0)
    random = np.random.default_rng([identity, draw])
    blotches = random.normal(0, 22, (count, 4, 4, 3)).repeat(4, 1).repeat(4, 2)
    tint = random.normal(0, 8, (count, 1, 1, 3))
    return (base + blotches + tint).clip(0, 255).astype(np.uint8)


def labelled(counts: dict[str, int], draw: int = 0) -> tuple[np.ndarray, list[str]]:
    images = np.concatenate([pictures(name, count, draw) for name, count in counts.items()])
    return images, [name for name, count in counts.items() for _ in range(count)]


def tensors(learner: Learner) -> dict[str, Tensor]:
    return learner._model.state().tensors


def same_tensors(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


class _OneTask(Learner):
    """Gives a descriptor wherever a check gives none, so that one check serves every method."""

    learn = partialmethod(Learner.learn, task="shelves")  # type: ignore[assignment]
    predict = partialmethod(Learner.predict, task="shelves")  # type: ignore[assignment]
    evaluate = partialmethod(Learner.evaluate, task="shelves")  # type: ignore[assignment]
    export = partialmethod(Learner.export, task="shelves")  # type: ignore[assignment]


def reopened(path: Path | str) -> Learner:
    learner = load(path, device="cpu", precision="float32")
    if learner.tasks:
        learner.__class__ = _OneTask
    return learner


@dataclass
class Subject:
    name: str
    scratch: Path
    settings: dict[str, Any]
    skipped: str = ""
    """Why the check did not apply, if it did not."""

    @property
    def kind(self) -> MethodKind:
        return method_named(self.name)

    def has(self, setting: str) -> bool:
        return setting in self.kind.Settings.model_fields.keys() - self.kind.Settings.fixed()

    def learner(self, seed: int = 1, **changes: Any) -> Learner:
        """Of `changes`, the method takes those that it has."""
        usual = _QUICK | ({"backbone": "vit3"} if self.kind.host.needs_vit else {})
        quick = {key: value for key, value in (usual | changes).items() if self.has(key)}
        own = {key: value for key, value in self.settings.items() if self.has(key)}
        for key in self.kind.Settings.parse(quick | own).unused():
            quick.pop(key, None)
        kind = _OneTask if self.kind.needs_identity else Learner
        how: dict[str, Any] = {"seed": seed, "device": "cpu", "precision": "float32"}
        how.update(quick | self.settings)
        return kind(self.name, **how)
