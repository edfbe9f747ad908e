"""The data sets of benchmark runs."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sril import progress
from sril.data import cifar, imagenet
from sril.data.archives import is_zip
from sril.data.decode import to_pixels
from sril.data.images import ImageSet, rows_by_class
from sril.data.loading import load_all
from sril.data.preprocessing import Colours, Preprocessing
from sril.data.sources import Photos, labelled
from sril.data.streaming import PhotoFiles
from sril.errors import SrilError, unknown

PYCIL_ORDER = 1993
"""The seed of the shuffle that PyCIL, PILOT and the ImageNet papers use."""
_DIGITS_TEST_SHARE = 0.25


@dataclass(frozen=True)
class Benchmark:
    train: ImageSet
    test: ImageSet
    class_names: list[str]
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    """How its photos became these pixels."""
    domains: dict[str, Benchmark] = field(default_factory=dict)
    """If it has any, `train` and `test` hold their images end to end."""

    @classmethod
    def of_domains(cls, domains: dict[str, Benchmark]) -> Benchmark:
        (first_name, first), *others = domains.items()
        for name, other in others:
            if lopsided := sorted(set(first.class_names) ^ set(other.class_names)):
                raise SrilError(
                    f"class {lopsided[0]!r} is in only one of the domains {first_name} and {name}"
                )
        train = reduce(add, (domain.train for domain in domains.values()))
        test = reduce(add, (domain.test for domain in domains.values()))
        return replace(first, train=train, test=test, domains=domains)

    def on_validation(self, share: float) -> Benchmark:
        """Test on a share of each class's training images, so that test images choose nothing."""
        if self.domains:
            return self.of_domains({n: d.on_validation(share) for n, d in self.domains.items()})
        train, test = _split(self.train, share)
        return replace(self, train=train, test=test)


class Reading(NamedTuple):
    """How to turn a data set's photos into pixels."""

    side: int
    stream: bool
    colours: Colours
    class_level: int | None
    bicubic_crop: bool

    def preprocessing(self, streamed: bool = False) -> Preprocessing:
        if self.bicubic_crop:
            return Preprocessing(colours=self.colours, framing="bicubic-crop")
        return Preprocessing(colours=self.colours, framing="centre-crop" if streamed else "stretch")


class OwnData(NamedTuple):
    """Two data sets in Python, of any kind that `Learner.learn` takes."""

    train: Any
    test: Any


class DataSet(NamedTuple):
    load: Callable[[Path | None, Reading], Benchmark]
    orders: Callable[[], list[list[int]]] = list
    """The class orders that papers publish for it."""
    takes_folders: bool = True
    """Whether `--data` may be class folders in any layout."""


def load_benchmark(
    name: str,
    location: Path | OwnData | None,
    side: int,
    stream: bool = False,
    colours: Colours = "srgb",
    class_level: int | None = None,
    domains: Sequence[str] = (),
    bicubic_crop: bool = False,
) -> Benchmark:
    """`stream` leaves the photos of class folders on disk, as ImageNet's always are."""
    data_set, reading = DATA_SETS[name], Reading(side, stream, colours, class_level, bicubic_crop)
    if isinstance(location, OwnData):
        if stream or domains:
            raise SrilError("stream and domains read folders, so give a path as data")
        return _own(location, reading)
    if class_level and not data_set.takes_folders:
        raise SrilError(f"the class level applies to folders of your own, and not to {name}")
    if location and not location.exists():
        raise SrilError(f"{location} does not exist")
    if not domains:
        return data_set.load(location, reading)
    if not (location and location.is_dir()):
        raise SrilError("this recipe needs --data: a folder with a folder for each domain")
    present = [folder.name for folder in location.glob("[!.]*/")]
    for absent in (domain for domain in domains if not (location / domain).exists()):
        raise unknown("domain", absent, present)
    return Benchmark.of_domains({each: data_set.load(location / each, reading) for each in domains})


def class_order(name: str, classes: int, order: int) -> list[int]:
    """A published order if there are any; otherwise 0 is name order and the rest are shuffles."""
    if order != PYCIL_ORDER and (orders := DATA_SETS[name].orders()):
        return orders[order]
    return _shuffled(classes, order) if order else [*range(classes)]


def _shuffled(classes: int, seed: int) -> list[int]:
    return np.random.RandomState(seed).permutation(classes).tolist()


def _digits(location: Path | None, reading: Reading) -> Benchmark:
    if location:
        raise SrilError("the digits come with scikit-learn, so this recipe takes no --data")
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = (digits.images * (255 / 16)).round().astype(np.uint8)
    images = _resized(grey[..., None].repeat(3, axis=3), digits.target, reading)
    names = [str(digit) for digit in range(10)]
    return Benchmark(*_split(images, _DIGITS_TEST_SHARE), names, reading.preprocessing())


def _cifar100(location: Path | None, reading: Reading) -> Benchmark:
    official = cifar.find_official(location) if location else cifar.download()
    if not official or is_zip(official):
        return _folders_of("CIFAR-100", cifar.CLASSES, location, reading)
    train, test, names = cifar.read_official(official)
    sets = _resized(*train, reading), _resized(*test, reading)
    return _with_all_classes(
        Benchmark(*sets, names, reading.preprocessing()), "CIFAR-100", cifar.CLASSES
    )


def _cifar100_orders() -> list[list[int]]:
    return json.loads(Path(__file__).with_name("cifar100_orders.json").read_bytes())["orders"]


