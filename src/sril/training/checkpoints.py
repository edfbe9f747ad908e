"""Saved positions inside a stage: for resuming a run, and for reusing a first task."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import isroutine
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from sril import progress
from sril.code_identity import is_users, objects_digest, package_digest
from sril.files import write_bytes
from sril.training.stage import Stage
from sril.training.step import Step


@dataclass
class Position:
    """How far a stage has come, with the sum of each signal so far."""

    steps: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    marks: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """`steps` and `sums` as they stood at points along the way."""
    accuracies: list[tuple[int, float]] = field(default_factory=list)
    """In an online run, each step after which the accuracy was measured, and that accuracy."""

    def curves(self) -> dict[str, list[float]]:
        """The step of each mark, and each signal's mean since the mark before."""
        spans = list(pairwise([(0, dict.fromkeys(self.sums, 0.0)), *self.marks]))
        means = {
            name: [
                float(f"{(b[name] - a[name]) / (end - start):.4g}")
                for (start, a), (end, b) in spans
            ]
            for name in self.sums
        }
        return {"step": [steps for steps, _ in self.marks], **means}


def write_checkpoint(path: Path, step: Step, position: Position) -> None:
    tensors = {n: t.detach().cpu().contiguous() for n, t in step.changing_tensors().items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, save(tensors, {"position": json.dumps(vars(position))}))


@torch.no_grad()
def read_checkpoint(path: Path | None, step: Step) -> Position | None:
    """Load the checkpoint into `step`, if there is a usable one. Training can remake any."""
    if path is None or not path.exists():
        return None
    tensors = step.changing_tensors()
    try:
        with safe_open(path, "pt") as file:
            saved = {name: file.get_tensor(name) for name in tensors}
            position = Position(**json.loads(file.metadata()["position"]))
    except SafetensorError:
        progress.note(f"{path} is damaged or from another release, so its stage starts again.")
        return None
    for name, tensor in tensors.items():
        tensor.copy_(saved[name])
    return position


def seconds_checkpointed(folder: Path, task: int) -> float:
    """How long a task's stages had trained when they were last saved."""
    seconds = 0.0
    for path in folder.glob(f"{task}-*.safetensors"):
        with suppress(SafetensorError), safe_open(path, "pt") as file:
            seconds += json.loads(file.metadata()["position"])["seconds"]
    return seconds


def stage_fingerprint(stage: Stage, step: Step, seed: int) -> str:
    """A hash of everything that decides a stage's result, the code that runs it included."""
    schedule = stage.schedule.batch_size, stage.schedule.rates(stage.steps).tolist()
    images = stage.images.fingerprint(), getattr(stage.images, "side", None)
    code = package_digest(), torch.__version__, objects_digest(_users_code(stage, step))
    digest = hashlib.sha256(repr((step.structure(), schedule, images, seed, code)).encode())
    if stage.memory:
        digest.update(stage.memory.fingerprint().encode())
    for tensor in step.tensors().values():
        digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def _users_code(stage: Stage, step: Step) -> Iterator[Any]:
    """The classes and functions that a step may run, and the values that users' modules hold."""
    yield from (stage.companions, stage.after_epoch, type(stage.optimiser))
    of_every_module = vars(nn.Module())
    for module in step.modules():
        yield type(module)
        is_own = is_users(type(module).__module__)
        for name, value in vars(module).items():
            if name not in of_every_module and (is_own or isroutine(value)):
                yield value
