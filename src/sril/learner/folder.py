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

from sril.data.uploads import UPLOADS
from sril.errors import SrilError, first_line
from sril.files import write_json
from sril.learner.migrations import migrate
from sril.learner.state import Record, State
from sril.learner.tensor_files import TensorFiles
from sril.locks import waited_for
from sril.runtime.index import FORMAT, FORMAT_VERSION, INDEX, LOCK, damaged, read_index
from sril.runtime.leftovers import delete_unnamed, finish_interrupted_save, is_data_file
from sril.runtime.model_folder import stamped
from sril.version import __version__

_DESKTOP_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def holds_model(folder: Path) -> bool:
    """True for a model, False for a place where one may be made, and an error for all else."""
    if (folder / INDEX).exists():
        read_index(folder)
        return True
    if folder.exists() and not folder.is_dir():
        raise SrilError(f"{folder} is a file; a model is a folder")
    names = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    if any(not is_data_file(name) for name in names - _DESKTOP_CLUTTER - {LOCK, INDEX, UPLOADS}):
        raise SrilError(f"{folder} holds other files and no model; name a new or empty folder")
    return INDEX in names


def require_model(folder: Path) -> None:
    read_index(folder)


def locked(folder: Path) -> AbstractContextManager[None]:
    """Wait for other writers."""
    return waited_for(folder.resolve() / LOCK, f"with {folder}")


def write_states(
    folder: Path,
    states: list[State],
    replaceable: Container[str] | None,
    files: TensorFiles | None = None,
    summary: dict[str, Any] | None = None,
) -> str:
    """Save `states`, newest first, over one of the `replaceable` revisions (None for any).

    `files` are those that the states were read from or last written to. `summary` lets the
    runtime read the model without PyTorch.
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
            index: dict[str, Any] = {
                "format": FORMAT,
                "format_version": FORMAT_VERSION,
                "written_by": __version__,
                "revision": uuid4().hex,
                "states": entries,
            }
            if summary:
                index["summary"] = stamped(summary, entries)
            _sync(folder)
            write_json(folder / INDEX, index)
            _sync(folder)
        finally:
            delete_unnamed(folder)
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
    finish_interrupted_save(folder)
    return states, index["revision"]


def _sync(folder: Path) -> None:
    """Order renames on disk against a power cut. Windows and some shares cannot sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
