"""A manifest's bytes as text, within the limits on its size."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from sril.data import folders
from sril.data.folders import Place
from sril.errors import SrilError

LARGEST_MANIFEST_BYTES = 2**29
WESTERN = "cp1252"
_READ = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", WESTERN)
# A few short names show that text is in one of these, but not reliably in which.
_REFUSED = ("cp1251", "cp932", "cp949", "gb18030", "big5")
_SAMPLE_CELLS = 5000
_SPARE_LINES = 1000


def open_bytes(file: Place) -> IO[bytes]:
    try:
        stream = file.open("rb") if isinstance(file, Path) else io.BytesIO(file.read_bytes())
    except (OSError, SrilError) as error:
        raise SrilError(f"{file} cannot be read: {getattr(error, 'strerror', error)}") from None
    if stream.seek(0, io.SEEK_END) > LARGEST_MANIFEST_BYTES:
        stream.close()
        raise SrilError(f"{file} is larger than {LARGEST_MANIFEST_BYTES // 2**20} MiB; split it")
    stream.seek(0)
    return stream


@contextmanager
def open_text(file: Place) -> Iterator[io.TextIOWrapper]:
    """The file's text, with every kind of line end read as a newline."""
    import chardet  # The small install, which reads no manifest, lacks it.

    refusal = SrilError(
        f"{file} is not text in the encoding UTF-8, UTF-16 or Windows-1252; save it as CSV UTF-8"
    )
    with open_bytes(file) as stream:
        sample = _sample(stream)
        found = chardet.detect(sample, include_encodings=_READ + _REFUSED, compat_names=False)
        if found["encoding"] not in _READ:
            raise refusal
        stream.seek(0)
        try:
            yield io.TextIOWrapper(stream, found["encoding"])
        except UnicodeError:
            raise refusal from None


def _sample(stream: IO[bytes]) -> bytes:
    """The distinct cells that are not ASCII: among thousands of paths, chardet would miss them.

    The same pass refuses a file of too many rows, before any of them is held in memory.
    """
    start = stream.read(2**16)
    stream.seek(0)
    lines = io.TextIOWrapper(stream, "latin-1")
    cells: dict[str, None] = {}
    for number, line in enumerate(filter(re.compile(r"\w").search, lines)):
        folders.require_few_enough(number - _SPARE_LINES)
        if not line.isascii() and len(cells) < _SAMPLE_CELLS:
            cells |= {cell: None for cell in re.split("[,;\t\n]", line) if not cell.isascii()}
    lines.detach()
    is_cut_mid_character = b"\0" in start  # UTF-16 has two bytes to a separator.
    return start if is_cut_mid_character else " ".join(cells).encode("latin-1")
