"""The model folder: `model.json`, and tensor files that are named after their checksums.

Tensor files never change. A save writes the new ones, replaces `model.json` in one step, and only
then deletes what is no longer named, so the folder always holds one whole state.
"""

import os
from collections.abc import Container
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock

from sril import progress
from sril.data.uploads import UPLOADS
from sril.errors import SrilError, count, first_line
from sril.files import PARTIAL_SUFFIX, remove, write_json
from sril.learner.migrations import migrate
from sril.learner.state import Record, State
from sril.learner.tensor_files import TensorFiles
from sril.locks import waited_for
from sril.runtime.index import FORMAT, FORMAT_VERSION, INDEX, TENSOR_FILE, damaged, read_index
from sril.version import __version__

_LOCK = ".sril-lock"
_DESKTOP_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def holds_model(folder: Path) -> bool:
    """True for a model, False for a place where one may be made, and an error for all else."""
    if (folder / INDEX).exists():
        read_index(folder)
        return True
    if folder.exists() and not folder.is_dir():
        raise SrilError(f"{folder} is a file; a model is a folder")
    names = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    if any(not _is_data_file(name) for name in names - _DESKTOP_CLUTTER - {_LOCK, INDEX, UPLOADS}):
        raise SrilError(f"{folder} holds other files and no model; name a new or empty folder")
    return INDEX in names


def require_model(folder: Path) -> None:
    read_index(folder)


def locked(folder: Path) -> AbstractContextManager[None]:
    """Wait for other writers."""
    return waited_for(folder.resolve() / _LOCK, f"with {folder}")


def write_states(
    folder: Path,
    states: list[State],
    replaceable: Container[str] | None,
    files: TensorFiles | None = None,
) -> str:
    """Save `states`, newest first, over one of the `replaceable` revisions (None for any).

    `files` are those that the states were read from or last written to.
    """
    files = files or TensorFiles()
    files.keep_only(state.tensors for state in states)
    holds_model(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        current = read_index(folder) if holds_model(folder) else {"states": []}
        if current["states"] and replaceable is not None and current["revision"] not in replaceable:
            raise SrilError(
                f"{folder} holds another model, or has changed since it was loaded; "
                "load it and learn again, or save with overwrite=True"
            )
        try:
            entries = [
                {**state.record.model_dump(), "files": files.write(folder.resolve(), state.tensors)}
                for state in states
            ]
            index = {
                "format": FORMAT,
                "format_version": FORMAT_VERSION,
                "written_by": __version__,
                "revision": uuid4().hex,
                "states": entries,
            }
            _sync(folder)
            write_json(folder / INDEX, index)
            _sync(folder)
        finally:
            _delete_unnamed(folder)
    return str(index["revision"])


def read_states(folder: Path, files: TensorFiles) -> tuple[list[State], str]:
    """The states, newest first, and their revision. Waits for no lock; read-only folders open."""
    index, states = read_index(folder), list[State]()
    loaded: dict[str, dict[str, Any]] = {}
    try:
        for entry in index["states"]:
            tensors: dict[str, Any] = {}
            for name in entry["files"]:
                if name not in loaded:
                    loaded[name] = files.read(folder.resolve() / name, is_current=not states)
                tensors |= loaded[name]
            values = {key: value for key, value in entry.items() if key != "files"}
            migrate(index["format_version"], values, tensors)
            states.append(State(Record.parse(values, "entry"), tensors))
    except FileNotFoundError:
        if read_index(folder)["revision"] != index["revision"]:  # A save overtook this read.
            return read_states(folder, files)
        raise damaged(folder, f"{name} is missing") from None
    except (SrilError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder, first_line(error)) from None
    _finish_interrupted_save(folder)
    return states, index["revision"]


def _finish_interrupted_save(folder: Path) -> None:
    """A `forget` that was killed just after its save has left the photos in unnamed files."""
    with suppress(OSError):  # The folder is read-only, or a writer is at work and will tidy it.
        if _unnamed(folder):
            with FileLock(folder.resolve() / _LOCK, is_singleton=True).acquire(timeout=0):
                if deleted := _delete_unnamed(folder):
                    progress.note(f"Deleted {count(deleted, 'file')} that an earlier command left.")


def _is_data_file(name: str) -> bool:
    return name.endswith(PARTIAL_SUFFIX) or bool(TENSOR_FILE.fullmatch(name))


def _unnamed(folder: Path) -> list[Path]:
    states = read_index(folder)["states"] if (folder / INDEX).exists() else []
    named = {name for entry in states for name in entry["files"]}
    return [
        path for path in folder.iterdir() if _is_data_file(path.name) and path.name not in named
    ]


def _delete_unnamed(folder: Path) -> int:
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


def _sync(folder: Path) -> None:
    """Order renames on disk against a power cut. Windows and some shares cannot sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
