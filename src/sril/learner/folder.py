"""The model folder: `model.json`, and tensor files that are named after their checksums.

Tensor files never change. A save writes the new ones, replaces `model.json` in one step, and only
then deletes what is no longer named, so the folder always holds one whole state.
"""

import hashlib
import json
import os
import re
from collections.abc import Container
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sril.errors import SrilError, first_line
from sril.files import PARTIAL_SUFFIX, put_in_place, remove, scratch_beside, write_json
from sril.learner.state import Record, State
from sril.locks import waited_for
from sril.version import __version__

FORMAT = "sril-model"
FORMAT_VERSION = 1
INDEX = "model.json"
_LOCK = ".sril-lock"
_TENSOR_FILE = re.compile(r"sril-[0-9a-f]{32}\.safetensors")
_DESKTOP_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def holds_model(folder: Path) -> bool:
    """True for a model, False for a place where one may be made, and an error for all else."""
    if (folder / INDEX).exists():
        _read_index(folder)
        return True
    if folder.exists() and not folder.is_dir():
        raise SrilError(f"{folder} is a file; a model is a folder")
    names = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    if any(not _is_data_file(name) for name in names - _DESKTOP_CLUTTER - {_LOCK, INDEX}):
        raise SrilError(f"{folder} holds other files and no model; name a new or empty folder")
    return INDEX in names


def require_model(folder: Path) -> None:
    _read_index(folder)


def locked(folder: Path) -> AbstractContextManager[None]:
    """Wait for other writers."""
    return waited_for(folder.resolve() / _LOCK, f"with {folder}")


def write_states(folder: Path, states: list[State], replaceable: Container[str] | None) -> str:
    """Save `states`, newest first, over one of the `replaceable` revisions (None for any)."""
    holds_model(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        current = _read_index(folder) if holds_model(folder) else {"states": []}
        if current["states"] and replaceable is not None and current["revision"] not in replaceable:
            raise SrilError(
                f"{folder} holds another model, or has changed since it was loaded; "
                "load it and learn again, or save with overwrite=True"
            )
        try:
            written: dict[Any, str] = {}
            index = {
                "format": FORMAT,
                "format_version": FORMAT_VERSION,
                "written_by": __version__,
                "revision": uuid4().hex,
                "states": [
                    {**state.record.model_dump(), "files": _write_tensors(folder, state, written)}
                    for state in states
                ],
            }
            _sync(folder)
            write_json(folder / INDEX, index)
            _sync(folder)
        finally:
            _delete_unnamed(folder)
    return str(index["revision"])


def read_states(folder: Path, briefly: bool) -> tuple[list[State], str]:
    """The states, newest first, and their revision. Takes no lock, so read-only folders open.

    `briefly` is for a command that only predicts: it skips the undo history and maps the files,
    so that stored embeddings and images take no memory.
    """
    index = _read_index(folder)
    loaded: dict[str, dict[str, Tensor]] = {}
    states = []
    try:
        for entry in index["states"][: 1 if briefly else None]:
            tensors: dict[str, Tensor] = {}
            for name in entry["files"]:
                if name not in loaded:
                    loaded[name] = _read_tensors(folder / name, briefly)
                tensors |= loaded[name]
            record = Record.parse({k: v for k, v in entry.items() if k != "files"}, "entry")
            states.append(State(record, tensors))
    except FileNotFoundError:
        if _read_index(folder)["revision"] != index["revision"]:  # A save overtook this read.
            return read_states(folder, briefly)
        raise damaged(folder, f"{name} is missing") from None
    except (SrilError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder, first_line(error)) from None
    return states, index["revision"]


def damaged(folder: Path, problem: str) -> SrilError:
    return SrilError(f"the model in {folder} is damaged: {problem}; restore it from a copy")


def _read_index(folder: Path) -> dict[str, Any]:
    if not (folder / INDEX).is_file():
        problem = f"has no {INDEX}" if folder.exists() else "does not exist"
        raise SrilError(f"{folder} {problem}; give a folder that `sril learn` or `sril run` made")
    try:
        index = json.loads((folder / INDEX).read_bytes())
    except ValueError:
        raise damaged(folder, f"{INDEX} is not valid JSON") from None
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise SrilError(f"{folder} is not a sril model: its {INDEX} is another program's")
    version = index.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise SrilError(
            f"{folder} has model format {version}, and this sril reads up to {FORMAT_VERSION}; "
            "upgrade sril"
        )
    states = index.get("states")
    whole = isinstance(states, list) and states and all(_names_files(entry) for entry in states)
    if version != FORMAT_VERSION or not whole or "revision" not in index:
        raise damaged(folder, f"{INDEX} is incomplete")
    return index


def _names_files(entry: Any) -> bool:
    files = entry.get("files") if isinstance(entry, dict) else None
    return isinstance(files, list) and all(_TENSOR_FILE.fullmatch(str(name)) for name in files)


def _name_for(path: Path) -> str:
    with path.open("rb") as file:
        return f"sril-{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}.safetensors"


def _write_part(folder: Path, tensors: dict[str, Tensor]) -> str:
    """Straight to the disk: as bytes, the tensors would be in memory three times over."""
    with scratch_beside(folder / INDEX) as scratch:
        # safetensors writes through a private file of its own, which a kill would leave behind.
        scratch.mkdir()
        partial = scratch / "tensors"
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial)
        except SafetensorError as error:
            raise OSError(first_line(error)) from None
        with suppress(OSError):  # Some shares have no permissions.
            partial.chmod(scratch.stat().st_mode & 0o666)
        target = folder / _name_for(partial)
        if not (target.exists() and _name_for(target) == target.name):
            put_in_place(partial, target)
    return target.name


def _write_tensors(folder: Path, state: State, written: dict[Any, str]) -> list[str]:
    """One file for each part of the method, so that states share those that did not change."""
    parts: dict[str, dict[str, Tensor]] = {}
    for name, tensor in state.tensors.items():
        part = name.split(".")[1] if name.count(".") > 1 else ""
        parts.setdefault(part, {})[name] = tensor
    files = []
    for tensors in parts.values():
        identity = tuple((name, t.data_ptr(), t.shape) for name, t in tensors.items())
        if identity not in written:
            written[identity] = _write_part(folder, tensors)
        files.append(written[identity])
    return files


def _read_tensors(path: Path, briefly: bool) -> dict[str, Tensor]:
    if _name_for(path) != path.name:
        raise ValueError(f"{path.name} fails its checksum")
    mapped = load_file(path)
    return mapped if briefly else {name: tensor.clone() for name, tensor in mapped.items()}


def _is_data_file(name: str) -> bool:
    return name.endswith(PARTIAL_SUFFIX) or bool(_TENSOR_FILE.fullmatch(name))


def _delete_unnamed(folder: Path) -> None:
    states = _read_index(folder)["states"] if (folder / INDEX).exists() else []
    named = {name for entry in states for name in entry["files"]}
    for path in folder.iterdir():
        if _is_data_file(path.name) and path.name not in named:
            remove(path)


def _sync(folder: Path) -> None:
    """Order renames on disk against a power cut. Windows and some shares cannot sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
