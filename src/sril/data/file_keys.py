"""The keys of very many photo files, remembered so that each file is read for its key once."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sril import progress
from sril.data.content import read_encoded
from sril.data.images import KEY_BYTES, key_of
from sril.data.loading import decoding_pool
from sril.errors import SrilError
from sril.files import cache_folder, write_bytes

# Some file systems keep times to 2 seconds, so a file this young may change again unnoticed.
_SETTLED_AFTER_SECONDS = 3


def keys_of_files(groups: Sequence[Sequence[Any]]) -> np.ndarray:
    """(files, KEY_BYTES), in order. A group is read again when any file in it has changed."""
    keys = []
    with decoding_pool() as pool, progress.bar("Identifying photos", sum(map(len, groups))) as done:
        for files in groups:
            remembered = _cache_file(files)
            content = remembered.read_bytes() if remembered and remembered.exists() else b""
            if len(content) != KEY_BYTES * len(files):
                content = b"".join(pool.map(_key, files))
                if remembered:
                    write_bytes(remembered, content)
            keys.append(content)
            done(len(files))
    return np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_BYTES).copy()


def _key(file: Any) -> bytes:
    try:
        return key_of(read_encoded(file))
    except SrilError as error:
        raise SrilError(f"{file} {error}; mend or remove it") from None


def _cache_file(files: Sequence[Any]) -> Path | None:
    """Named after the files' places, sizes and times. None if those cannot vouch for them."""
    if not all(isinstance(file, Path) for file in files):
        return None
    try:
        found = [(str(file.absolute()), file.stat()) for file in files]
    except OSError:
        return None
    newest = max((max(stat.st_mtime, stat.st_ctime) for _, stat in found), default=0)
    if time.time() - newest < _SETTLED_AFTER_SECONDS:
        return None
    stamps = [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in found]
    return cache_folder("photo-keys") / key_of(ascii(stamps).encode()).hex()
