"""Finding photos, and their classes, in folders as people really keep them."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from sril import progress
from sril.data.decode import PHOTO_SUFFIXES
from sril.data.names import class_name
from sril.errors import SrilError, count

MOST_PHOTOS = 2_000_000
Split = Literal["train", "test"]
SPLIT_NAMES: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}


def is_photo(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in PHOTO_SUFFIXES  # noqa: PTH122 (4x as fast)


def require_few_enough(photos: int) -> None:
    if photos > MOST_PHOTOS:
        raise SrilError(f"there are more than {MOST_PHOTOS:,} photos; give them in parts")


def photos_under(folder: Path) -> list[Path]:
    """Every photo at any depth, in name order. Says how many other files it passed over."""
    passed_over: Counter[str] = Counter()
    photos = list(islice(_walk(folder, (), passed_over), MOST_PHOTOS + 1))
    require_few_enough(len(photos))
    if passed_over:
        kinds = ", ".join(kind or "no extension" for kind, _ in passed_over.most_common(5))
        progress.warn(f"ignored {count(passed_over.total(), 'file')} of other types ({kinds})")
    return photos


def labelled_photos(
    folder: Path, split: Split, known_classes: Collection[str] = ()
) -> list[tuple[Path, str]]:
    """Each photo with the name of its class folder."""
    root = class_root(folder, split, known_classes)
    depth = len(root.parts)
    photos = photos_under(root)
    labelled = [(path, path.parts[depth]) for path in photos if len(path.parts) > depth + 1]
    if not labelled:
        problem = "holds photos but no class folders" if photos else "holds no photos"
        raise SrilError(f"{root} {problem}; put each class's photos in a folder named after it")
    if loose := len(photos) - len(labelled):
        progress.warn(f"ignored {count(loose, 'photo')} in {root} outside any class folder")
    found = {name for _, name in labelled}
    if empty := [
        entry.name for entry in _entries(root) if entry.is_dir() and entry.name not in found
    ]:
        progress.warn(f"ignored folders without photos: {', '.join(empty)}")
    return labelled


def class_root(folder: Path, split: Split, known_classes: Collection[str] = ()) -> Path:
    """The folder whose subfolders are the classes: past any wrapping, and inside the split."""
    children = _folders_with_photos(folder)
    by_name = {child.name.casefold(): child for child in children}
    splits = {
        kind: [by_name[name] for name in names if name in by_name]
        for kind, names in SPLIT_NAMES.items()
    }
    # A class may be called "train", so a split is known by its partner and by its own subfolders.
    if all(splits.values()) and _folders_with_photos(splits["train"][0]):
        return class_root(splits[split][0], split, known_classes)
    if len(children) != 1 or class_name(children[0].name) in known_classes:
        return folder
    only = children[0]
    inner = _folders_with_photos(only)
    if not any(is_photo(entry.name) and not entry.is_dir() for entry in _entries(only)):
        return class_root(only, split, known_classes)
    if len(inner) > 1:
        raise SrilError(
            f"{only} holds both photos and folders of photos, so it may be one class or several; "
            "give that folder itself if its subfolders are the classes, or else flatten it"
        )
    return folder


def _folders_with_photos(folder: Path) -> list[Path]:
    children = [Path(entry) for entry in _entries(folder) if entry.is_dir()]
    inside = (folder.resolve(),)
    return [child for child in children if next(_walk(child, inside, Counter()), None)]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name.casefold() not in _CLUTTER]
    return sorted(visible, key=lambda entry: entry.name)


def _walk(folder: Path, ancestors: tuple[Path, ...], passed_over: Counter[str]) -> Iterator[Path]:
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):  # A link that leads back up.
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*ancestors, real), passed_over)
        elif is_photo(entry.name):
            yield folder / entry.name
        else:
            passed_over[Path(entry.name).suffix.lower()] += 1
