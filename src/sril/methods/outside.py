"""Finding researchers' own methods and plug-ins, in files and in installed packages."""

import inspect
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

from sril.data.images import key_of
from sril.errors import SrilError, listing
from sril.methods.base import Method
from sril.methods.plugins.base import Plugin

VARIABLE = "SRIL_METHODS"
ENTRY_POINTS = "sril.methods"
_MODULE_PREFIX = "sril_method_"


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
    kind = _run(path.resolve(), path.read_bytes())
    return kind, name_of(kind, vars(kind).get("name") or path.stem)


def file_of(kind: type) -> str | None:
    """The file, if `from_file` found it."""
    loaded = kind.__module__.startswith(_MODULE_PREFIX)
    return sys.modules[kind.__module__].__file__ if loaded else None


def source_hash(kind: type) -> str:
    """Of the file that defines it. A notebook has none."""
    file = getattr(sys.modules[kind.__module__], "__file__", None)
    return key_of(Path(file).read_bytes()).hex()[:6] if file and Path(file).is_file() else ""


@cache
def _run(path: Path, source: bytes) -> type:
    # An edited file is another module, so that it reuses no step compiled before the edit.
    spec = spec_from_loader(f"{_MODULE_PREFIX}{key_of(bytes(path) + source).hex()}", None)
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    own = [
        kind
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if kind.__module__ == spec.name and issubclass(kind, Method | Plugin)
    ]
    finished = {kind for kind in own if not any(kind in other.__mro__[1:] for other in own)}
    if len(finished) != 1:
        found = listing(sorted(kind.__name__ for kind in finished)) or "none"
        raise SrilError(f"{path} must define one method or plug-in, and it has {found}")
    return finished.pop()
