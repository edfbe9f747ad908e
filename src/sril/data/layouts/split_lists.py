"""Text files that divide one set of class folders into splits, as CUB's and Food-101's do."""

from dataclasses import replace

from sril.data.folders import Folder, Place, is_photo, stem_of, suffix_of
from sril.data.layouts.request import Request
from sril.data.listing import Listing
from sril.data.manifest.rows import read_rows
from sril.data.manifest.text import open_text
from sril.data.splits import are_all_splits, choices, describe_split, kind_of
from sril.errors import SrilError, count

_CUB_PATHS, _CUB_SPLITS = "images.txt", "train_test_split.txt"
_Lists = dict[str, set[tuple[str, ...]]]
"""For each split, the last folder and the stem of each of its photos."""


def apply_split_lists(folder: Folder, found: Listing, request: Request) -> Listing:
    """Training takes every photo that no held-out list names, so new photos need no listing."""
    if found.split or not (lists := _cub_lists(folder) or _named_lists(folder)):
        return found
    keys = [_key(f"{photo.parent.name}/{photo.name}") for photo, _ in found.photos]
    held_out = {key for name in lists if kind_of(name) == "test" for key in lists[name]}
    if held_out.isdisjoint(keys) or not (names := choices(lists, request.split, folder)):
        return found
    wanted = {*keys} - held_out if request.split == "train" else lists[names[0]]
    photos = [photo for photo, key in zip(found.photos, keys, strict=True) if key in wanted]
    left_out = count(len(found.photos) - len(photos), "photo")
    return replace(found, photos=photos, split=f"{describe_split(names[0], lists)} ({left_out})")


def _key(path: str) -> tuple[str, ...]:
    return tuple((stem_of(path) if is_photo(path) else path).replace("\\", "/").split("/")[-2:])


def _cub_lists(folder: Folder) -> _Lists:
    """`images.txt` gives each id's path, and `train_test_split.txt` 1 for training or 0."""
    files = {name.casefold(): folder.place / name for name in folder.files}
    if _CUB_SPLITS not in files:
        return {}
    paths = _by_id(files[_CUB_PATHS]) if _CUB_PATHS in files else {}
    flags = _by_id(files[_CUB_SPLITS])
    if not paths or flags.keys() - paths.keys():
        raise SrilError(
            f"{files[_CUB_SPLITS]} needs {_CUB_PATHS} beside it, with each photo's number and "
            "path; to use every photo, move it out of the folder"
        )
    lists: _Lists = {"train": set(), "test": set()}
    for number, path in paths.items():
        if flags.get(number) not in ("0", "1"):
            raise SrilError(f"{files[_CUB_SPLITS]} needs a 0 or a 1 for the photo {number}")
        lists["train" if flags[number] == "1" else "test"].add(_key(path))
    return lists


def _by_id(file: Place) -> dict[str, str]:
    with open_text(file) as text:
        rows = [line.split(maxsplit=1) for line in text]
    return {row[0]: row[1].strip() for row in rows if len(row) == 2}


def _named_lists(folder: Folder) -> _Lists:
    """`train.txt` and `test.txt`, here or in `meta/`, with a photo first in each line."""
    for place in (folder, *(each for each in folder.subfolders if each.name == "meta")):
        files = {stem_of(name): name for name in place.files if suffix_of(name) == ".txt"}
        files = {stem: name for stem, name in files.items() if kind_of(stem)}
        if are_all_splits(files):
            return {stem: _listed_in(place.place / name) for stem, name in files.items()}
    return {}


def _listed_in(file: Place) -> set[tuple[str, ...]]:
    rows, _ = read_rows(file)
    return {_key(path) for row in rows for path in (row.cells[0], " ".join(row.cells))}
