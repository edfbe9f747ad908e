"""The folder inside a model folder where `sril serve --teach` keeps uploaded photos.

Each file is named after its photo's key, in hexadecimal, so the folder needs no index.
"""

import re
from collections.abc import Container, Iterator
from pathlib import Path

UPLOADS = "sril-uploads"
CONFIRMED = ".confirmed"
"""The suffix of a file that holds no photo, but the label that somebody confirmed for it."""
_NAME = re.compile(r"((?:[0-9a-f]{2}){8,})\.[a-z0-9]+")


def uploaded_photos(model: Path) -> dict[bytes, Path]:
    return {key: file for key, file in _files(model) if file.suffix != CONFIRMED}


def remove_uploads(model: Path, keys: Container[bytes]) -> None:
    """Delete all that the folder holds about these photos."""
    for key, file in list(_files(model)):
        if key in keys:
            file.unlink(missing_ok=True)


def _files(model: Path) -> Iterator[tuple[bytes, Path]]:
    for file in (model / UPLOADS).glob("*"):
        if match := _NAME.fullmatch(file.name):
            yield bytes.fromhex(match[1]), file
