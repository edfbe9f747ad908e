"""The ways a user can hand over photos, as one stream of `Photo`."""

from collections.abc import Collection, Iterable, Iterator, Sized
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from sril.data.folders import Split, is_photo, labelled_photos, photos_under, require_few_enough
from sril.data.names import class_name, require_distinct
from sril.errors import SrilError, count

_MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
_ONE_IMAGE = str | PathLike | Image.Image | bytes | bytearray | memoryview


class Photo(NamedTuple):
    source: Any
    """A path, a PIL image or an array."""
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
    """From a folder, a CSV, a data set of (image, label) pairs, or images and their labels."""
    if labels is None and isinstance(source, str | PathLike):
        return _from_path(Path(source).expanduser(), split, known_classes)
    if isinstance(source, str | PathLike) or not _is_collection(source):
        raise SrilError("give a folder, a CSV file, a data set, or a list of images with labels")
    expected = len(source) if isinstance(source, Sized) else 0
    require_few_enough(expected)
    if labels is None:
        return Photos(_from_dataset(source), expected)
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise SrilError("labels must be a list with one label for each image")
    names = [class_name(label) for label in labels]
    images = source if isinstance(source, Sized) else list(source)
    if len(images) != len(names):
        raise SrilError(f"there are {count(len(images), 'image')} but {count(len(names), 'label')}")
    require_distinct([*known_classes, *names])
    return Photos(map(_photo, images, range(len(names)), names), len(names))  # type: ignore[call-overload]


def unlabelled(source: Any) -> Photos:
    """From a path, a PIL image or an array, or from several. A folder gives all its photos."""
    shape: tuple[int, ...] = getattr(source, "shape", ())
    is_one_array = len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3, 4}))
    if is_one_array or isinstance(source, _ONE_IMAGE) or hasattr(source, "read"):
        source = [source]
    if not _is_collection(source):
        raise SrilError("give paths, PIL images or arrays")
    photos = []
    for number, item in enumerate(source):
        photo = _photo(item, number)
        if isinstance(photo.source, Path) and photo.source.is_dir():
            found = photos_under(photo.source)
            if not found:
                raise SrilError(f"{photo.source} holds no photos")
            photos += [Photo(path, str(path)) for path in found]
        else:
            photos.append(photo)
        require_few_enough(len(photos))
    return Photos(photos, len(photos))


def _is_collection(source: Any) -> bool:
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


def _photo(image: Any, number: int, label: str = "") -> Photo:
    if isinstance(image, str | PathLike):
        return Photo(Path(image).expanduser(), str(image), label)
    return Photo(image, f"image {number}", label)


def _from_path(path: Path, split: Split, known_classes: Collection[str]) -> Photos:
    if path.is_dir():
        found = labelled_photos(path, split, known_classes)
    elif not path.exists():
        raise SrilError(f"{path} does not exist")
    elif path.suffix.lower() in _MANIFEST_SUFFIXES:
        from sril.data.manifest import read_manifest

        found = read_manifest(path, split)
    else:
        kind = "one photo" if is_photo(path.name) else "neither a folder nor a CSV file"
        raise SrilError(f"{path} is {kind}; give a folder of class folders, or a .csv of labels")
    names = {label: class_name(label) for label in {label for _, label in found}}
    require_distinct([*known_classes, *sorted(names.values())])
    return Photos([Photo(file, str(file), names[label]) for file, label in found], len(found))


def _from_dataset(dataset: Any) -> Iterator[Photo]:
    names = _class_names_of(dataset)
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, Iterable)
    for number, item in enumerate(
        map(dataset.__getitem__, range(len(dataset))) if indexed else dataset
    ):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise SrilError("labels are missing: give (image, label) pairs, or a second argument")
        require_few_enough(number + 1)
        image, label = item
        name = class_name(label)
        if names and not isinstance(label, str) and name.isdecimal() and int(name) < len(names):
            name = class_name(names[int(name)])
        yield _photo(image, number, name)


def _class_names_of(dataset: Any) -> list[Any]:
    """torchvision's `classes`, looking through a Subset. Indices alone would clash across calls."""
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return list(getattr(dataset, "classes", ()))
