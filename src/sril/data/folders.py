"""A folder of photos, on disk or in a zip, without the clutter that systems leave in it."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from sril import progress
from sril.data.archives import Member
from sril.data.decode import PHOTO_SUFFIXES
from sril.errors import SrilError, count

MOST_PHOTOS = 2_000_000
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}

Place = Path | Member
"""Where a file or folder is: on disk, or in a zip."""


def stem_of(name: str) -> str:
    return os.path.splitext(name)[0]  # noqa: PTH122 (4x as fast)


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122


def is_photo(name: str) -> bool:
    return suffix_of(name) in PHOTO_SUFFIXES


def require_few_enough(photos: int) -> None:
    if photos > MOST_PHOTOS:
        raise SrilError(f"there are more than {MOST_PHOTOS:,} photos; give them in parts")


class Folder:
    """Lists itself once, when first asked. Everything comes in name order."""

    def __init__(self, place: Place, parent: Folder | None = None) -> None:
        self.place, self.name, self.parent = place, place.name, parent
        self.level: int = parent.level + 1 if parent else 0
        """0 for the folder that the user gave, 1 for its subfolders, and so on."""

    def __str__(self) -> str:
        return str(self.place)

    @cached_property
    def files(self) -> list[str]:
        return [name for name, is_folder in self._entries if not is_folder]

    @cached_property
    def photos(self) -> list[str]:
        """The names of the photos directly inside."""
        return list(filter(is_photo, self.files))

    @cached_property
    def subfolders(self) -> list[Folder]:
        return [Folder(self.place / name, self) for name, is_folder in self._entries if is_folder]

    @cached_property
    def photo_folders(self) -> list[Folder]:
        """The subfolders that hold a photo, at any depth."""
        return [folder for folder in self.subfolders if folder.has_photos]

    @cached_property
    def has_photos(self) -> bool:
        return any(map(is_photo, self.files)) or any(f.has_photos for f in self.subfolders)

    def walk(self, other_files: Counter[str]) -> Iterator[Place]:
        """Every photo at any depth. Counts the other files in `other_files`, by suffix."""
        subfolders = iter(self.subfolders)
        for name, is_folder in self._entries:
            if is_folder:
                yield from next(subfolders).walk(other_files)
            elif is_photo(name):
                yield self.place / name
            else:
                other_files[suffix_of(name)] += 1

    @cached_property
    def _entries(self) -> list[tuple[str, bool]]:
        if isinstance(self.place, Member):
            entries = self.place.entries()
        else:
            entries = [] if self._leads_back_up() else _scan(self.place)
        return sorted(e for e in entries if e[0][0] != "." and e[0].casefold() not in _CLUTTER)

    def _leads_back_up(self) -> bool:
        """True for a link to a folder above, which would be walked for ever."""
        if not isinstance(self.place, Path) or not self.place.is_symlink():
            return False
        target, above = self.place.resolve(), self.parent
        while above and not Path(str(above)).resolve().is_relative_to(target):
            above = above.parent
        return above is not None


def photos_under(place: Place) -> list[Place]:
    """Every photo at any depth, in name order. Says how many other files it passed over."""
    other_files: Counter[str] = Counter()
    photos = list(islice(Folder(place).walk(other_files), MOST_PHOTOS + 1))
    require_few_enough(len(photos))
    for warning in other_files_warning(other_files):
        progress.warn(warning)
    return photos


def other_files_warning(by_suffix: Counter[str]) -> Iterable[str]:
    if by_suffix:
        kinds = ", ".join(suffix or "no extension" for suffix, _ in by_suffix.most_common(5))
        yield f"ignored {count(by_suffix.total(), 'file')} of other types ({kinds})"


def _scan(path: Path) -> list[tuple[str, bool]]:
    try:
        with os.scandir(path) as entries:
            return [(entry.name, _is_folder(entry)) for entry in entries]
    except OSError as error:
        raise SrilError(f"{path} cannot be read: {error.strerror}") from None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself. If it is named like a photo, decoding reports it.
        return False
