"""A folder for each class, which owns every photo below it."""

from collections import Counter

from sril.data.folders import Folder, Place, other_files_warning, require_few_enough, suffix_of
from sril.data.layouts import split_folders
from sril.data.layouts.request import Request, level_option
from sril.data.listing import Listing, NoLabelsError
from sril.errors import count, listing

_CVAT_UNLABELLED = "no_label"
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


def read(
    parents: list[Folder], request: Request, split: str | None, as_they_are: bool = False
) -> Listing:
    """The subfolders of `parents` are the classes. `as_they_are` leaves no folder out."""
    classes = [folder for parent in parents for folder in parent.photo_folders]
    warnings = list(_left_out(parents))
    if not as_they_are:
        for folder in [c for c in classes if c.name == _CVAT_UNLABELLED and not request.knows(c)]:
            classes.remove(folder)
            warnings.append(
                f"ignored {folder}, CVAT's folder of unlabelled photos; "
                f"if it is a class, add {level_option(folder.level)}"
            )
    if not classes:
        raise no_labels(parents[0])
    sources = {folder: folder for folder in classes}
    if not as_they_are and split is None and (inner := _splits_inside(classes, request)):
        sources, split = inner
    other_files = Counter(suffix_of(n) for p in parents for n in {*p.files} - {*p.photos})
    photos: list[tuple[Place, str]] = []
    for folder, source in sources.items():
        for photo in source.walk(other_files):
            photos.append((photo, folder.name))
            require_few_enough(len(photos))
    layout = f"class folders in {listing(map(str, parents), 3)}"
    return Listing(photos, layout, split, (*other_files_warning(other_files), *warnings), True)


def no_labels(folder: Folder) -> NoLabelsError:
    if folder.has_photos:
        override = f", or if it is a class, add {level_option(folder.level)}" * bool(folder.level)
        return NoLabelsError(
            f"{folder} holds photos but no class folders or label file; "
            f"put each class's photos in a folder named after it{override}"
        )
    if packed := [name for name in folder.files if suffix_of(name) in _ARCHIVE_SUFFIXES]:
        return NoLabelsError(f"{folder} holds no photos; unpack {listing(packed, 3)} first")
    return NoLabelsError(
        f"{folder} holds no photos; put each class's photos in a folder named after it"
    )


def _splits_inside(
    classes: list[Folder], request: Request
) -> tuple[dict[Folder, Folder], str] | None:
    """Each class's folder for the split, if every class is divided: `cat/train/`, `cat/test/`."""
    chosen = {}
    for folder in classes:
        splits = split_folders.find(folder, request)
        if folder.photos or len(splits) < len(folder.photo_folders):
            return None
        chosen[folder] = splits
    best = {f: split_folders.candidates(f, splits, request)[0] for f, splits in chosen.items()}
    return {folder: source for folder, (source, _) in best.items()}, best[classes[0]][1]


def _left_out(parents: list[Folder]) -> list[str]:
    above = dict.fromkeys(parents)
    for folder in parents if len(parents) > 1 else ():
        while folder.parent and folder.parent not in above:
            folder = folder.parent
            above[folder] = None
    warnings = []
    if loose := [folder for folder in above if folder.photos]:
        photos, where = sum(len(folder.photos) for folder in loose), listing(map(str, loose), 3)
        warnings.append(f"ignored {count(photos, 'photo')} in {where} outside any class folder")
    if empty := [f.name for parent in parents for f in parent.subfolders if not f.has_photos]:
        warnings.append(f"ignored folders without photos: {listing(empty)}")
    return warnings
