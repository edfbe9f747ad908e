"""Time `learn` and `predict`, and measure their memory (Unix only).

PHOTOS is a folder of class folders of small JPEGs. Larger and more photos are made from them.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

SRIL = [sys.executable, "-m", "sril"]
PLAIN = [sys.executable, Path(__file__).with_name("plain_timm.py")]
PLAIN_LORA = [sys.executable, Path(__file__).with_name("plain_lora.py")]
BARE = Path(__file__).with_name("bare_network.py")
CLASSES, MOST_FOR_BARE_NETWORK = 20, 96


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
    def make(number: int) -> None:
        target = folder / f"class{number % CLASSES}" / f"{number}.jpg"
        target.parent.mkdir(parents=True, exist_ok=True)
        picture = Image.open(sources[number * 7 % len(sources)]).convert("RGB")
        # The comment makes each file a distinct photo, however often its source is used.
        alter(picture).save(target, quality=90, comment=str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(make, range(count)))
    return folder


def small(sources: list[Path], work: Path, options: argparse.Namespace) -> None:
    """Whole commands, against the bare network in stock engines."""
    count, network = options.small, work / "bare.onnx"
    photos = make_photos(sources, work / "small", count, lambda picture: picture)
    measure(sys.executable, BARE, "export", network)
    pythons = {"onnxruntime": sys.executable, "openvino": options.openvino}
    timed = str(min(count, MOST_FOR_BARE_NETWORK))
    engines = {
        engine: float(subprocess.check_output([python, BARE, engine, network, timed]))
        for engine, python in pythons.items()
        if python
    }
    print(f"{count:,} small JPEGs, in photos a second", flush=True)
    for job in ("learn", "predict"):
        ours = count / measure(*SRIL, job, work / "model", photos)[0]
        ratios = [f"{ours / rate:.2f}x {engine}'s {rate:.1f}" for engine, rate in engines.items()]
        print(f"  {job:8} {ours:5.1f}: {', '.join(ratios)}", flush=True)


def large(sources: list[Path], work: Path, options: argparse.Namespace) -> None:
    """Whole commands, against the plain script."""
    count = options.large
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3024, 4032, 3), np.uint8))

    def as_12_megapixels(picture: Image.Image) -> Image.Image:
        """The grain brings the file to a camera's size, which is what decoding time follows."""
        return Image.blend(picture.resize(grain.size, Image.Resampling.NEAREST), grain, 0.07)

    photos = make_photos(sources, work / "large", count, as_12_megapixels)
    megabytes = sum(file.stat().st_size for file in photos.glob("*/*")) / count / 1e6
    print(
        f"{count:,} JPEGs of 12 megapixels and {megabytes:.1f} MB, in photos a second", flush=True
    )
    for job in ("learn", "predict"):
        ours = count / measure(*SRIL, job, work / "model", photos)[0]
        plain = count / measure(*PLAIN, job, photos, work / "head.npz")[0]
        print(
            f"  {job:8} {ours:5.1f}: {ours / plain:.2f}x the plain script's {plain:.1f}", flush=True
        )


def adapting(sources: list[Path], work: Path, options: argparse.Namespace) -> None:
    """`--method sril` against the plain LoRA script, on the first classes by name and five more."""
    classes, first = sorted({source.parent for source in sources}), options.first
    for title, folders in (("first", classes[:first]), ("more", classes[first : first + 5])):
        for folder in folders:
            shutil.copytree(folder, work / title / folder.name)
        always_training = "--method", "sril", "--set", "adapt_below=100"
        ours = measure(*SRIL, "learn", work / "model", work / title, *always_training)[0]
        plain = measure(*PLAIN_LORA, work / "plain.pt", work / title)[0]
        ratio = f"{plain / ours:.2f}x the plain script's {plain:.0f} s"
        print(f"{len(folders)} classes, {title}: {ours:.0f} s, {ratio}", flush=True)


def latency(sources: list[Path], work: Path, _: argparse.Namespace) -> None:
    from sril.runtime import Classifier

    model = work / "model"
    measure(*SRIL, "learn", model, make_photos(sources, work / "few", 60, lambda picture: picture))

    def seconds(*command: object) -> float:
        return median(measure(*command)[0] for _ in range(5))

    importing = seconds(sys.executable, "-c", "import torch")
    for title, job in (
        ("predict of one photo", ("predict", model, sources[0])),
        ("info", ("info", model)),
    ):
        ours = seconds(*SRIL, *job)
        print(
            f"{title}: {ours:.2f} s, {ours / importing:.2f} of importing torch ({importing:.2f} s)"
        )
    classifier, calls = Classifier(model), []
    for source in sources[:20]:
        started = time.perf_counter()
        classifier.predict(source)
        calls.append(time.perf_counter() - started)
    print(f"One photo, by an open Classifier: {1000 * median(calls):.0f} ms", flush=True)


def memory(sources: list[Path], work: Path, _: argparse.Namespace) -> None:
    """Also times adding one photo. At 42 pixels, to be quick: embeddings are no shorter."""
    for count in (5_000, 50_000):
        photos = make_photos(sources, work / str(count), count, lambda picture: picture.reduce(4))
        model = work / f"{count} model"
        learning = measure(*SRIL, "learn", model, photos, "--set", "image_size=42")[1]
        predicting = measure(*SRIL, "predict", model, photos, "--json")[1]
        size = sum(file.stat().st_size for file in model.iterdir()) / 2**20
        peaks = f"learn {learning:.0f} MB, predict {predicting:.0f} MB"
        print(f"{count:,} photos: {peaks}; the model is {size:.0f} MB", flush=True)
        one = make_photos(sources, work / f"one more than {count}", 1, lambda picture: picture)
        adding = measure(*SRIL, "learn", model, one)[0]
        grown = sum(file.stat().st_size for file in model.iterdir()) / 2**20 - size
        print(f"  one more photo: {adding:.1f} s, and {grown:.1f} MB with its undo", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (small, large, adapting, latency, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("--parts", nargs="+", choices=parts, default=["small", "large", "latency"])
    parser.add_argument("--small", type=int, default=2000, help="how many small photos")
    parser.add_argument("--large", type=int, default=300, help="how many of 12 megapixels")
    parser.add_argument("--first", type=int, default=41, help="how many classes to adapt to first")
    parser.add_argument("--openvino", metavar="PYTHON", help="an interpreter that has OpenVINO")
    given = parser.parse_args()
    for name in given.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](sorted(given.photos.glob("*/*.jpg")), Path(scratch), given)
