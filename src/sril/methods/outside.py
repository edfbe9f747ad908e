"""Finding researchers' own methods and plug-ins, in files and in installed packages."""

import inspect
import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from sril.code_identity import objects_digest
from sril.data.images import key_of
from sril.errors import SrilError, listing
from sril.methods.base import Method
from sril.methods.method_files import MODULE_PREFIX, run_file
from sril.methods.plugin import Plugin

VARIABLE = "SRIL_METHODS"
ENTRY_POINTS = "sril.methods"
_source_hashes: dict[type, str] = {}
"""Of the classes from files, as those were when they were run."""


def name_of(kind: Any, given: str | None) -> str:
    if not (isinstance(kind, type) and issubclass(kind, Method | Plugin)):
        raise SrilError(f"{kind!r} is not a method class; see sril.extend")
    name = given or vars(kind).get("name") or kind.__name__.lower()
    if not re.fullmatch(r"\w[\w-]*", name):
        raise SrilError(f"a method's name is letters, digits and dashes, not {name!r}")
    return name


def installed() -> dict[str, Callable[[], Any]]:
    return {entry.name: entry.load for entry in entry_points(group=ENTRY_POINTS)}


def from_environment() -> list[tuple[type, str]]:
    files = filter(None, os.environ.get(VARIABLE, "").split(os.pathsep))
    return [from_file(Path(file).expanduser()) for file in files]


def from_file(path: Path) -> tuple[type, str]:
    """The method that a file defines, and its name: its class's `name`, or else the file's."""
    if not path.is_file():
        raise SrilError(f"the method file {path} does not exist")
    module, imports = run_file(path.resolve(), source := path.read_bytes())
    kind = _defined_in(module)
    _source_hashes[kind] = _joined_hashes(source, imports)
    return kind, name_of(kind, vars(kind).get("name") or path.stem)


def file_of(kind: type) -> str | None:
    """The file, if `from_file` found it."""
    loaded = kind.__module__.startswith(MODULE_PREFIX)
    return sys.modules[kind.__module__].__file__ if loaded else None


def source_hash(kind: type) -> str:
    """Changes with its code: a hash of its file, then in brackets one of all else that it uses."""
    if kind in _source_hashes:
        return _source_hashes[kind]
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    source = Path(file).read_bytes() if file and Path(file).is_file() else None
    packages = {
        base.__module__.partition(".")[0]
        for base in kind.__mro__
        if issubclass(base, Method | Plugin)
    }
    return _joined_hashes(source, objects_digest([kind], packages))


def _joined_hashes(source: bytes | None, others: str | None) -> str:
    return ("" if source is None else key_of(source).hex()[:6]) + (
        f"({others[:12]})" if others else ""
    )


def _defined_in(module: ModuleType) -> type:
    own = [
        kind
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if kind.__module__ == module.__name__ and issubclass(kind, Method | Plugin)
    ]
    finished = {kind for kind in own if not any(kind in other.__mro__[1:] for other in own)}
    if len(finished) != 1:
        found = listing(sorted(kind.__name__ for kind in finished)) or "none"
        raise SrilError(f"{module.__file__} must define one method or plug-in, and it has {found}")
    return finished.pop()
