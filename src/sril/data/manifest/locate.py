"""Finding the photos that a manifest names, which are often not where its paths start."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from sril.data.folders import Folder, Place, stem_of
from sril.data.splits import kind_of, split_name
from sril.errors import SrilError

_DEEPEST_SEARCH = 4
_MOST_FOLDERS_SEARCHED = 20_000
_Names = tuple[str, ...]
_Found = dict[_Names, Place]


def locate(manifest: Place, typed: list[str], hint: str) -> list[Place]:
    """The place of each path. One that is not found keeps its spelling, for decoding to report.

    Paths start at the manifest's folder. Only if none is found there are they sought elsewhere,
    so that a missing photo is not replaced by a namesake. Where several folders would do,
    `hint`, such as "train", chooses among them.
    """
    start = manifest.parent
    exact = {path: place for path in set(typed) if (place := _on_disk(start, path))}
    names = {path: _names_in(path) for path in typed if path not in exact}
    wanted = set(names.values()) - {()}
    finder, top = _Finder(), Folder(start)
    found = finder.under(top, wanted) if wanted else {}
    if wanted and not (exact or found):
        found = _further_up(finder, top, wanted) or _further_down(finder, top, wanted, hint)
    return [exact.get(path) or found.get(names[path]) or start / path for path in typed]


def _on_disk(start: Place, typed: str) -> Path | None:
    """A manifest in a zip names only what the zip holds."""
    if not isinstance(start, Path):
        return None
    slashed = typed.replace("\\", "/")
    accented = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    for spelling in dict.fromkeys((typed, *accented)):
        # Faster than Path.is_file, and false for a name that is too long.
        if os.path.isfile(os.path.join(start, spelling)):  # noqa: PTH113, PTH118
            return start / spelling
    return None


def _names_in(typed: str) -> _Names:
    """Label Studio lists the addresses at which it serves the photos."""
    if match := re.search(r"/data/(?:local-files/\?d=|upload/(?:\d+/)?)(.+)", typed):
        typed = unquote(match[1])
    return tuple(_key(name) for name in re.split(r"[/\\]", typed) if name not in ("", "."))


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _Finder:
    """Looks names up as Windows does, whatever their case, and photos also without their suffix."""

    def __init__(self) -> None:
        self.subfolders, self.photos = cache(self._subfolders), cache(self._photos)

    def under(self, folder: Folder, wanted: set[_Names]) -> _Found:
        return {names: place for names in wanted if (place := self.find(folder, names))}

    def find(self, folder: Folder, names: _Names) -> Place | None:
        for name in names[:-1]:
            if name not in self.subfolders(folder):
                return None
            folder = self.subfolders(folder)[name]
        files = self.photos(folder).get(names[-1], [])
        if len(files) > 1:
            raise SrilError(f"{folder} has both {files[0]} and {files[1]}; list the full name")
        return folder.place / files[0] if files else None

    def _subfolders(self, folder: Folder) -> dict[str, Folder]:
        return {_key(each.name): each for each in folder.subfolders} if _readable(folder) else {}

    def _photos(self, folder: Folder) -> dict[str, list[str]]:
        files: dict[str, list[str]] = {}
        for name in folder.photos if _readable(folder) else ():
            for spelling in (name, stem_of(name)):
                files.setdefault(_key(spelling), []).append(name)
        return files


def _readable(folder: Folder) -> bool:
    try:
        return folder.files is not None
    except SrilError:
        return False


def _further_up(finder: _Finder, top: Folder, wanted: set[_Names]) -> _Found:
    """Paths that were written on another machine, or that start in the folder above."""
    for cut in range(1, min(map(len, wanted))):
        if len({names[:cut] for names in wanted}) > 1:
            break
        if found := {names: place for names in wanted if (place := finder.find(top, names[cut:]))}:
            return found
    above = top.place.absolute().parent if isinstance(top.place, Path) else top.place.parent
    return finder.under(Folder(above), {names for names in wanted if len(names) > 1})


def _further_down(finder: _Finder, top: Folder, wanted: set[_Names], hint: str) -> _Found:
    """Paths that start in a subfolder, such as `train/`, or in several, if no name is in two."""
    by_first_name: dict[str, set[_Names]] = {}
    for names in wanted:
        by_first_name.setdefault(names[0], set()).add(names)
    matches: dict[Folder, _Found] = {}
    for folder in islice(_folders_below(finder, top), _MOST_FOLDERS_SEARCHED):
        here = by_first_name.keys() & {*finder.photos(folder), *finder.subfolders(folder)}
        if found := finder.under(folder, {n for first in here for n in by_first_name[first]}):
            matches[folder] = found
    if kind_of(hint) == "train":  # Test photos often have the same names: 0.jpg, 1.jpg, ...
        matches = {
            f: found for f, found in matches.items() if _closeness(f, hint) >= _closeness(f, "test")
        }
    if closest := max((_closeness(folder, hint) for folder in matches), default=0):
        matches = {f: found for f, found in matches.items() if _closeness(f, hint) == closest}
    joined = {names: place for found in matches.values() for names, place in found.items()}
    complete = [found for found in matches.values() if len(found) == len(joined)]
    if len(complete) == 1:
        return complete[0]
    for found in matches.values():
        for names in sorted(names for names in found if found[names] != joined[names])[:1]:
            raise SrilError(
                f"{'/'.join(names)} may be {found[names]} or {joined[names]}; "
                "list each photo's path from the manifest's folder"
            )
    return joined


def _folders_below(finder: _Finder, top: Folder) -> Iterator[Folder]:
    level = [top]
    for _ in range(_DEEPEST_SEARCH):
        level = [each for folder in level for each in finder.subfolders(folder).values()]
        yield from level


def _closeness(folder: Folder, hint: str) -> int:
    """2 inside a folder that is named as `hint` is, and 1 inside one of the same kind of split."""
    if folder.parent is None:
        return 0
    ours, theirs = split_name(folder.name), split_name(hint)
    is_namesake = _key(folder.name) == _key(hint) or (ours and theirs and ours.word == theirs.word)
    is_same_kind = kind_of(hint) is not None and kind_of(hint) == kind_of(folder.name)
    return max(2 if is_namesake else int(is_same_kind), _closeness(folder.parent, hint))
