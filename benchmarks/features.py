"""Time every feature, by the command and by the Python API, on a small and a large input.

    python benchmarks/features.py [--size small|large] [--only JOB]... [--profile]

The photos are made up and the backbone is ResNet-8, so that its arithmetic does not hide the
product's own costs. A command's time includes starting Python; a call's does not.
"""

import argparse
import cProfile
import os
import pstats
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

import sril
from sril.data.images import ImageSet
from sril.networks.catalogue import new_backbone
from sril.networks.heads import LinearHead, Network
from sril.parts.memory import herded
from sril.training.augment import Augmentation
from sril.training.checkpoints import Position, write_checkpoint
from sril.training.execution import Execution
from sril.training.objective import Objective
from sril.training.optimiser import Optimiser
from sril.training.stage import Schedule, Stage
from sril.training.step import Step


class Size(NamedTuple):
    classes: int
    photos: int
    """Of each class, for training. A fifth as many are for testing."""
    seeds: int
    checkpointed: str


class Job(NamedTuple):
    name: str
    command: list[object] | None
    call: Callable[[], object] | None


SIZES = {"small": Size(6, 25, 2, "resnet32"), "large": Size(100, 100, 8, "resnet18-podnet")}
RECIPE = """
data = "folders"
first_classes = {}
increment = 1

[settings]
backbone = "resnet8"
epochs = 1
finetune_epochs = 1
memory = 5
"""
GRID = """
recipes = ["digits"]
methods = ["sril", "replay"]
seeds = {}
set = {{ epochs = 1 }}
"""


def make_photos(folder: Path, classes: range, count: int) -> Path:
    for label in classes:
        (folder / f"class{label}").mkdir(parents=True)
        look = np.random.default_rng(label).uniform(40, 215, (4, 4, 3))
        noise = np.random.default_rng([label, count]).normal(0, 30, (count, 4, 4, 3))
        for number, pixels in enumerate((look + noise).clip(0, 255).astype(np.uint8)):
            Image.fromarray(pixels).resize((64, 64)).save(folder / f"class{label}/{number}.jpg")
    return folder


def photo_jobs(size: Size, work: Path) -> Iterator[Job]:
    train, test = work / "photos/train", work / "photos/test"
    more = make_photos(work / "more", range(size.classes, size.classes + 2), size.photos)
    theirs, ours, learner = work / "by command", work / "by call", sril.Learner(backbone="resnet8")

    def saved(action: Callable[[], object]) -> Callable[[], object]:
        return lambda: (action(), learner.save(ours))

    first = ["learn", theirs, train, "--backbone", "resnet8"]
    yield Job("learn", first, saved(lambda: learner.learn(train)))
    yield Job("learn more", ["learn", theirs, more], saved(lambda: learner.learn(more)))
    yield Job("predict", ["predict", theirs, test], lambda: learner.predict(test))
    yield Job("evaluate", ["evaluate", theirs, test], lambda: learner.evaluate(test))
    yield Job("info", ["info", theirs], lambda: sril.load(ours).info())
    yield Job(
        "export", ["export", theirs, work / "a.onnx"], lambda: learner.export(work / "b.onnx")
    )
    yield Job("undo", ["undo", theirs], saved(learner.undo))
    yield Job("forget", ["forget", theirs, "class0"], saved(lambda: learner.forget("class0")))


def research_jobs(size: Size, work: Path) -> Iterator[Job]:
    recipe, grid, photos = work / "recipe.toml", work / "grid.toml", work / "photos"
    recipe.write_text(RECIPE.format(size.classes // 2))
    grid.write_text(GRID.format(list(range(size.seeds))))

    def run() -> str:
        results = sril.run(recipe, data=photos, out=work / "runs/call", reuse_first_task=False)
        tasks = results["timings"]["tasks"]
        steps = sum(stage["seconds"] for task in tasks for stage in task["stages"])
        scoring = sum(task["evaluate_seconds"] for task in tasks)
        return f"{len(tasks)} tasks: {steps:.1f} s in steps, {scoring:.1f} s evaluating"

    def sweep() -> None:
        os.environ["SRIL_CACHE"] = str(work / "another cache")  # Or it reuses the first tasks.
        sril.sweep(grid, out=work / "swept")

    yield Job("run", ["run", recipe, "--data", photos, "--out", work / "runs/command"], run)
    yield Job("sweep", ["sweep", grid, "--out", work / "runs"], sweep)
    command = ["report", work / "runs", "--out", work / "a"]
    yield Job("report", command, lambda: sril.report(work / "runs", out=work / "b"))


def inner_jobs(size: Size, work: Path) -> Iterator[Job]:
    """Parts of a run that have no command of their own."""
    count = 13 * size.classes * size.photos
    images = ImageSet.of(np.zeros((count, 1, 1, 3), np.uint8), np.arange(count) % size.classes)
    embeddings = torch.randn(count, 512).relu()
    yield Job("herding", None, lambda: herded(images, embeddings, 20))
    backbone = new_backbone(size.checkpointed, None, None)
    objective = Objective(Network(backbone, LinearHead(backbone.width)))
    stage = Stage("", objective, images, Schedule(1, 1, 0), Optimiser(), Augmentation())
    step = Step(stage, Execution.choose())
    yield Job("checkpoint", None, lambda: write_checkpoint(work / "checkpoint", step, Position()))


def jobs(size: Size, work: Path) -> Iterator[Job]:
    make_photos(work / "photos/train", range(size.classes), size.photos)
    make_photos(work / "photos/test", range(size.classes), size.photos // 5)
    yield Job("help", ["--help"], None)
    yield Job("list", ["list"], None)
    for group in (photo_jobs, research_jobs, inner_jobs):
        yield from group(size, work)


def timed(action: Callable[[], object]) -> str:
    started = time.perf_counter()
    detail = action()
    return f"{time.perf_counter() - started:8.2f}" + (f"  {detail}" if type(detail) is str else "")


def measure(job: Job, profile: bool) -> None:
    words = [sys.executable, "-m", "sril", *map(str, job.command or ())]
    by_command = " " * 8
    if job.command:
        by_command = timed(lambda: subprocess.run(words, stdout=subprocess.DEVNULL, check=True))
    profiler, call = cProfile.Profile(), job.call
    by_call = call and timed((lambda: profiler.runcall(call)) if profile else call)
    print(f"  {job.name:12}{by_command}{by_call or ''}", flush=True)
    if call and profile:
        pstats.Stats(profiler).sort_stats("cumulative").print_stats(40)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=SIZES, action="append")
    parser.add_argument("--only", action="append", help="name those that it builds on too")
    parser.add_argument("--profile", action="store_true", help="profile the Python calls")
    options = parser.parse_args()
    for name in options.size or SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ.update(SRIL_QUIET="1", SRIL_CACHE=f"{scratch}/cache")
            print(f"{name + ', seconds':14} command  Python")
            for job in jobs(SIZES[name], Path(scratch)):
                if job.name in (options.only or [job.name]):
                    measure(job, options.profile)


if __name__ == "__main__":
    main()