def _imagenet(name: str) -> DataSet:
    def load(location: Path | None, reading: Reading) -> Benchmark:
        if not location:
            raise SrilError("this recipe needs --data: ImageNet's folder, with train/ and val/")
        return _streamed(*imagenet.find_files(name, location), reading)

    return DataSet(load, lambda: [_shuffled(imagenet.CLASSES[name], PYCIL_ORDER)], False)


def _folders_of(title: str, classes: int, location: Path | None, reading: Reading) -> Benchmark:
    return _with_all_classes(_folders(location, reading), title, classes)


def _with_all_classes(benchmark: Benchmark, title: str, classes: int) -> Benchmark:
    if (found := len(benchmark.class_names)) != classes:
        raise SrilError(
            f"the data has {found} classes, but {title} has {classes}; "
            "for other images add --set data=folders"
        )
    return benchmark


def _folders(location: Path | None, reading: Reading) -> Benchmark:
    if not location:
        raise SrilError("this recipe needs --data: a folder with train/ and test/ inside")
    train_photos = labelled(location, None, "train", (), reading.class_level)
    if train_photos.split is None:
        raise SrilError(
            f"{location} is neither the official data set nor photos in a training and a test "
            "split, such as train/ and test/ class folders"
        )
    classes = {photo.label for photo in train_photos.items}
    test_photos = labelled(location, None, "test", classes, reading.class_level)
    _require_same_classes(location, classes, (photo.label for photo in test_photos.items))
    if reading.stream or reading.bicubic_crop:  # A training crop is cut from the whole photo.
        return _streamed(_by_class(train_photos), _by_class(test_photos), reading)
    whole = reading.preprocessing()
    train, test = (load_all(photos, reading.side, whole) for photos in (train_photos, test_photos))
    return Benchmark(train.images, test.images, train.class_names, whole)


def _own(data: OwnData, reading: Reading) -> Benchmark:
    how, level = reading.preprocessing(), reading.class_level
    if reading.bicubic_crop:
        progress.warn("training crops will come from each image's centre; a folder gives all of it")
    train = load_all(labelled(data.train, None, "train", (), level), reading.side, how)
    names = train.class_names
    test = load_all(labelled(data.test, None, "test", names, level), reading.side, how)
    if not names:
        raise SrilError("the training set is empty")
    _require_same_classes("the data sets", names, test.class_names)
    # Bare labels are in the order of their numbers, where 10 follows 9.
    ordered = sorted(names, key=int) if all(map(str.isdecimal, names)) else names
    place_of = {name: place for place, name in enumerate(ordered)}
    places = np.array([place_of[name] for name in names])
    return Benchmark(train.images.relabelled(places), test.images.relabelled(places), ordered, how)


DATA_SETS = {
    "digits": DataSet(_digits, takes_folders=False),
    "cifar100": DataSet(_cifar100, _cifar100_orders),
    **{name: _imagenet(name) for name in imagenet.CLASSES},
    "cub200": DataSet(partial(_folders_of, "CUB-200", 200)),
    "imagenet-r": DataSet(partial(_folders_of, "ImageNet-R", 200)),
    "imagenet-a": DataSet(partial(_folders_of, "ImageNet-A", 200)),
    "folders": DataSet(_folders),
}


def _require_same_classes(location: Path | str, train: Iterable[str], test: Iterable[str]) -> None:
    if lopsided := sorted(set(train) ^ set(test)):
        raise SrilError(f"{location}: class {lopsided[0]!r} is in only one of train and test")


def _by_class(photos: Photos) -> imagenet.Files:
    files = defaultdict(list)
    for photo in photos.items:
        files[photo.label].append(photo.source)
    return files


def _streamed(train: imagenet.Files, test: imagenet.Files, reading: Reading) -> Benchmark:
    names, cropped = sorted(train), reading.preprocessing(streamed=True)
    sets = (
        PhotoFiles.labelled((files[name] for name in names), reading.side, cropped)
        for files in (train, test)
    )
    return Benchmark(next(sets), next(sets), names, cropped)


def _resized(pixels: np.ndarray, labels: np.ndarray, reading: Reading) -> ImageSet:
    images, side = ImageSet.of(pixels, labels), reading.side
    if reading.bicubic_crop:
        return replace(images, pixels=_Cropping(pixels, side, reading.preprocessing()), side=side)
    if images.side == side:
        return images
    return replace(images, pixels=_Resizing(pixels, side), side=side)


@dataclass(frozen=True)
class _Resizing:
    source: np.ndarray
    side: int

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        resized = [to_pixels(Image.fromarray(image), self.side) for image in self.source[rows]]
        return np.array(resized, np.uint8).reshape(len(rows), self.side, self.side, 3)


@dataclass(frozen=True)
class _Cropping:
    source: np.ndarray
    side: int
    preprocessing: Preprocessing

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.cropped(rows, None)

    def cropped(self, rows: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        images = np.empty((len(rows), self.side, self.side, 3), np.uint8)
        for at, image in enumerate(map(Image.fromarray, self.source[rows])):
            numbers = None if noise is None else noise[at]
            images[at] = to_pixels(image, self.side, self.preprocessing, numbers)
        return images


def _split(images: ImageSet, share: float) -> tuple[ImageSet, ImageSet]:
    held = np.zeros(len(images), bool)
    for label, rows in rows_by_class(images.labels).items():
        if len(rows) < 2:
            raise SrilError("a validation split needs two images or more of every class")
        size = min(max(round(share * len(rows)), 1), len(rows) - 1)
        held[np.random.RandomState(label).permutation(rows)[:size]] = True
    return images[~held], images[held]
