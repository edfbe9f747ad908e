"""What the readers of folders and manifests give back."""

from dataclasses import dataclass

from sril.data.folders import Place
from sril.errors import SrilError


@dataclass(frozen=True)
class Listing:
    """Photo files with their labels as written, and how they were found."""

    photos: list[tuple[Place, str]]
    layout: str
    split: str | None = None
    warnings: tuple[str, ...] = ()
    """Shown only if this listing is the one that is used."""
    by_folder: bool = False
    """True if the labels are the names of folders."""


class NoLabelsError(SrilError):
    """The labels are not here, so another split or a label file further up may be tried."""
