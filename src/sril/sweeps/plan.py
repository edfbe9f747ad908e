"""What is left of a sweep, in what order to run it, and about how long that takes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sril.data.benchmarks import Benchmark, load_benchmark
from sril.data.images import ImageSet
from sril.errors import SrilError, count
from sril.experiments.experiment import Experiment
from sril.experiments.run_folder import read_run
from sril.experiments.tasks import Tasks
from sril.learner.model import Model
from sril.methods.trained import Trained, TrainingSettings
from sril.networks.heads import LinearHead, Network
from sril.sweeps.suite import Job
from sril.training.execution import Execution
from sril.training.loop import Trainer
from sril.training.stage import Objective, Schedule

_LATER_STEP_COST = 1.5
_PROBE_STEPS = {"cpu": 2, "mps": 10, "cuda": 200}
_ALSO_SHAPE_A_FIRST_TASK = {
    "first_muon",
    "head",
    "proxies",
    "head_radius",
    "head_scale",
    "learn_head_scale",
    "lsc_margin",
    "over_classes",
}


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
    benchmarks: dict[tuple[object, ...], Benchmark] = {}
    speeds: dict[tuple[object, ...], tuple[int, float]] = {}
    tasks_of: dict[tuple[object, ...], Tasks] = {}
    first_tasks: set[str] = set()
    planned = []
    for job in jobs:
        each, folder = job.experiment, out / job.experiment.folder_name
        chosen, protocol = each.settings, each.protocol
        network = chosen.backbone, chosen.image_size, getattr(chosen, "batch_size", None)
        if network not in speeds:
            speeds[network] = _probe(each, execution)
        side, pace = speeds[network]
        if (source := (protocol.data, protocol.stream, side)) not in benchmarks:
            benchmarks[source] = load_benchmark(protocol.data, data, side, protocol.stream)
        if (protocol, side) not in tasks_of:  # Other orders take about as many steps.
            tasks_of[protocol, side] = Tasks.of(benchmarks[source], protocol, 0)
        tasks = tasks_of[protocol, side]
        if (folder / "results.json").exists():
            if read_run(folder).get("images", tasks.images) != tasks.images:
                raise SrilError(f"{folder} holds a run on other images; choose another --out")
            planned.append(Planned(job, folder, True, 0, 0, False))
            continue
        first, *later = tasks.planned_steps(chosen)
        shared = _first_task(each)
        waits = each.how.reuse_first_task and shared in first_tasks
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


def _first_task(each: Experiment) -> str:
    """Equal for runs that can be expected to share one. The trainer decides whether they do."""
    chosen = each.settings
    if not isinstance(chosen, TrainingSettings):
        return ""
    keys = {*TrainingSettings.model_fields, *_ALSO_SHAPE_A_FIRST_TASK}
    in_schedule = {"epochs", "lr", "first_epochs", "first_lr"}
    trained = sorted(chosen.model_dump(include=keys - in_schedule).items())
    tasks = each.protocol.model_dump(exclude={"increment", "tasks", "classes"})
    return repr((tasks, each.order, each.seed, chosen.schedule(first_task=True), trained))


def _probe(each: Experiment, execution: Execution) -> tuple[int, float]:
    """The images' side, and the seconds that a plain step takes on made-up images."""
    method = Model.new(each.method, each.settings, each.seed)
    side, trained = method.record.backbone.image_size, method.method
    if not isinstance(trained, Trained):
        return side, 0.0
    backbone, size = trained.network.backbone, trained.settings.batch_size
    network = Network(backbone, LinearHead(backbone.width))
    network.head.grow(1)
    images = ImageSet.of(np.zeros((size, side, side, 3), np.uint8), np.zeros(size))
    for steps in (1, _PROBE_STEPS[execution.place.type]):  # The first warms up.
        stage = trained.stage("probe", Objective(network), images, Schedule(steps, size, 0))
        seconds = Trainer(execution).train(stage, 0, 0)["seconds"]
    return side, seconds / steps
