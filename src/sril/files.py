"""Where files go, and how they are written so that a kill leaves no half of one."""

import json
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from platformdirs import user_cache_path

PARTIAL_SUFFIX = ".sril-partial"
_SECONDS_UNTIL_STALE = 3600


def cache_folder(name: str) -> Path:
    """A folder in the user's cache, which `SRIL_CACHE` relocates."""
    folder = Path(os.environ.get("SRIL_CACHE") or user_cache_path("sril")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A path that is gone afterwards. Errors name `path`."""
    partial = path.with_name(f"{_scratch_prefix(path)}{uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        remove(partial)


def remove_abandoned(path: Path) -> None:
    """Delete what killed writers left beside `path`: any of its own, and stale ones of others."""
    for partial in path.parent.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(OSError):  # Its writer has just finished, or it is another user's.
            is_stale = time.time() - partial.stat().st_mtime > _SECONDS_UNTIL_STALE
            if is_stale or partial.name.startswith(_scratch_prefix(path)):
                remove(partial)


def _scratch_prefix(path: Path) -> str:
    """A checksum of the name, which itself may be too long to add to."""
    return f".{zlib.crc32(os.fsencode(path.name)):08x}-"


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def put_in_place(partial: Path, path: Path) -> None:
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is complete and on disk."""
    with scratch_beside(path) as partial:
        yield partial
        put_in_place(partial, path)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json.dumps(content, indent=1, allow_nan=False).encode())
