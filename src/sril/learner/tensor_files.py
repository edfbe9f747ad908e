"""A model folder's tensor files, which are named after their checksums and never change."""

import mmap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sril.errors import first_line
from sril.files import put_in_place, scratch_beside
from sril.runtime.index import damaged, is_archived, name_for

_Identity = frozenset[tuple[str, int, tuple[int, ...]]]


class _Known(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    """Held so that no other tensor can come to have their addresses."""
    unchecked: mmap.mmap | None = None
    """The file's bytes, until they have passed the checksum. They outlast its deletion."""


class TensorFiles:
    """Knows which tensors are already which files, so that a save writes only what has changed."""

    def __init__(self) -> None:
        self._known: dict[_Identity, _Known] = {}

    def read(self, path: Path, is_current: bool) -> dict[str, Tensor]:
        """Archives, and what only undo needs, are mapped and not read: `verify` them before use."""
        with path.open("rb") as file:
            try:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                tensors = load_file(path)
            except SafetensorError, ValueError:
                raise ValueError(f"{path.name} fails its checksum") from None
        known = _Known(path, tensors, content)
        if is_current and not all(map(is_archived, tensors)):
            if name_for(content) != path.name:
                raise ValueError(f"{path.name} fails its checksum")
            known = _Known(path, {name: tensor.clone() for name, tensor in tensors.items()})
        self._known[_identity(known.tensors)] = known
        return known.tensors

    def verify(self, tensors: Iterable[Tensor]) -> None:
        """Check the files that any of `tensors` are mapped from."""
        addresses = {tensor.data_ptr() for tensor in tensors if tensor.numel()}
        for identity, (path, held, unchecked) in list(self._known.items()):
            if unchecked and any(tensor.data_ptr() in addresses for tensor in held.values()):
                if name_for(unchecked) != path.name:
                    raise damaged(path.parent, f"{path.name} fails its checksum")
                self._known[identity] = _Known(path, held)

    def write(self, folder: Path, tensors: Mapping[str, Tensor]) -> list[str]:
        """One file for each part of the method, so that states share those that did not change."""
        names = []
        for part in _parts(tensors):
            known = self._known.get(_identity(part))
            if known is None or not _is_in(known.path, folder):
                self.verify(part.values())
                known = self._known[_identity(part)] = _Known(_write(folder, part), part)
            names.append(known.path.name)
        return names

    def keep_only(self, states: Iterable[Mapping[str, Tensor]]) -> None:
        """Let go of every file that none of `states` has a tensor of."""
        wanted = {tensor.data_ptr() for state in states for tensor in state.values()} - {0}
        self._known = {
            identity: known
            for identity, known in self._known.items()
            if any(tensor.data_ptr() in wanted for tensor in known.tensors.values())
        }


def _is_in(path: Path, folder: Path) -> bool:
    return path.parent == folder and path.exists()


def _parts(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    parts: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        owner = name.split(".")[1] if name.count(".") > 1 else ""
        if ".backbone." in name and ".delta." not in name:  # Under a delta, it never changes.
            owner += ".backbone"
        parts.setdefault(name if is_archived(name) and tensor.numel() else owner, {})[name] = tensor
    return list(parts.values())


def _identity(tensors: Mapping[str, Tensor]) -> _Identity:
    return frozenset((name, t.data_ptr(), tuple(t.shape)) for name, t in tensors.items())


def _write(folder: Path, tensors: dict[str, Tensor]) -> Path:
    """Straight to the disk: as bytes, the tensors would be in memory three times over."""
    with scratch_beside(folder / "model.json") as scratch:
        # safetensors writes through a private file of its own, which a kill would leave behind.
        scratch.mkdir()
        partial = scratch / "tensors"
        # safetensors refuses one tensor under two names, as with DER's backbones on a frozen base.
        owners = {tensor.data_ptr(): name for name, tensor in tensors.items()}
        distinct = {n: t if owners[t.data_ptr()] == n else t.clone() for n, t in tensors.items()}
        try:
            save_file({name: tensor.contiguous() for name, tensor in distinct.items()}, partial)
        except SafetensorError as error:
            raise OSError(first_line(error)) from None
        with suppress(OSError):  # Some shares have no permissions.
            partial.chmod(scratch.stat().st_mode & 0o666)
        target = folder / name_for(partial)
        if not (target.exists() and name_for(target) == target.name):
            put_in_place(partial, target)
    return target
