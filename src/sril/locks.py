"""Waiting for another process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sril import progress


@contextmanager
def waited_for(file: Path, doing: str) -> Iterator[None]:
    """Hold the lock on `file`. A thread that holds it may take it again."""
    lock = FileLock(file, is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        progress.note(f"Waiting for another process to finish {doing}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
