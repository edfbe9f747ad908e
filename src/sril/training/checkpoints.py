"""Saved positions inside a stage: for resuming a run, and for reusing a first task."""

import hashlib
import json
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from sril import progress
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
    tensors = {name: value.detach().cpu().contiguous() for name, value in step.tensors().items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, save(tensors, {"position": json.dumps(vars(position))}))


@torch.no_grad()
def read_checkpoint(path: Path | None, step: Step) -> Position | None:
    """Load the checkpoint into `step`, if there is a usable one. Training can remake any."""
    if path is None or not path.exists():
        return None
    tensors = step.tensors()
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


def stage_fingerprint(stage: Stage, step: Step, seed: int) -> str:
    """A hash of everything that decides a stage's result, the code that runs it included."""
    schedule = stage.schedule.batch_size, stage.schedule.rates(stage.steps).tolist()
    facts = (step.structure(), schedule, stage.images.fingerprint(), seed, torch.__version__)
    digest = hashlib.sha256(repr(facts).encode())
    for tensor in step.tensors().values():
        digest.update(tensor.detach().cpu().numpy().tobytes())
    sources = set(Path(__file__).parent.glob("*.py"))
    for kind in {base for module in step.modules() for base in type(module).__mro__}:
        if source := getattr(sys.modules[kind.__module__], "__file__", None):
            sources.add(Path(source))
    for content in sorted(source.read_bytes() for source in sources if source.is_file()):
        digest.update(content)
    return digest.hexdigest()
