"""Test and measure sril on a GPU, most valuable first, for as long as you can spare.

    python benchmarks/on_gpu.py [--minutes 10] [--data CIFAR] [--out FOLDER] [--rehearse]

Each job's result goes into FOLDER/summary.md as it comes. The same command again skips the
finished jobs, and resumes a run or a sweep where it stopped.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from sril.files import write_bytes, write_json

ROOT = Path(__file__).resolve().parents[1]
TINY = "data=digits first_classes=4 increment=2 tasks=2 backbone=resnet8 image_size=8 epochs=1"
NME_HEAD = "--set head_radius=3 --set learn_head_scale=false"
SHARE_FOR_A_CHECK = 0.3
"""Of the time given. Tests and timings cannot resume, so a slow one must leave room for runs."""


class Job(NamedTuple):
    name: str
    arguments: list[str]
    """Python's."""
    resumes: bool = False


def jobs(data: Path | None, rehearsing: bool) -> list[Job]:
    common = ["--device", "cpu" if rehearsing else "cuda"]
    if rehearsing:
        common += [f"--set={change}" for change in TINY.split()]
    elif data:
        common += ["--data", str(data)]

    def sril(name: str, command: str) -> Job:
        return Job(name, ["-m", "sril", *command.split(), *common], resumes=True)

    def tests(name: str, path: str, *options: str) -> Job:
        return Job(name, ["-m", "pytest", str(ROOT / path), "-n0", "-m", "gpu", *options])

    timing = "--device cpu --eager --steps 1 --rounds 1" if rehearsing else "--steps 100 --rounds 3"
    narrowed = " --order 0 --method icarl" if rehearsing else ""
    return [
        tests("first-tests", "tests/test_devices.py", "-k", "sril-settings"),
        sril("fast", "run cifar100-fast"),
        Job("step", [str(ROOT / "benchmarks/training_step.py"), *timing.split()]),
        sril("paper-nme", f"run cifar100-b50-5tasks {NME_HEAD}"),
        *(sril(f"record-{order}", f"run cifar100-record --order {order}") for order in range(3)),
        *(sril(f"compact-{order}", f"run cifar100-compact --order {order}") for order in range(3)),
        tests("all-tests", "tests", "--tb=short"),
        sril("table1-sril", "sweep table1 --method sril" + (" --order 0" if rehearsing else "")),
        sril("table1", "sweep table1" + narrowed),
    ]


def attempt(job: Job, out: Path, seconds: float) -> str:
    """Run the job in `out`, for at most that long, and say how it ended."""
    with (out / f"{job.name}.txt").open("w") as results, (out / f"{job.name}.log").open("a") as log:
        try:
            ended = subprocess.run(
                [sys.executable, *job.arguments],
                stdout=results,
                stderr=log,
                cwd=out,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return "out of time"
    return f"failed, see {job.name}.log" if ended.returncode else "finished"


def write_summary(out: Path, planned: list[Job], states: dict[str, str]) -> None:
    parts = []
    for job in planned:
        parts.append(f"## {job.name}: {states.get(job.name, 'not begun')}")
        if job.name in states:
            printed = (out / f"{job.name}.txt").read_text("utf-8", "replace")
            parts.append(f"```\n$ python {shlex.join(job.arguments)}\n{printed}```")
    write_bytes(out / "summary.md", "\n\n".join([*parts, ""]).encode())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--data", type=Path, help="CIFAR-100, which is otherwise downloaded")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    if not options.rehearse:
        import torch

        if not torch.cuda.is_available():
            parser.error("PyTorch finds no GPU; --rehearse tries this command on the CPU")
    out = (options.out / "rehearsal" if options.rehearse else options.out).resolve()
    out.mkdir(parents=True, exist_ok=True)
    record = out / "states.json"
    states = json.loads(record.read_text()) if record.exists() else {}
    planned = jobs(options.data and options.data.resolve(), options.rehearse)
    for job in planned:
        left = deadline - time.monotonic()
        if left > 0 and states.get(job.name) != "finished":
            allowed = left if job.resumes else min(left, SHARE_FOR_A_CHECK * 60 * options.minutes)
            print(f"{job.name}: ", end="", flush=True)
            states[job.name] = attempt(job, out, allowed)
            print(states[job.name])
            write_json(record, states)
            write_summary(out, planned, states)
    print(f"The results are in {out / 'summary.md'}.")
    return any(state.startswith("failed") for state in states.values())


if __name__ == "__main__":
    sys.exit(main())
