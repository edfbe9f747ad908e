"""The ways a user can hand over photos, as one stream of `Photo`."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from sril import progress
from sril.data import records, torch_datasets
from sril.data.archives import is_zip, open_zip
from sril.data.content import is_encoded
from sril.data.folders import Folder, Place, is_photo, photos_under, require_few_enough
from sril.data.layouts import Request, read_at_level, read_folder
from sril.data.listing import Listing
from sril.data.manifest import MANIFEST_SUFFIXES, read_manifest
from sril.data.names import class_name, require_distinct
from sril.data.splits import Split
from sril.errors import SrilError, count

_ADVICE_BY_SUFFIX = {
    **dict.fromkeys((".xls", ".xlsm", ".ods", ".numbers"), "save it as .xlsx or CSV UTF-8"),
    **dict.fromkeys((".tar", ".gz", ".tgz", ".7z", ".rar"), "unpack it and give the folder"),
}


class Photo(NamedTuple):
    source: Any
    """A path, a zip's member, a file's bytes, a PIL image or an array."""
    name: str
    """What messages call it."""
    label: str = ""


class Photos(NamedTuple):
    """Photos that may be produced one by one, and how many to expect (0 if unknown)."""

    items: Iterable[Photo]
    expected: int
    layout: str = ""
    """How the photos and labels were found, such as "class folders in data/train"."""
    split: str | None = None
    """The split that was read, such as "train; kept out: valid, test", if there are splits."""


def labelled(
    source: Any,
    labels: Any,
    split: Split,
    known_classes: Collection[str],
    class_level: int | None = None,
) -> Photos:
    """From a folder, a zip, a manifest, a data frame, a data set, or images and their labels.

    `class_level` is the level of folders that holds the classes; 1 is the subfolders of `source`.
    """
    if labels is None and isinstance(source, str | PathLike):
        found = _read_path(Path(source).expanduser(), Request(split, known_classes), class_level)
        _warn(found.warnings)
        photos = [Photo(place, str(place), label) for place, label in found.photos]
        return _with_tidy_labels(photos, known_classes, found.layout, found.split)
    if class_level is not None:
        raise SrilError("the class level applies only to a folder or a zip")
    if _is_one_image(source) or not _is_collection(source):
        raise SrilError("give a folder, a CSV file, a data set, or a list of images with labels")
    if labels is not None:
        return _from_lists(source, labels, known_classes)
    if isinstance(source, Mapping):
        dataset, description = records.choose_split(source, split)
        return labelled(dataset, None, split, known_classes)._replace(split=description)
    expected = len(source) if isinstance(source, Sized) else 0
    require_few_enough(expected)
    if records.is_frame(source):
        pairs, chosen = records.from_frame(source, split, known_classes)
        _warn(chosen.warnings)
        photos = [_photo(image, number, label) for number, (image, label) in enumerate(pairs)]
        return _with_tidy_labels(photos, known_classes, "a data frame", chosen.split)
    return Photos(_from_dataset(source, split, known_classes), expected, "a data set")


def unlabelled(source: Any) -> Photos:
    """From one image or several. A folder or a zip gives all its photos."""
    shape: tuple[int, ...] = getattr(source, "shape", ())
    is_one_array = len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3, 4}))
    if is_one_array or _is_one_image(source):
        source = [source]
    if not _is_collection(source):
        raise SrilError("give paths, PIL images or arrays")
    photos = []
    for number, item in enumerate(source):
        photo = _photo(item, number)
        if isinstance(photo.source, Path) and (folder := _as_folder(photo.source)):
            found = photos_under(folder)
            if not found:
                raise SrilError(f"{photo.source} holds no photos")
            photos += [Photo(place, str(place)) for place in found]
        else:
            photos.append(photo)
        require_few_enough(len(photos))
    return Photos(photos, len(photos))


def _is_one_image(source: Any) -> bool:
    return isinstance(source, str | PathLike | Image.Image) or is_encoded(source)


def _is_collection(source: Any) -> bool:
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


def _photo(image: Any, number: int, label: str = "") -> Photo:
    if isinstance(image, str | PathLike):
        return Photo(Path(image).expanduser(), str(image), label)
    return Photo(image, f"image {number}", label)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        progress.warn(warning)


def _as_folder(path: Path) -> Place | None:
    return open_zip(path) if is_zip(path) else path if path.is_dir() else None


def _read_path(path: Path, request: Request, class_level: int | None) -> Listing:
    if place := _as_folder(path):
        if class_level is None:
            return read_folder(Folder(place), request)
        return read_at_level(Folder(place), class_level, request)
    if not path.exists():
        raise SrilError(f"{path} does not exist")
    if class_level is not None:
        raise SrilError("the class level applies only to a folder or a zip")
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        return read_manifest(path, request.split, request.known_classes)
    kind = "one photo" if is_photo(path.name) else "not a kind of file that holds labelled photos"
    advice = "give a folder or zip of class folders, or a .csv, .xlsx or .jsonl of labels"
    raise SrilError(f"{path} is {kind}; {_ADVICE_BY_SUFFIX.get(path.suffix.lower(), advice)}")


def _with_tidy_labels(
    photos: list[Photo], known_classes: Collection[str], layout: str, split: str | None
) -> Photos:
    names = {label: class_name(label) for label in {photo.label for photo in photos}}
    require_distinct([*known_classes, *sorted(names.values())])
    photos = [Photo(source, name, names[label]) for source, name, label in photos]
    return Photos(photos, len(photos), layout, split)


def _from_lists(source: Any, labels: Any, known_classes: Collection[str]) -> Photos:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise SrilError("labels must be a list with one label for each image")
    require_few_enough(len(source) if isinstance(source, Sized) else 0)
    names = [class_name(label) for label in labels]
    images = source if isinstance(source, Sized) else list(source)
    if len(images) != len(names):
        raise SrilError(f"there are {count(len(images), 'image')} but {count(len(names), 'label')}")
    require_distinct([*known_classes, *names])
    photos = map(_photo, images, range(len(names)), names, strict=True)  # type: ignore[call-overload]
    return Photos(photos, len(names), "a list of images and their labels")


def _from_dataset(dataset: Any, split: Split, known_classes: Collection[str]) -> Iterator[Photo]:
    features: Mapping[str, Any] = {}
    if records.is_hugging_face(dataset):
        dataset, features = records.undecoded(dataset), dataset.features or {}
    items = torch_datasets.items_of(dataset)
    first = list(islice(items, 1))
    if first and isinstance(first[0], Mapping):
        pairs = records.from_records(chain(first, items), features, split)
    else:
        pairs = torch_datasets.named_pairs(dataset, chain(first, items))
    names: dict[str, None] = {}
    for number, (image, name) in enumerate(pairs):
        require_few_enough(number + 1)
        names[name] = None
        yield _photo(image, number, name)
    require_distinct([*known_classes, *names])
