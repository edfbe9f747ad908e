"""Where a photo's file is, as text that a model can record and open again."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from sril.data.archives import Member, is_zip, open_zip


def recorded_path(source: Any) -> str | None:
    """The absolute path, through the zip if there is one. None for a photo that is no file."""
    if isinstance(source, Member):
        return str(Path(recorded_path(source.archive.path) or "", *source.inside))
    # Not `resolve`: a link's own name is the one that its user knows.
    return os.path.abspath(source) if isinstance(source, Path) else None  # noqa: PTH100


def path_opener() -> Callable[[str], Path | Member]:
    """A function from a recorded path to a source to decode. It opens each zip once."""
    opened = cache(open_zip)

    def source_at(recorded: str) -> Path | Member:
        path = Path(recorded)
        for archive in filter(is_zip, path.parents):
            return Member(opened(archive).archive, path.relative_to(archive).parts)
        return path

    return source_at
