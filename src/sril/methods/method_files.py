"""Running a method's file as Python runs a script, so that it can import the files beside it.

One process may run many such files, and the same file again after an edit. Each must get its own
modules, as they are on disk now.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path
from threading import RLock
from types import ModuleType

from sril.code_identity import digest, files_digest, imported_files, imported_names

MODULE_PREFIX = "sril_method_"
_running = RLock()
_added_to_path: list[str] = []
_imported: dict[str, tuple[list[Path], str]] = {}
"""The users' top-level modules that method files import: each one's files and their digest."""


def run_file(path: Path, source: bytes) -> tuple[ModuleType, str | None]:
    """The file's module, and a digest of the user's files that it imports, if there are any."""
    with _running, _first_on_path(str(path.parent)):
        for name, (files, _) in list(_imported.items()):
            if _is_shadowed(name, files, path.parent):
                _unload(name, files)
        by_module = imported_files(imported_names(source))
        versions = {name: (files, files_digest(files)) for name, files in by_module.items()}
        if any(_imported.get(name) != version for name, version in versions.items()):
            # All of them, since an unchanged module may hold parts of a changed one.
            for name, files in by_module.items():
                _unload(name, files)
            _imported.update(versions)
        imports = digest(sorted(each for _, each in versions.values())) if versions else None
        # An edited file is another module, so that it reuses no step compiled before the edit.
        name = f"{MODULE_PREFIX}{digest(path, source, imports)[:32]}"
        if name not in sys.modules:
            _execute(name, path, source)
        return sys.modules[name], imports


def _execute(name: str, path: Path, source: bytes) -> None:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise


@contextmanager
def _first_on_path(folder: str) -> Iterator[None]:
    """Afterwards the folder stays behind the libraries, for imports inside functions."""
    sys.path.insert(0, folder)
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)
        if folder not in sys.path or folder in _added_to_path:
            _added_to_path[:] = [folder, *(other for other in _added_to_path if other != folder)]
            sys.path[:] = [*(p for p in sys.path if p not in _added_to_path), *_added_to_path]


def _is_shadowed(name: str, files: list[Path], folder: Path) -> bool:
    """Whether the folder has a module of this name, other than the one made of `files`."""
    own = [file for file in files if file == folder / f"{name}.py" or folder / name in file.parents]
    return not own and PathFinder.find_spec(name, [str(folder)]) is not None


def _unload(name: str, files: list[Path]) -> None:
    _imported.pop(name, None)
    for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
        del sys.modules[loaded]
    for file in files:
        # Python takes a file for unchanged if its size and its time, to the second, are.
        with suppress(OSError):
            Path(cache_from_source(str(file))).unlink()
