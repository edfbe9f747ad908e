"""Graphs that were built for ONNX Runtime, kept so that the next process starts sooner.

A file is named after its key and its checksum. Any of them can be deleted at any time, and a cache
that cannot be written only costs time.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sril.files import cache_folder, remove_abandoned, write_bytes

MOST_BYTES = 2**29


def cached_graph(key: str, build: Callable[[], bytes]) -> bytes:
    with suppress(OSError):
        for path in cache_folder("graphs").glob(f"{key}-*.onnx"):
            if path.name == _name(key, graph := path.read_bytes()):
                with suppress(OSError):
                    path.touch()
                return graph
    graph = build()
    with suppress(OSError):
        if len(graph) <= MOST_BYTES:
            path = cache_folder("graphs") / _name(key, graph)
            remove_abandoned(path)
            write_bytes(path, graph)
            _delete_least_recently_used(path.parent)
    return graph


def _name(key: str, graph: bytes) -> str:
    return f"{key}-{zlib.crc32(graph):08x}.onnx"


def _delete_least_recently_used(folder: Path) -> None:
    total = 0
    for path in sorted(folder.glob("*.onnx"), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
