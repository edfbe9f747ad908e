"""Many runs from one command: a paper's table, or a user's grid."""

import os
import time
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from sril import progress
from sril.errors import SrilError
from sril.experiments.run_folder import RunFolder
from sril.methods.registry import as_choice
from sril.reports import report, require_report_folder
from sril.sweeps import workers
from sril.sweeps.plan import Planned, describe, duration, plan
from sril.sweeps.suite import Job, jobs_of
from sril.training.execution import Execution

_SMALL_NETWORKS = ("resnet8", "resnet20", "resnet32", "convnet3")
_SMALL_RUNS_A_GPU = 4
_MOST_RUNS_A_CPU = 4


def sweep(
    suite: str | PathLike[str],
    *,
    data: str | PathLike[str] | None = None,
    out: str | PathLike[str] = "runs",
    methods: Sequence[str] = (),
    orders: Sequence[int] = (),
    device: str | None = None,
    per_device: int | None = None,
    ray: str | None = None,
    plan_only: bool = False,
    overrides: dict[str, Any] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Run a built-in suite or a TOML grid, and report on it. The same call again resumes.

    Returns the `plan` as lines, the `finished` folders, the `failed` ones with their reasons, and
    the report's `table`.
    """
    if per_device is not None and per_device < 1:
        raise SrilError(f"per_device must be 1 or more, not {per_device}")
    methods = [methods] if isinstance(methods, str) else methods
    jobs = jobs_of(os.fspath(suite), methods, orders, {**(overrides or {}), **settings})
    root = Path(out).expanduser().resolve()
    location = None if data is None else Path(data).expanduser().resolve()
    page = root / f"{Path(suite).name.removesuffix('.toml')}-report"
    require_report_folder(page)
    for job in jobs:
        job.experiment.require_order()
        RunFolder(root / job.experiment.folder_name, job.experiment.identity)
    execution = Execution.choose(device)
    planned = plan(jobs, location, root, execution)
    gpus = workers.connect_to_ray(ray) if ray else None
    devices = workers.devices_for(execution.place)
    per_device = per_device or _usual_packing(
        jobs, on_gpu=bool(gpus) or execution.place.type == "cuda"
    )
    lines = describe(planned, per_device * (gpus or len(devices)), gpus or len(devices))
    outcome: dict[str, Any] = {"plan": lines, "finished": [], "failed": {}, "table": []}
    if plan_only:
        return outcome
    for line in lines:
        progress.note(line)
    left = [each for each in planned if not each.finished]
    calls = [_call(each, location) for each in left]
    if gpus is None:
        ended = workers.run_here(calls, devices * per_device)
    else:
        ended = workers.run_on_ray(
            [{**call, "device": device} for call in calls], bool(gpus) / per_device
        )
    started, total, done = time.monotonic(), sum(each.seconds for each in left), 0.0
    for number, (index, problem) in enumerate(ended, start=1):
        folder, done = left[index].folder, done + left[index].seconds
        if problem:
            outcome["failed"][str(folder)] = problem
            progress.warn(f"{folder.name} failed: {problem}")
        else:
            remaining = (time.monotonic() - started) * (total / done - 1) if done else 0
            progress.note(
                f"{number} of {len(left)}: {folder.name}; about {duration(remaining)} left"
            )
    folders = (root / job.experiment.folder_name for job in jobs)
    outcome["finished"] = [
        str(folder) for folder in folders if str(folder) not in outcome["failed"]
    ]
    if outcome["finished"]:
        outcome["table"] = report(*outcome["finished"], out=page)
    return outcome


def _usual_packing(jobs: list[Job], on_gpu: bool) -> int:
    """A small network leaves most of a GPU idle, and makes poor use of a CPU's threads."""
    if any(job.experiment.settings.backbone not in _SMALL_NETWORKS for job in jobs):
        return 1
    return _SMALL_RUNS_A_GPU if on_gpu else min(torch.get_num_threads(), _MOST_RUNS_A_CPU)


def _call(planned: Planned, data: Path | None) -> workers.Call:
    job, each = planned.job, planned.job.experiment
    return {
        "recipe": job.recipe,
        "method": as_choice(each.method),
        "data": data,
        "out": planned.folder,
        "order": each.order,
        "seed": each.seed,
        "overrides": each.changes,
    }
