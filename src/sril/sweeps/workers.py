"""Running many runs at once: in processes on this machine, or on a Ray cluster."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from typing import Any

import loky
import torch

from sril.errors import SrilError, first_line
from sril.experiments.runner import run

Call = dict[str, Any]
"""The arguments of `sril.run`."""
Outcome = tuple[int, str | None]
"""Which call ended, and what went wrong if anything did."""
_RETRIES = 2
_DIED = "its process kept dying, perhaps for lack of memory; try fewer --per-device"


def attempt(call: Call) -> str | None:
    os.environ["SRIL_QUIET"] = "1"
    try:
        run(**call)
    except Exception as error:  # A run's failure, whatever it is, must stop no other run.
        return (
            str(error)
            if isinstance(error, SrilError)
            else f"{type(error).__name__}: {first_line(error)}"
        )
    return None


def devices_for(device: torch.device) -> list[str]:
    """Every GPU, unless one is named."""
    if device.type == "cuda" and device.index is None:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [str(device)]


def run_here(calls: list[Call], slots: list[str]) -> Iterator[Outcome]:
    """Each slot keeps a process on its device, whose compiled steps serve its later runs."""
    slots = slots[: len(calls)]
    threads = str(max(torch.get_num_threads() // max(len(slots), 1), 1))
    waiting, tries = list(reversed(range(len(calls)))), [0] * len(calls)
    running: dict[Future[Any], tuple[int, int]] = {}
    with ExitStack() as stack:
        lifeline, _held_open = map(stack.enter_context, Pipe(duplex=False))

        def new_process() -> Any:
            # A pool of its own, since a death breaks the whole pool.
            pool = loky.ProcessPoolExecutor(
                1,
                initializer=_end_with_the_sweep,
                initargs=(lifeline,),
                env={"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
            )
            stack.callback(pool.shutdown, kill_workers=True)
            return pool

        def start_next(slot: int) -> None:
            if waiting:
                index = waiting.pop()
                running[pools[slot].submit(attempt, {**calls[index], "device": slots[slot]})] = (
                    slot,
                    index,
                )

        pools = [new_process() for _ in slots]
        for slot in range(len(slots)):
            start_next(slot)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot, index = running.pop(future)
                died = future.exception() is not None
                problem = _DIED if died else future.result()
                if problem:  # A fault on a GPU spoils the process for every later run.
                    pools[slot].shutdown(kill_workers=True)
                    pools[slot] = new_process()
                tries[index] += 1
                if died and tries[index] <= _RETRIES:
                    waiting.append(index)
                else:
                    yield index, problem
                start_next(slot)


def _end_with_the_sweep(lifeline: Connection) -> None:
    """Only the sweep holds this pipe's other end, which the system closes however it dies."""

    def exit_when_closed() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(1)

    threading.Thread(target=exit_when_closed, daemon=True).start()


def connect_to_ray(address: str) -> int:
    """Returns the cluster's number of GPUs."""
    if not find_spec("ray"):
        raise SrilError("--ray needs the ray extra: pip install ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if not ray.is_initialized():
        try:
            ray.init(address, **({"include_dashboard": False} if address == "local" else {}))  # type: ignore[arg-type]
        except (ConnectionError, ValueError) as error:
            raise SrilError(f"cannot reach Ray at {address}: {first_line(error)}") from None
    return int(ray.cluster_resources().get("GPU", 0))


def run_on_ray(calls: list[Call], gpu_share: float) -> Iterator[Outcome]:
    """Ray starts a run again if its worker dies, and the run resumes from its checkpoint."""
    import ray

    # A process stays on the first GPU that it used, so on GPUs each run needs a new one.
    runs_a_process = 1 if gpu_share else 0  # 0 is Ray's "no limit".
    remote = ray.remote(
        num_cpus=1, num_gpus=gpu_share, max_retries=_RETRIES, max_calls=runs_a_process
    )(attempt)
    running = {remote.remote(call): index for index, call in enumerate(calls)}
    try:
        while running:
            (ended,), _ = ray.wait(list(running))
            try:
                problem = ray.get(ended)
            except ray.exceptions.RayError as error:
                problem = first_line(error)
            yield running.pop(ended), problem
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)
