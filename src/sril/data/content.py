"""The bytes of a photo file, wherever it is kept. Errors leave the photo's name to the caller."""

from pathlib import Path
from threading import Lock
from typing import Any

from sril.errors import SrilError, first_line

LARGEST_FILE_BYTES = 2**30
_TOO_LARGE = f"is larger than {LARGEST_FILE_BYTES // 2**30} GiB; shrink it"
# Open files may share one position, as the members of a tar archive do.
_reading_open_file = Lock()


def is_encoded(source: Any) -> bool:
    """True for a path, an archive's member (it has `read_bytes`), an open file, or bytes."""
    is_bytes = isinstance(source, bytes | bytearray | memoryview)
    return is_bytes or hasattr(source, "read_bytes") or hasattr(source, "read")


def read_encoded(source: Any) -> bytes:
    """The whole of a source for which `is_encoded` holds."""
    try:
        if isinstance(source, Path):
            content = _read_path(source)
        elif hasattr(source, "read_bytes"):
            content = source.read_bytes()
        elif hasattr(source, "read"):
            content = _read_open_file(source)
        else:
            content = bytes(source)
    except SrilError:
        raise
    except Exception as error:  # Archives and streams each fail in their own way.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise SrilError(f"cannot be read: {cause}") from None
    if len(content) > LARGEST_FILE_BYTES:
        raise SrilError(_TOO_LARGE)
    return content


def _read_path(path: Path) -> bytes:
    if not path.is_file():
        raise SrilError("is not a file" if path.exists() else "does not exist")
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise SrilError(_TOO_LARGE)
    return path.read_bytes()


def _read_open_file(file: Any) -> bytes:
    """From the start, as Pillow reads it: a buffer that was just written to stands at its end."""
    content = bytearray()
    with _reading_open_file:
        if isinstance(file.read(0), str):
            raise SrilError("is open as text; open it with 'rb'")
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        while len(content) <= LARGEST_FILE_BYTES and (block := file.read(2**20)):
            content += block
    return bytes(content)
