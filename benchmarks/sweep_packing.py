"""Time a sweep with one run at a time, and then packed as it is by default.

    python benchmarks/sweep_packing.py SUITE [options for sril sweep]...

Each starts with an empty cache, so both train every first task.
"""

import os
import subprocess
import sys
import tempfile
import time


def seconds(*options: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "sril", "sweep", *options, "--out", f"{scratch}/runs"]
        started, environment = time.perf_counter(), {**os.environ, "SRIL_CACHE": scratch}
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    in_turn, packed = seconds(*sys.argv[1:], "--per-device", "1"), seconds(*sys.argv[1:])
    print(f"One at a time {in_turn:.0f} s, packed {packed:.0f} s: {in_turn / packed:.2f}x")
