"""Time `learn` and `predict` with the default method, and measure their memory (Unix only).

    python benchmarks/photo_speed.py PHOTOS [speed] [latency] [memory]

PHOTOS is a folder of class folders of small JPEGs. Larger and more photos are made from them.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

SRIL = [sys.executable, "-m", "sril"]
PLAIN = [sys.executable, Path(__file__).with_name("plain_timm.py")]
SMALL_PHOTOS, LARGE_PHOTOS, CLASSES = 1000, 300, 20


def measure(*command: object) -> tuple[float, float]:
    """A command's seconds and peak resident megabytes."""
    started = time.perf_counter()
    quiet = {**os.environ, "SRIL_QUIET": "1"}
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def make_photos(
    sources: list[Path], folder: Path, count: int, alter: Callable[[Image.Image], Image.Image]
) -> Path:
    for number in range(count):
        target = folder / f"class{number % CLASSES}" / f"{number}.jpg"
        target.parent.mkdir(parents=True, exist_ok=True)
        picture = Image.open(sources[number * 7 % len(sources)]).convert("RGB")
        # The comment makes each file a distinct photo, however often its source is used.
        alter(picture).save(target, quality=90, comment=str(number))
    return folder


def speed(sources: list[Path], work: Path) -> None:
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3024, 4032, 3), np.uint8))

    def as_12_megapixels(picture: Image.Image) -> Image.Image:
        """The grain brings the file to a camera's size, which is what decoding time follows."""
        return Image.blend(picture.resize(grain.size, Image.Resampling.NEAREST), grain, 0.07)

    for title, count, alter in (
        ("small", SMALL_PHOTOS, lambda picture: picture),
        ("12 MP", LARGE_PHOTOS, as_12_megapixels),
    ):
        photos = make_photos(sources, work / title, count, alter)
        megabytes = sum(file.stat().st_size for file in photos.glob("*/*")) / count / 1e6
        print(f"{count} {title} JPEGs of {megabytes:.2f} MB, start-up included", flush=True)
        model = work / f"{title} model"
        for job in ("learn", "predict"):
            ours, _ = measure(*SRIL, job, model, photos)
            plain, _ = measure(*PLAIN, job, photos, work / "head.npz")
            rates = f"sril {count / ours:5.1f}, plain {count / plain:5.1f} photos a second"
            print(f"  {job:8} {rates}: {plain / ours:.2f}x", flush=True)


def latency(sources: list[Path], work: Path) -> None:
    import sril

    photos = make_photos(sources, work / "few", 100, lambda picture: picture)
    measure(*SRIL, "learn", work / "few model", photos)
    runs = [measure(*SRIL, "predict", work / "few model", sources[0])[0] for _ in range(5)]
    print(f"One photo, by the command: {median(runs):.2f} s")
    learner, calls = sril.load(work / "few model"), []
    for source in sources[:20]:
        started = time.perf_counter()
        learner.predict(source)
        calls.append(time.perf_counter() - started)
    print(f"One photo, by a loaded learner: {1000 * median(calls):.0f} ms")
    started = time.perf_counter()
    learner.predict(sources[:300])
    rate = len(sources[:300]) / (time.perf_counter() - started)
    print(f"Many photos, by a loaded learner: {rate:.1f} a second", flush=True)


def memory(sources: list[Path], work: Path) -> None:
    """Also times adding one photo. At 42 pixels, to be quick: embeddings are as long as at 224."""
    for count in (5_000, 50_000):
        photos = make_photos(sources, work / str(count), count, lambda picture: picture.reduce(4))
        model = work / f"{count} model"
        _, learning = measure(*SRIL, "learn", model, photos, "--set", "image_size=42")
        _, predicting = measure(*SRIL, "predict", model, photos, "--json")
        size = sum(file.stat().st_size for file in model.iterdir()) / 2**20
        peaks = f"learn {learning:.0f} MB, predict {predicting:.0f} MB"
        print(f"{count:,} photos: {peaks}; the model is {size:.0f} MB", flush=True)
        one = make_photos(sources, work / f"one more than {count}", 1, lambda picture: picture)
        adding, _ = measure(*SRIL, "learn", model, one)
        grown = sum(file.stat().st_size for file in model.iterdir()) / 2**20 - size
        print(f"  one more photo: {adding:.1f} s, and {grown:.1f} MB with its undo", flush=True)


if __name__ == "__main__":
    parts = {"speed": speed, "latency": latency, "memory": memory}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= parts.keys():
        sys.exit(__doc__)
    for part in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](sorted(Path(sys.argv[1]).glob("*/*.jpg")), Path(scratch))
