"""Deleting the files in a model folder that its `model.json` no longer names."""

from contextlib import suppress
from pathlib import Path

from sril import progress
from sril.errors import count
from sril.files import PARTIAL_SUFFIX, remove
from sril.runtime.index import INDEX, LOCK, TENSOR_FILE, read_index


def finish_interrupted_save(folder: Path) -> None:
    """A `forget` that was killed just after its save has left the photos in unnamed files."""
    with suppress(OSError):  # The folder is read-only, or a writer is at work and will tidy it.
        if _unnamed(folder):
            from filelock import FileLock

            with FileLock(folder.resolve() / LOCK, is_singleton=True).acquire(timeout=0):
                if deleted := delete_unnamed(folder):
                    progress.note(f"Deleted {count(deleted, 'file')} that an earlier command left.")


def is_data_file(name: str) -> bool:
    return name.endswith(PARTIAL_SUFFIX) or bool(TENSOR_FILE.fullmatch(name))


def _unnamed(folder: Path) -> list[Path]:
    states = read_index(folder)["states"] if (folder / INDEX).exists() else []
    named = {name for entry in states for name in entry["files"]}
    return [path for path in folder.iterdir() if is_data_file(path.name) and path.name not in named]


def delete_unnamed(folder: Path) -> int:
    """Returns how many went. Windows refuses to delete a file that any program has mapped."""
    unnamed, stuck = _unnamed(folder), 0
    for path in unnamed:
        try:
            remove(path)
        except PermissionError:
            stuck += 1
    if stuck:
        progress.warn(
            f"{folder} still holds {count(stuck, 'old file')} in use by a program, with anything "
            "forgotten that is in them; close that program, and the next command deletes them"
        )
    return len(unnamed) - stuck
