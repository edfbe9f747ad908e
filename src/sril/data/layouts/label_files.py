"""A manifest that lies in the folder: `_classes.csv`, `metadata.jsonl`, `train.csv` and so on."""

from dataclasses import replace

from sril.data.folders import Folder, Place, stem_of, suffix_of
from sril.data.layouts import split_folders
from sril.data.layouts.request import Request, level_option
from sril.data.listing import Listing, NoLabelsError
from sril.data.manifest import MANIFEST_SUFFIXES, read_manifest
from sril.data.splits import choices, describe_split, kind_of, split_name, words_in
from sril.errors import SrilError, listing

_LABEL_WORDS = {"label", "labels", "annotations", "manifest"}
_TABLE_WORDS = {*_LABEL_WORDS, "metadata", "classes"}
_OUTPUT_WORDS = {"submission", "prediction", "predictions"}
_BOXES = "_annotations"  # Roboflow's name for a file of bounding boxes.


def read(folder: Folder, request: Request) -> Listing | None:
    """For a folder whose photos have no class folders. Any table in it may hold their labels."""
    return _read_one_of(_tables(folder), folder, request)


def read_if_named_so(folder: Folder, request: Request) -> Listing | None:
    """For photos that may be one class. Only a file that is named as label files are counts."""
    try:
        return _read_one_of(_named_tables(folder), folder, request)
    except NoLabelsError:
        return None


def reconcile(folder: Folder, by_folder: Listing, request: Request) -> Listing:
    """Refuses class folders that a label file contradicts, and follows the file's split column."""
    for place in (folder, *folder.photo_folders):
        try:
            by_file = _read_one_of(_named_tables(place), place, request)
        except NoLabelsError:  # Such as a table of captions, or of class names.
            continue
        except SrilError as error:
            warning = f"used the class folders alone, since {error}"
            by_folder = replace(by_folder, warnings=(*by_folder.warnings, warning))
            continue
        if by_file is None:
            continue
        in_file = dict(by_file.photos)
        pairs = {(name, in_file[photo]) for photo, name in by_folder.photos if photo in in_file}
        splits_a_folder = len({name for name, _ in pairs}) < len(pairs)
        joins_folders = len({label for _, label in pairs}) < len(pairs)
        lists_loose_photos = place is folder and any(
            folder.place / name in in_file for name in folder.photos
        )
        if splits_a_folder or joins_folders or lists_loose_photos:
            level = f", or {level_option(folder.level + 1)} to use its subfolders"
            raise SrilError(
                f"the {by_file.layout} differ from the {by_folder.layout}; "
                f"give that file to use its labels{level}"
            )
        if pairs and by_file.split and place is folder and not by_folder.split:
            photos = [(photo, name) for photo, name in by_folder.photos if photo in in_file]
            by_folder = replace(by_folder, photos=photos, split=by_file.split)
    return by_folder


def _tables(folder: Folder) -> list[str]:
    """Text files are mostly notes, so they count only under a label file's name."""
    return [
        name
        for name in folder.files
        if suffix_of(name) in MANIFEST_SUFFIXES
        and (suffix_of(name) != ".txt" or _is_named_as_labels(name))
        and not name.startswith(("~$", _BOXES))  # Excel locks an open workbook with ~$NAME.
        and _OUTPUT_WORDS.isdisjoint(words_in(name))
    ]


def _named_tables(folder: Folder) -> list[str]:
    return list(filter(_is_named_as_labels, _tables(folder)))


def _is_named_as_labels(name: str) -> bool:
    stem = stem_of(name)
    if parsed := split_name(stem):
        return _TABLE_WORDS.issuperset(parsed.rest)
    return not _TABLE_WORDS.isdisjoint(words_in(stem))


def _read_one_of(names: list[str], folder: Folder, request: Request) -> Listing | None:
    """The file that is named after the split, or else the only other one that holds labels."""
    of_splits = [name for name in names if kind_of(stem_of(name))]
    splits = _split_folders(folder, request)
    if not splits and len({kind_of(stem_of(name)) for name in of_splits}) < 2:
        of_splits = []  # `val_annotations.txt` is simply the labels of the folder that it is in.
    reader = _Reader(folder, request)
    stems = dict.fromkeys(map(stem_of, of_splits))
    for stem in choices(stems, request.split, folder):
        if found := reader.only_one_of([name for name in of_splits if stem_of(name) == stem]):
            return replace(found, split=found.split or describe_split(stem, stems))
    others = [name for name in names if name not in of_splits]
    if found := reader.only_one_of(others):
        return found if found.split or not splits else _within_split(found, splits, request)
    if reader.failures:
        raise reader.failures[0]
    return None


class _Reader:
    def __init__(self, folder: Folder, request: Request) -> None:
        self._folder, self._request = folder, request
        self.failures: list[NoLabelsError] = []
        """Why files that are named as label files had no labels."""

    def only_one_of(self, names: list[str]) -> Listing | None:
        found = {name: each for name in names if (each := self._read(name))}
        if len(found) > 1:
            raise SrilError(
                f"{self._folder} has several label files ({listing(found)}); give the one to use"
            )
        return next(iter(found.values()), None)

    def _read(self, name: str) -> Listing | None:
        stem, request = stem_of(name), self._request
        says_labels = split_name(stem) or not _LABEL_WORDS.isdisjoint(words_in(stem))
        try:
            return read_manifest(
                self._folder.place / name, request.split, request.known_classes, not says_labels
            )
        except NoLabelsError as failure:
            if _is_named_as_labels(name) and suffix_of(name) != ".txt":
                self.failures.append(failure)
            return None


def _split_folders(folder: Folder, request: Request) -> list[Folder]:
    while len(folder.photo_folders) == 1:
        folder = folder.photo_folders[0]
    return split_folders.find(folder, request)


def _within_split(found: Listing, splits: list[Folder], request: Request) -> Listing:
    """One file lists the photos of several split folders. Rows found in none of them stay."""
    assert splits[0].parent
    owners = [_folder_of(photo, splits) for photo, _ in found.photos]
    for split, description in split_folders.candidates(splits[0].parent, splits, request):
        if split in owners:
            kept = zip(found.photos, owners, strict=True)
            photos = [photo for photo, owner in kept if owner in (split, None)]
            return replace(found, photos=photos, split=description)
    raise NoLabelsError(f"the {found.layout} name no photos of the {request.split} split")


def _folder_of(photo: Place, folders: list[Folder]) -> Folder | None:
    path = str(photo).replace("\\", "/")
    return next((f for f in folders if path.startswith(str(f).replace("\\", "/") + "/")), None)
