"""Teach photos task by task, and compare the model with a default model for each task.

If DATA holds train/ and test/ class folders, classes whose names begin with the same word form a
task, as Omniglot's alphabets do, unless --tasks is given. Otherwise each folder in DATA, with a
train/ and a test/ of its own, is a task, as PACS's domains are.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from statistics import fmean

import sril
from sril.overrides import parse_overrides

FIGURES = ("accuracy", "calibration_error", "false_alarm_rate")


def tasks_in(job: argparse.Namespace) -> dict[str, list[Path]]:
    """Each task's class folders of training photos."""
    if not (job.data / "train").is_dir():
        return {
            each.parent.name: sorted(each.glob("*/")) for each in sorted(job.data.glob("*/train"))
        }
    classes, tasks = sorted((job.data / "train").glob("*/"))[: job.classes], defaultdict(list)
    for number, folder in enumerate(classes):
        share = job.tasks and f"part {number * job.tasks // len(classes) + 1}"
        tasks[share or folder.name.split("-")[0]].append(folder)
    return tasks


def photos_in(folders: list[Path], sizes: list[int | None]) -> tuple[list[Path], list[str]]:
    sized = zip(folders, cycle(sizes))
    files = [file for folder, size in sized for file in sorted(folder.iterdir())[:size]]
    return files, [file.parent.name for file in files]


def measure(learner: sril.Learner, folders: list[Path], task: str | None) -> list[float]:
    tested = [folder.parents[1] / "test" / folder.name for folder in folders]
    result = learner.evaluate(*photos_in(tested, [None]), task=task)
    return [getattr(result, figure) for figure in FIGURES]


def show(title: str, rows: list[list[float]]) -> None:
    means = zip(FIGURES, map(fmean, zip(*rows, strict=True)), strict=True)
    print(f"{title}: {', '.join(f'{name} {mean:.1f}' for name, mean in means)}", flush=True)


def by_task(job: argparse.Namespace, model: Path) -> None:
    tasks, when_learned = tasks_in(job), []
    learner = sril.Learner(job.method, **parse_overrides(job.set))
    for task, folders in tasks.items():
        started = time.process_time()
        learner.learn(*photos_in(folders, job.sizes), task=task)
        seconds = time.process_time() - started
        learner.save(model)
        learner = sril.load(model)
        when_learned.append(measure(learner, folders, task))
        show(f"{task}, learned in {seconds:.0f} CPU seconds", when_learned[-1:])
    final = [measure(learner, tasks[task], task) for task in list(tasks)[:-1]]
    show(f"Final mean of {job.method}", [*final, when_learned[-1]])
    changes = [now[0] - then[0] for now, then in zip(final, when_learned, strict=False)]
    print(f"Backward transfer: {fmean(changes or [0]):+.1f}", flush=True)


def by_default_models(job: argparse.Namespace) -> None:
    rows = []
    for task, folders in tasks_in(job).items():
        learner = sril.Learner()
        learner.learn(*photos_in(folders, job.sizes))
        rows.append(measure(learner, folders, None))
        show(f"{task}, by a default model", rows[-1:])
    show("Mean of the default models", rows)


def parse_job() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--method", default="alice")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="as in `sril learn`")
    parser.add_argument("--classes", type=int, help="take only this many, the first by name")
    parser.add_argument("--tasks", type=int, help="cut the classes, by name, into this many tasks")
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[None], help="photos a class, in turn"
    )
    return parser.parse_args()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        by_task(job := parse_job(), Path(scratch) / "model")
    by_default_models(job)
