"""`sril` beside the methods for pretrained ViTs: accuracy, CPU time and bytes kept, as a table.

    python benchmarks/pretrained_rivals.py DATA [--classes 24 --photos 12 --test-photos 20 ...]

DATA holds train/ and test/ class folders. Every method gets DINOv2-S in float32, the same photos
in the same tasks, and the same epochs. Without the options that cut it down, all of DATA is used.
"""

import argparse
import math
import random
import time
from pathlib import Path
from typing import Any

import numpy as np

import sril
from sril.methods.registry import METHODS
from sril.overrides import parse_overrides

ROWS = [
    *("ncm", "fecam", "ranpac", "discriminant", "aper", "ranpac-adapter", "ease", "slca"),
    *("inflora", "l2p", "dualprompt", "coda-prompt", "sril"),
]
Labelled = tuple[list[Path], list[str]]


def drawn(folder: Path, classes: list[str], each: int | None, seed: int) -> Labelled:
    """Up to `each` photos of every class."""
    paths = []
    for name in classes:
        photos = sorted((folder / name).iterdir())
        random.Random(seed).shuffle(photos)
        paths += photos[:each]
    return paths, [path.parent.name for path in paths]


def row(method: str, tasks: list[Labelled], test: Labelled, shared: dict[str, Any]) -> str:
    """A method takes those of the `shared` settings that it has."""
    own = {k: v for k, v in shared.items() if k in METHODS[method].Settings.model_fields}
    learner = sril.Learner(method, seed=shared["seed"], precision="float32", **own)
    started = time.process_time()
    for task in tasks:
        learner.learn(*task)
    learned = time.process_time()
    accuracy = learner.evaluate(*test).accuracy
    milliseconds = 1000 * (time.process_time() - learned) / len(test[0])
    error = math.sqrt(accuracy * (100 - accuracy) / len(test[0]))
    megabytes = learner._model.method.bytes_kept / 1e6
    return (
        f"| `{method}` | {accuracy:.1f} ± {error:.1f} | {learned - started:.0f} "
        f"| {milliseconds:.0f} | {megabytes:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--test", type=Path, help="class folders to score on, in place of test/")
    parser.add_argument("--methods", nargs="+", default=ROWS, choices=ROWS)
    parser.add_argument("--classes", type=int, help="how many classes to draw")
    parser.add_argument("--photos", type=int, help="training photos a class")
    parser.add_argument("--test-photos", type=int, help="test photos a class")
    parser.add_argument("--tasks", type=int, default=9)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    train, test, seed = options.data / "train", options.test or options.data / "test", options.seed
    classes = sorted(f.name for f in test.iterdir() if f.is_dir() and (train / f.name).is_dir())
    random.Random(seed).shuffle(classes)
    classes = classes[: options.classes]
    groups = np.array_split(classes, options.tasks)
    tasks = [drawn(train, group.tolist(), options.photos, seed) for group in groups]
    scored = drawn(test, classes, options.test_photos, seed)
    shared = {
        "seed": seed,
        "image_size": options.image_size,
        "epochs": options.epochs,
        "batch_size": options.batch_size,
        "planned_tasks": options.tasks,
        "holdout": 0,
        "adapt_below": 100,
        **parse_overrides(options.set),
    }
    print(f"{sum(len(paths) for paths, _ in tasks)} photos to train, {len(scored[0])} to test\n")
    print("| Method | Final accuracy | Learning, CPU s | Predicting, CPU ms a photo | MB kept |")
    print("|---|---|---|---|---|")
    for method in options.methods:
        print(row(method, tasks, scored, shared), flush=True)


if __name__ == "__main__":
    main()
