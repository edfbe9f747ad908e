"""Teach some classes, then a few at a time: each in a new process, with the old photos gone.

DATA holds train/ and test/ class folders. Options that are not listed go to `sril learn`.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any


def sril(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "sril", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def clocks() -> tuple[float, float]:
    return time.perf_counter(), os.times().children_user + os.times().children_system


def show(title: str, figures: dict[str, Any], *keys: str) -> None:
    shown = [f"{key} {figures[key]:.1f}" for key in keys if figures[key] is not None]
    print(f"{title}: {', '.join(shown)}", flush=True)


def copy_photos(folders: list[Path], target: Path, most: int | None) -> None:
    for folder in folders:
        files = sorted(folder.iterdir())
        (target / folder.name).mkdir(parents=True)
        for file in random.Random(0).sample(files, len(files))[:most]:
            shutil.copy(file, target / folder.name)


def main(job: argparse.Namespace, options: list[str], work: Path) -> None:
    classes = sorted(folder for folder in (job.data / "train").iterdir() if folder.is_dir())
    classes = classes[: job.classes]
    copy_photos([job.data / "test" / folder.name for folder in classes], work / "test", None)
    random.Random(job.order).shuffle(classes)
    first = job.first or (len(classes) + 1) // 2
    ends = [*range(first, len(classes), job.increment), len(classes)]
    model, photos = job.model or work / "model", work / "photos"
    for start, end in pairwise([0, *ends]):
        copy_photos(classes[start:end], photos, job.photos)
        started = clocks()
        verdict = sril("learn", model, photos, *options)
        verdict["seconds"], verdict["cpu_seconds"] = map(
            float.__sub__, clocks(), started, strict=True
        )
        shutil.rmtree(photos)
        times = "seconds", "cpu_seconds"
        show(f"Verdict at {end} classes", verdict, "old_accuracy", "new_accuracy", "drop", *times)
        if end == len(classes) or not (start or job.last_only):
            result = sril("evaluate", model, work / "test")
            unknown = "false_alarm_rate", "unknown_detection_rate", "unknown_auroc"
            show(f"Test at {end} classes", result, "accuracy", "calibration_error", *unknown)
    print(f"{sril('info', model)['stored_images']} images stored")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--first", type=int, help="classes in the first update; default: half")
    parser.add_argument("--increment", type=int, default=5, help="classes in each later update")
    parser.add_argument("--order", type=int, default=0, help="seeds the order of the classes")
    parser.add_argument("--classes", type=int, help="take only this many, the first by name")
    parser.add_argument("--photos", type=int, help="teach at most this many a class")
    parser.add_argument("--last-only", action="store_true", help="test after the last update only")
    parser.add_argument("--model", type=Path, help="a new folder in which to keep the model")
    with tempfile.TemporaryDirectory() as scratch:
        main(*parser.parse_known_args(), Path(scratch))
