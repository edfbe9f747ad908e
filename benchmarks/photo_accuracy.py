"""Teach half the classes, then five at a time: each in a new process, with the old photos gone.

    python benchmarks/photo_accuracy.py DATA [options for sril learn]...

DATA holds train/ and test/ class folders. Classes arrive in a seeded random order.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

INCREMENT = 5


def sril(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "sril", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def show(title: str, figures: dict[str, Any], *keys: str) -> None:
    shown = [f"{key} {figures[key]:.1f}" for key in keys if figures[key] is not None]
    print(f"{title}: {', '.join(shown)}", flush=True)


def main(data: Path, options: list[str], work: Path) -> None:
    classes = sorted(folder for folder in (data / "train").iterdir() if folder.is_dir())
    random.Random(0).shuffle(classes)
    ends = [*range((len(classes) + 1) // 2, len(classes), INCREMENT), len(classes)]
    model, photos, seconds = work / "model", work / "photos", 0.0
    for start, end in pairwise([0, *ends]):
        for folder in classes[start:end]:
            shutil.copytree(folder, photos / folder.name)
        started = time.perf_counter()
        verdict = sril("learn", model, photos, *options)
        seconds += time.perf_counter() - started
        shutil.rmtree(photos)
        show(f"Verdict at {end} classes", verdict, "old_accuracy", "new_accuracy", "drop")
        if start == 0 or end == len(classes):
            result = sril("evaluate", model, data / "test")
            unknown = "false_alarm_rate", "unknown_detection_rate", "unknown_auroc"
            show(f"Test at {end} classes", result, "accuracy", "calibration_error", *unknown)
    print(f"Learning took {seconds:.0f} s; {sril('info', model)['stored_images']} images stored")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2:], Path(scratch))
