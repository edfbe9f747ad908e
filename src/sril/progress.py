"""Progress with the time left, on standard error: bars on a terminal, lines elsewhere."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from threading import get_ident

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from sril.errors import printable

_SECONDS_BETWEEN_LINES = 30


class _Display(Progress):
    def __init__(self) -> None:
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=120,
        )
        self.last_line = time.monotonic()

    def print_line_if_due(self) -> None:
        if time.monotonic() - self.last_line < _SECONDS_BETWEEN_LINES:
            return
        self.last_line = time.monotonic()
        parts = [
            f"{task.description}: {task.percentage:.0f}%, "
            f"{timedelta(seconds=task.time_remaining)} left"
            for task in self.tasks
            if task.time_remaining is not None
        ]
        if parts:
            note(" | ".join(parts))


_display = cache(_Display)


def is_follower() -> bool:
    """Under `torchrun`, only the first process speaks."""
    return "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"


def _quiet() -> bool:
    return bool(os.environ.get("SRIL_QUIET")) or is_follower()


def note(message: str) -> None:
    """Tell the user what is happening, unless `SRIL_QUIET` is set."""
    if not _quiet():
        print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


def of_thread(thread: int) -> tuple[str, float] | None:
    """The label of the innermost bar that a thread has open, and how full it is, from 0 to 1."""
    tasks = [task for task in _display().tasks if task.fields["thread"] == thread]
    return (tasks[-1].description, tasks[-1].percentage / 100) if tasks else None


@contextmanager
def bar(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Track `total` units of work; yields the function that reports finished units."""
    display = _display()
    live = display.console.is_terminal and not _quiet()
    outermost = not display.tasks
    task = display.add_task(label, total=total, completed=done, thread=get_ident())

    def advance(units: int) -> None:
        display.advance(task, units)
        if not live:
            display.print_line_if_due()

    if outermost:
        display.last_line = time.monotonic()
        if live:
            display.start()
    try:
        yield advance
    finally:
        display.remove_task(task)
        if outermost and live:
            display.stop()
