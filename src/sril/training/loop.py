"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sril import progress
from sril.errors import SrilError
from sril.locks import waited_for
from sril.networks.heads import Network
from sril.training import fast, ranks
from sril.training.checkpoints import (
    Position,
    read_checkpoint,
    stage_fingerprint,
    write_checkpoint,
)
from sril.training.execution import Execution, keep_freed_memory
from sril.training.feed import Feed, stage_seed
from sril.training.inference import Embedder
from sril.training.randomness import seeded
from sril.training.stage import Stage
from sril.training.step import Step

_SECONDS_BETWEEN_CHECKPOINTS = 60.0
_STEPS_BETWEEN_READS_ON_GPU = 200
_POINTS_ON_A_CURVE = 40


class Measurements(Protocol):
    """When an online run measures its accuracy, and how. Tasks count from 0, and steps from 1."""

    def is_due(self, task: int, step: int) -> bool: ...

    def accuracy(self, network: Network, task: int) -> float: ...


@dataclass
class Trainer:
    """Runs stages. Networks come in on the CPU and go back there."""

    execution: Execution
    checkpoints: Path | None = None
    """Where stages record their position, so that a rerun of the task resumes."""
    first_tasks: Path | None = None
    """Where finished stages of a first task are kept, for any run that asks for the same."""
    on_steps: Callable[[int], None] | None = None
    """Told of the steps that train a backbone, which are nearly all of a run's time."""
    keeps_curves: bool = False
    plot: Callable[[str, int, dict[str, float]], None] | None = None
    """Told each point of a stage's curves: its label, the step, and the signals' means."""
    online: Measurements | None = None
    """Set in an online run."""

    def train(self, stage: Stage, task: int, seed: int) -> dict[str, Any]:
        """Train `stage` to its end; returns its length, its time and the mean of each signal."""
        keep_freed_memory()
        seed = stage_seed(stage, seed, task)
        _require_agreement(stage)
        with _placed(stage, self.execution), ExitStack() as held:
            step = Step(stage, self.execution)
            checkpoint = shared = None
            if self.checkpoints:
                checkpoint = self.checkpoints / f"{task}-{stage.name}.safetensors"
            if self.first_tasks and task == 0:
                shared = self.first_tasks / f"{stage_fingerprint(stage, step, seed)}.safetensors"
                held.enter_context(
                    waited_for(shared.with_suffix(".lock"), "training this first task")
                )
            position = read_checkpoint(shared, step)
            reused = position is not None
            if position is None:
                position = read_checkpoint(checkpoint, step) or Position()
                self.report(stage, position.steps)
                self._advance(stage, step, position, seed, checkpoint, task)
                if shared:
                    write_checkpoint(shared, step, position)
            else:
                progress.note("Reusing a first task trained with the same data, settings and seed.")
                self.report(stage, position.steps)
        return {
            "name": stage.name,
            "steps": position.steps,
            "seconds": position.seconds,
            "reused": reused,
            "means": {name: total / position.steps for name, total in position.sums.items()},
            **({"curves": position.curves()} if self.keeps_curves else {}),
            **({"accuracies": position.accuracies} if self.online else {}),
        }

    def _advance(
        self,
        stage: Stage,
        step: Step,
        position: Position,
        seed: int,
        checkpoint: Path | None,
        task: int,
    ) -> None:
        if position.steps == stage.steps:
            return
        label = f"Task {task + 1}, {stage.name}"
        started = time.monotonic() - position.seconds
        batches = Feed(stage, self.execution.place, seed, bool(self.online)).batches(position.steps)
        first = next(batches)
        place = self.execution.place
        with seeded(seed, device=place):  # Compiling and capturing run trial steps.
            function = self._fastest(stage, step, first)
        # Reading a signal waits for the device, which costs nothing on a CPU.
        read_every = 1 if place.type == "cpu" else _STEPS_BETWEEN_READS_ON_GPU
        mark_every = math.ceil(stage.steps / _POINTS_ON_A_CURVE)
        unread: list[Tensor] = []
        saved_at = time.monotonic()
        with progress.bar(label, stage.steps, position.steps) as advance:
            for number, batch in enumerate(chain([first], batches), start=position.steps + 1):
                with seeded(seed, number, device=place):
                    signals = function(*batch)
                unread.append(torch.stack(list(signals.values())))
                if stage.after_epoch and not number % stage.steps_per_epoch:
                    stage.after_epoch(number // stage.steps_per_epoch - 1)
                if self.online and self.online.is_due(task, number):
                    accuracy = self.online.accuracy(stage.objective.network, task)
                    position.accuracies.append((number, accuracy))
                finished = number == stage.steps
                marked = finished or not number % mark_every
                if not marked and number % read_every:
                    continue
                sums = torch.stack(unread).sum(0)
                due = finished or self.is_late(saved_at)
                if due:
                    step.average_buffers()
                state = step.changing_tensors().values() if due else ()
                _require_finite([sums, *state], label, number)
                for name, total in zip(signals, sums.tolist(), strict=True):
                    position.sums[name] = position.sums.get(name, 0.0) + total
                position.steps, position.seconds = number, time.monotonic() - started
                if marked:
                    position.marks.append((number, dict(position.sums)))
                    if self.plot:
                        curves = position.curves().items()
                        self.plot(label, number, {n: c[-1] for n, c in curves if n != "step"})
                if due and checkpoint:
                    write_checkpoint(checkpoint, step, position)
                if due:
                    saved_at = time.monotonic()
                self.report(stage, len(unread))
                advance(len(unread))
                unread.clear()

    def embedder(self, encoder: nn.Module, largest_batch: int | None) -> Embedder:
        return Embedder(encoder, self.execution, largest_batch)

    def is_late(self, saved_at: float) -> bool:
        """Whether a checkpoint is due. All ranks go by rank 0's clock."""
        return ranks.broadcast(time.monotonic() - saved_at >= _SECONDS_BETWEEN_CHECKPOINTS)

    def report(self, stage: Stage, steps: int) -> None:
        if self.on_steps and steps and stage.trains_backbone:
            self.on_steps(steps)

    def _fastest(self, stage: Stage, step: Step, example: tuple[Tensor, ...]) -> fast.StepFunction:
        function: fast.StepFunction = step
        if stage.trains_backbone and self.execution.compiles(stage.steps):
            function = fast.compiled(step, example)
        capturable = ranks.count() == 1 and all(
            getattr(part, "capturable", True) for part in step.modules()
        )
        if (
            self.execution.place.type == "cuda"
            and capturable
            and self.execution.compile is not False
        ):
            function = fast.captured(function, step, example)
        return function


def _require_agreement(stage: Stage) -> None:
    if ranks.count() > 1 and len(set(ranks.gathered(stage.images.fingerprint()))) > 1:
        raise SrilError("the processes hold different images; give all the same data and hardware")


def _require_finite(tensors: list[Tensor], label: str, step: int) -> None:
    if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
        raise SrilError(
            f"{label}: the loss stopped being finite by step {step}; "
            "the last good state is kept; try a lower lr"
        )


@contextmanager
def _placed(stage: Stage, execution: Execution) -> Iterator[None]:
    """Keep the objective on the device meanwhile. A nested stage finds it there already."""
    home, cudnn = next(stage.objective.parameters()).device, torch.backends.cudnn
    with ExitStack() as stack:
        if execution.place.type == "cuda":
            stack.enter_context(torch.cuda.device(execution.place))
            # `cudnn.flags` would also reset the user's choice of TF32 and of determinism.
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = not cudnn.deterministic
        stage.objective.to(execution.place, memory_format=execution.memory_format)  # type: ignore[call-overload]
        try:
            yield
        finally:
            stage.objective.to(home)
