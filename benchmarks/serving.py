"""Measure `sril serve` on loopback: its rate beside bulk `predict`'s, and its memory.

    python benchmarks/serving.py rate MODEL PHOTOS [--count 2000]
    python benchmarks/serving.py memory MODEL PHOTOS [--count 10000]

PHOTOS is a folder that holds small JPEGs. `memory` teaches a copy of MODEL while it is served.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from threading import Event

import psutil

SRIL = [sys.executable, "-m", "sril"]
CLIENTS = 32
SECONDS_BETWEEN_UPDATES = 2.5


@contextmanager
def served(model: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [*SRIL, "serve", str(model), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://(\S+)", server.stdout.readline())[1]
            yield address, psutil.Process(server.pid)
        finally:
            server.terminate()


def send(
    address: str, photos: list[bytes], on_answer: Callable[[], None] = lambda: None
) -> list[float]:
    """Each client sends its next photo once it has an answer. Returns each request's seconds."""
    unsent, seconds = iter(photos), []

    def client(_: int) -> None:
        with closing(HTTPConnection(address)) as connection:
            for photo in unsent:
                started = time.perf_counter()
                connection.request("POST", "/predict", photo)
                answer = json.load(response := connection.getresponse())
                if response.status != 200:
                    sys.exit(f"a request failed with {response.status}: {answer}")
                seconds.append(time.perf_counter() - started)
                on_answer()

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return seconds


def seconds_to_predict(model: Path, photos: list[bytes], folder: Path) -> float:
    folder.mkdir()
    for number, photo in enumerate(photos):
        (folder / f"{number}.jpg").write_bytes(photo)
    started = time.perf_counter()
    subprocess.run([*SRIL, "predict", model, folder], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def rate(model: Path, photos: list[bytes], work: Path) -> None:
    seconds_to_predict(model, photos[:1], work / "warm-up")
    start_up = seconds_to_predict(model, photos[:1], work / "one")
    whole = seconds_to_predict(model, photos, work / "all")
    with served(model) as (address, _):
        send(address, photos[:CLIENTS])
        started = time.perf_counter()
        latencies = send(address, photos)
        serving = len(photos) / (time.perf_counter() - started)
    print(f"serve, {CLIENTS} clients: {serving:.1f} a second; median {median(latencies):.2f} s")
    for name, seconds in (("whole command", whole), ("without start-up", whole - start_up)):
        bulk = len(photos) / seconds
        print(f"predict, {name}: {bulk:.1f} a second; serve holds {serving / bulk:.0%}")


def seconds_until_served(address: str, revision: str) -> float:
    started = time.perf_counter()
    with closing(HTTPConnection(address)) as connection:
        while True:
            connection.request("GET", "/health")
            if json.load(connection.getresponse())["revision"] == revision:
                return time.perf_counter() - started
            time.sleep(0.05)


def keep_updating(
    model: Path, photos: list[bytes], stop: Event, on_save: Callable[[str], None]
) -> None:
    """Learn, undo, learn and forget in turn. `on_save` gets each revision."""
    import sril

    learner, labels = sril.load(model), ["benchmark"] * len(photos)
    updates = cycle(
        [
            lambda: learner.learn(photos, labels),
            learner.undo,
            lambda: learner.learn(photos, labels),
            lambda: learner.forget("benchmark"),
        ]
    )
    while True:
        next(updates)()
        learner.save(model)
        on_save(learner.revision)
        if stop.wait(SECONDS_BETWEEN_UPDATES):
            return


def memory(model: Path, photos: list[bytes], work: Path) -> None:
    model = shutil.copytree(model, work / "model")
    stop, delays, megabytes = Event(), [], []
    with served(model) as (address, server), ThreadPoolExecutor(1) as pool:

        def time_update(revision: str) -> None:
            delays.append(seconds_until_served(address, revision))

        updater = pool.submit(keep_updating, model, photos[:5], stop, time_update)
        while not delays and not updater.done():
            time.sleep(0.1)
        try:
            send(address, photos, lambda: megabytes.append(server.memory_info().rss / 1e6))
        finally:
            stop.set()
        updater.result()
    print(f"{len(megabytes):,} requests, none failed; {len(delays)} updates were served")
    print(f"An update was served after {median(delays):.2f} s, and at most {max(delays):.2f} s")
    tenth = len(megabytes) // 10
    peaks = [max(megabytes[part * tenth : (part + 1) * tenth]) for part in range(10)]
    print("Peak resident MB in each tenth of the run:", *(f"{peak:.0f}" for peak in peaks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["rate", "memory"])
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, help="How many photos to send.")
    options = parser.parse_args()
    measure, count = {"rate": (rate, 2000), "memory": (memory, 10_000)}[options.part]
    sources = islice(cycle(sorted(options.photos.rglob("*.jpg"))), options.count or count)
    # Bytes after a JPEG's end make each file a distinct photo, which no cache can answer.
    photos = [path.read_bytes() + b"%d" % number for number, path in enumerate(sources)]
    with tempfile.TemporaryDirectory() as work:
        measure(options.model, photos, Path(work))


if __name__ == "__main__":
    main()
