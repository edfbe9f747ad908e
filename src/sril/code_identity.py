"""Fingerprints of users' code, so that nothing computed by an earlier version is reused.

Code in files is known by its source and that of whatever it imports. A class that was handed over
as an object may have no file, or be older than its file, so it is known by what is in memory.
Installed libraries are not followed.
"""

import ast
import copyreg
import dis
import hashlib
import io
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from threading import Lock, RLock
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import uuid4

from sril import progress
from sril.errors import first_line

# These stay libraries even when they are installed from a checkout.
_LIBRARIES = {"sril", "numpy", "timm", "torch", "torchvision"}
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)
_WITHOUT_VALUE = (io.IOBase, type(Lock()), type(RLock()))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def files_digest(files: Iterable[Path]) -> str:
    """Of their names and contents, so that moving the whole folder changes nothing."""
    return digest(sorted((f.name, hashlib.sha256(f.read_bytes()).hexdigest()) for f in files))


@cache
def package_digest() -> str:
    """Of sril's own source."""
    return files_digest(Path(__file__).parent.rglob("*.py"))


def imported_files(names: Iterable[str]) -> dict[str, list[Path]]:
    """The files of the user's modules among `names`, and of all that those import. Runs none."""
    files: dict[str, list[Path]] = {}
    waiting = set(names)
    while waiting:
        name = waiting.pop()
        files[name] = sorted(_files_of(name))
        for file in files[name]:
            waiting |= imported_names(file.read_bytes()) - files.keys()
    return {name: found for name, found in files.items() if found}


@lru_cache(maxsize=1024)
def imported_names(source: bytes) -> frozenset[str]:
    """The top-level modules that the source imports anywhere, inside functions too."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError, ValueError:  # Importing it will say so, if it is ever imported.
        return frozenset()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
    return frozenset(name.partition(".")[0] for name in names)


def is_users(module_name: str | None) -> bool:
    """False for the standard library and for installed packages."""
    top = (module_name or "__main__").partition(".")[0]
    if top in _LIBRARIES or top == "__main__":
        return top == "__main__"
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return not _is_installed(file) if file else top not in sys.stdlib_module_names


def objects_digest(things: Iterable[Any], packages: Collection[str] = ()) -> str:
    """Of classes, functions and values, with all the user's code and data that they refer to.

    `packages` count as the user's even if they are installed. If something cannot be read, the
    result is unlike any other.
    """
    try:
        return _Reader(packages).read(list(things))
    except Exception as error:  # An object may refuse to be copied in any way it likes.
        cause = first_line(error)
        progress.warn(
            f"cannot tell if the method's code has changed, so nothing is reused: {cause}"
        )
        return uuid4().hex


def _files_of(name: str) -> list[Path]:
    if name in _LIBRARIES or name == "__main__":
        return []
    try:
        spec = find_spec(name)
    except ImportError, ValueError:
        return []
    if spec is None:
        return []
    if folders := spec.submodule_search_locations:
        return [f for each in folders if not _is_installed(each) for f in Path(each).rglob("*.py")]
    is_source = spec.has_location and spec.origin and not _is_installed(spec.origin)
    return [Path(str(spec.origin))] if is_source else []


@cache
def _is_installed(file: str) -> bool:
    places = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    # On Windows the list also holds the environment's root, where users may keep projects.
    roots = [Path(place).resolve() for place in places if place != sys.prefix]
    return any(map(Path(file).resolve().is_relative_to, roots))


class _Reader:
    """Describes an object in the same words in every process, which a pickle does not."""

    def __init__(self, packages: Collection[str]) -> None:
        self._packages = set(packages) - _LIBRARIES
        # Each object is held, so that no later one takes its id.
        self._known: dict[int, tuple[Any, str]] = {}

    def read(self, thing: Any) -> str:
        if type(thing) in _PLAIN:
            return repr(thing)
        if id(thing) not in self._known:
            self._known[id(thing)] = thing, "itself"
            parts = [self.read(part) for part in self._parts(thing)]
            self._known[id(thing)] = thing, digest(type(thing).__name__, parts)
        return self._known[id(thing)][1]

    def _is_users(self, module: str | None) -> bool:
        return is_users(module) or str(module).partition(".")[0] in self._packages

    def _parts(self, thing: Any) -> Iterable[Any]:
        if type(thing) in (list, tuple):
            return thing
        if type(thing) is dict:
            return thing.items()
        if isinstance(thing, set | frozenset):
            return sorted(map(self.read, thing))
        if isinstance(thing, ModuleType):
            return _members(thing) if self._is_users(thing.__name__) else [thing.__name__]
        if isinstance(thing, type):
            return self._class_parts(thing)
        if isinstance(thing, FunctionType):
            return self._function_parts(thing)
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames
        if isinstance(thing, MethodType):
            is_users_object = self._is_users(type(thing.__self__).__module__)
            return thing.__func__, thing.__self__ if is_users_object else None
        if isinstance(thing, property):
            return thing.fget, thing.fset
        if isinstance(thing, cached_property):
            return [thing.func]
        if isinstance(thing, _WITHOUT_VALUE):
            return []
        return _value_parts(thing)

    def _class_parts(self, kind: type) -> list[Any]:
        # A class that `exec` made may not name its module, but its functions do.
        functions = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
        modules = [kind.__module__, *(each.__module__ for each in functions)]
        members = _members(kind) if any(map(self._is_users, modules)) else [kind.__module__]
        return [kind.__qualname__, kind.__bases__, members]

    def _function_parts(self, function: FunctionType) -> list[Any]:
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        if not self._is_users(function.__globals__.get("__name__")):
            # A library's decorator may hold a user's function.
            inner = [each for each in captured if isinstance(each, (FunctionType, *_PLAIN))]
            return [function.__module__, function.__qualname__, inner]
        used = sorted(_names_in(function.__code__, "LOAD_GLOBAL", "LOAD_NAME"))
        values = {name: function.__globals__[name] for name in used if name in function.__globals__}
        imports = {name.partition(".")[0] for name in _names_in(function.__code__, "IMPORT_NAME")}
        imported = files_digest(chain(*imported_files(imports - {""}).values()))
        defaults = function.__defaults__, function.__kwdefaults__
        return [function.__code__, defaults, captured, values, imported]


def _members(owner: type | ModuleType) -> list[tuple[str, Any]]:
    """Without the records that Python, abc and pydantic keep there, which change with use."""
    return [
        (name, member)
        for name, member in sorted(vars(owner).items())
        if not name.startswith(("__", "_abc_"))
        # The function that Python makes of the annotations holds all those records.
        or (isinstance(member, FunctionType) and not name.startswith("__annotate"))
    ]


def _names_in(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant, *operations)


def _value_parts(thing: Any) -> list[Any]:
    if hasattr(type(thing), "untyped_storage"):  # A tensor, whose pickle holds an address.
        values = thing.detach().cpu().double().numpy().tobytes()
        return [str(thing.dtype), tuple(thing.shape), hashlib.sha256(values).digest()]
    if isinstance(thing, staticmethod | classmethod) or hasattr(type(thing), "cache_info"):
        return [thing.__wrapped__]
    reduce = copyreg.dispatch_table.get(type(thing))
    recipe = reduce(thing) if reduce else thing.__reduce_ex__(4)
    if isinstance(recipe, str):
        return [recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]
