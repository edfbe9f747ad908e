"""What is left of a sweep, in what order to run it, and about how long that takes."""

from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from sril.data.benchmarks import load_benchmark
from sril.data.images import ImageSet
from sril.data.preprocessing import Colours
from sril.errors import count
from sril.experiments.experiment import Experiment
from sril.experiments.recipe import Protocol
from sril.experiments.run_folder import RunFolder
from sril.experiments.tasks import Tasks
from sril.learner.model import Model
from sril.networks.heads import LinearHead, Network
from sril.sweeps.suite import Job
from sril.training.checkpoints import stage_fingerprint
from sril.training.execution import Execution
from sril.training.loop import Trainer
from sril.training.objective import Objective
from sril.training.stage import Schedule, Stage
from sril.training.step import Step

_LATER_STEP_COST = 1.5
_PROBE_STEPS = {"cpu": 2, "mps": 10, "cuda": 200}
_STAND_IN_LABELS = np.arange(2).repeat(8)


@dataclass(frozen=True)
class Planned:
    job: Job
    folder: Path
    finished: bool
    steps: int
    """Without those of a first task that an earlier run trains."""
    seconds: float
    waits: bool


def plan(jobs: list[Job], data: Path | None, out: Path, execution: Execution) -> list[Planned]:
    """Also reads the data, so that a mistake in it stops the sweep before it starts."""
    benchmarks = cache(partial(load_benchmark, location=data))
    speeds: dict[tuple[object, ...], tuple[int, float]] = {}
    weights: dict[tuple[object, ...], str | None] = {}
    first_stages: dict[tuple[object, ...], str | None] = {}
    first_tasks: set[tuple[object, ...]] = set()

    @lru_cache(maxsize=8)
    def tasks_of(protocol: Protocol, side: int, order: int, seed: int, colours: Colours) -> Tasks:
        benchmark = benchmarks(
            protocol.data,
            side=side,
            stream=protocol.stream,
            colours=colours,
            class_level=protocol.class_level,
            domains=protocol.domains,
            bicubic_crop=protocol.bicubic_crop,
        )
        return Tasks.of(benchmark, protocol, order, seed)

    planned = []
    for job in jobs:
        each, folder = job.experiment, out / job.experiment.folder_name
        chosen, run_folder = each.settings, RunFolder(folder, each.identity)
        network = chosen.backbone, chosen.image_size, getattr(chosen, "batch_size", None)
        if network not in speeds:
            speeds[network] = _probe(each, execution)
        side, pace = speeds[network]
        tasks = tasks_of(each.protocol, side, each.order, each.seed, run_folder.log["colours"])
        if run_folder.results.exists():
            if (source := (chosen.backbone, chosen.weights, side)) not in weights:
                weights[source] = each.initial_weights()
            run_folder.require_inputs(tasks, weights[source], learned=len(tasks.data))
            planned.append(Planned(job, folder, True, 0, 0, False))
            continue
        first, *later = tasks.planned_steps(chosen)
        if (
            training := (each.method, repr(chosen), each.how, each.shares_first_task)
        ) not in first_stages:
            first_stages[training] = _first_stage(each) if each.shares_first_task else None
        images = tasks.data[0].train.fingerprint(), tasks.preprocessing
        shared = first_stages[training], each.seed, images
        waits = first_stages[training] is not None and shared in first_tasks
        first_tasks.add(shared)
        first *= not waits
        seconds = pace * (first + _LATER_STEP_COST * sum(later))
        planned.append(Planned(job, folder, False, first + sum(later), seconds, waits))
    # A run that reuses a first task would idle while another trains it.
    return sorted(planned, key=lambda each: each.waits)


def describe(planned: list[Planned], at_once: int, devices: int) -> list[str]:
    left = [each for each in planned if not each.finished]
    lines = [
        f"  {'finished' if e.finished else duration(e.seconds):>11}  {_title(e.job.experiment)}"
        for e in planned
    ]
    summary = f"{count(len(planned), 'run')}, {len(planned) - len(left):,} finished."
    if left:
        total, steps = sum(each.seconds for each in left), sum(each.steps for each in left)
        summary += (
            f" The rest have {steps:,} steps and take roughly {duration(total / devices)},"
            f" {min(at_once, len(left))} at a time."
        )
    return [*lines, summary]


def _title(each: Experiment) -> str:
    changes = "".join(f" {key}={value}" for key, value in each.changes.items())
    return f"{each.name} {each.method} order={each.order} seed={each.seed}{changes}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


class _Reached(BaseException):
    """Carries a stage's fingerprint out of the method that was about to train it."""


class _Fingerprinter(Trainer):
    def train(self, stage: Stage, task: int, seed: int) -> dict[str, Any]:
        raise _Reached(stage_fingerprint(stage, Step(stage, self.execution), seed))


def _first_stage(each: Experiment) -> str | None:
    """The trainer's own fingerprint of the first stage, on made-up images. None if none trains."""
    model = Model.new(each.method, each.settings, seed=0, make_backbone=each.make_backbone)
    if not model.method.trains_weights:
        return None
    side = model.record.backbone.image_size
    pixels = np.random.default_rng(0).integers(
        0, 256, (len(_STAND_IN_LABELS), side, side, 3), np.uint8
    )
    trainer = _Fingerprinter(
        Execution(device="cpu", precision=each.how.precision or "float32", compile=False)
    )
    task = "a task" if model.method.needs_identity else None
    try:
        model.learn(ImageSet.of(pixels, _STAND_IN_LABELS), ["a", "b"], trainer, task)
    except _Reached as reached:
        return str(reached)
    except Exception:  # The run itself will report it, and must not stop the others.
        return None
    return None


def _probe(each: Experiment, execution: Execution) -> tuple[int, float]:
    """The images' side, and the seconds that a plain step takes on made-up images."""
    method = Model.new(each.method, each.settings, each.seed)
    side, backbone = method.record.backbone.image_size, method.method.trained_backbone()
    if not method.method.trains_weights:
        return side, 0.0
    if backbone is None:  # It trains prompts or adapters, which costs about as much.
        backbone = each.make_backbone(each.settings.backbone, each.settings.weights, side)
    trained = method.method.settings
    size = trained.batch_size
    network = Network(backbone, LinearHead(backbone.width))
    network.head.grow(1)
    images = ImageSet.of(np.zeros((size, side, side, 3), np.uint8), np.zeros(size))
    for steps in (1, _PROBE_STEPS[execution.place.type]):  # The first warms up.
        stage = trained.stage("probe", Objective(network), images, Schedule(steps, size, 0))
        seconds = Trainer(execution).train(stage, 0, 0)["seconds"]
    return side, seconds / steps
