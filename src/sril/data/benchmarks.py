"""The data sets of benchmark runs."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from sril.data import cifar, imagenet
from sril.data.archives import is_zip
from sril.data.decode import to_pixels
from sril.data.images import ImageSet, rows_by_class
from sril.data.loading import load_all
from sril.data.preprocessing import Colours, Preprocessing
from sril.data.sources import Photos, labelled
from sril.data.streaming import PhotoFiles
from sril.errors import SrilError

DataName = Literal[
    "digits", "cifar100", "imagenet100", "imagenet100-lucir", "imagenet1000", "folders"
]
_DIGITS_TEST_SHARE = 0.25


@dataclass(frozen=True)
class Benchmark:
    train: ImageSet
    test: ImageSet
    class_names: list[str]

    def on_validation(self, share: float) -> "Benchmark":
        """Test on a share of each class's training images, so that test images choose nothing."""
        train, test = _split(self.train, share)
        return replace(self, train=train, test=test)


def load_benchmark(
    name: DataName,
    location: Path | None,
    side: int,
    stream: bool = False,
    colours: Colours = "srgb",
    class_level: int | None = None,
) -> Benchmark:
    """`stream` leaves the photos of class folders on disk, as ImageNet's always are."""
    if class_level and name not in ("folders", "cifar100"):
        raise SrilError(f"the class level applies to folders of your own, and not to {name}")
    if name == "digits":
        if location:
            raise SrilError("the digits come with scikit-learn, so this recipe takes no --data")
        return _digits(side)
    if location and not location.exists():
        raise SrilError(f"{location} does not exist")
    if name == "folders":
        if not location:
            raise SrilError("this recipe needs --data: a folder with train/ and test/ inside")
        return _folders(location, side, stream, colours, class_level)
    if name in imagenet.CLASSES:
        if not location:
            raise SrilError("this recipe needs --data: ImageNet's folder, with train/ and val/")
        return _streamed(*imagenet.find_files(name, location), side, colours)
    official = cifar.find_official(location) if location else cifar.download()
    if official and not is_zip(official):
        train, test, names = cifar.read_official(official)
        benchmark = Benchmark(_resized(*train, side), _resized(*test, side), names)
    else:
        assert location
        benchmark = _folders(location, side, stream, colours, class_level)
    if (found := len(benchmark.class_names)) != cifar.CLASSES:
        raise SrilError(
            f"{location} has {found} classes, but CIFAR-100 has {cifar.CLASSES}; "
            "for other images add --set data=folders"
        )
    return benchmark


def published_orders(name: DataName) -> list[list[int]]:
    if name in imagenet.CLASSES:
        return [
            np.random.RandomState(imagenet.ORDER_SEED).permutation(imagenet.CLASSES[name]).tolist()
        ]
    if name != "cifar100":
        return []
    return json.loads(Path(__file__).with_name("cifar100_orders.json").read_bytes())["orders"]


def class_order(name: DataName, classes: int, order: int) -> list[int]:
    """A published order if there are any; otherwise 0 is name order and the rest are shuffles."""
    if orders := published_orders(name):
        return orders[order]
    return (
        np.random.RandomState(order).permutation(classes).tolist() if order else [*range(classes)]
    )


def _digits(side: int) -> Benchmark:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = (digits.images * (255 / 16)).round().astype(np.uint8)
    images = _resized(grey[..., None].repeat(3, axis=3), digits.target, side)
    return Benchmark(*_split(images, _DIGITS_TEST_SHARE), [str(digit) for digit in range(10)])


def _folders(
    location: Path, side: int, stream: bool, colours: Colours, class_level: int | None
) -> Benchmark:
    train_photos = labelled(location, None, "train", (), class_level)
    if train_photos.split is None:
        raise SrilError(
            f"{location} is neither the official data set nor photos in a training and a test "
            "split, such as train/ and test/ class folders"
        )
    classes = {photo.label for photo in train_photos.items}
    test_photos = labelled(location, None, "test", classes, class_level)
    _require_same_classes(location, classes, (photo.label for photo in test_photos.items))
    if stream:
        return _streamed(_by_class(train_photos), _by_class(test_photos), side, colours)
    whole = Preprocessing(colours=colours)
    train, test = load_all(train_photos, side, whole), load_all(test_photos, side, whole)
    return Benchmark(train.images, test.images, train.class_names)


def _require_same_classes(location: Path, train: Iterable[str], test: Iterable[str]) -> None:
    if lopsided := sorted(set(train) ^ set(test)):
        raise SrilError(f"{location}: class {lopsided[0]!r} is in only one of train and test")


def _by_class(photos: Photos) -> imagenet.Files:
    files = defaultdict(list)
    for photo in photos.items:
        files[photo.label].append(photo.source)
    return files


def _streamed(
    train: imagenet.Files, test: imagenet.Files, side: int, colours: Colours
) -> Benchmark:
    names = sorted(train)
    sets = (
        PhotoFiles.labelled((files[name] for name in names), side, colours)
        for files in (train, test)
    )
    return Benchmark(next(sets), next(sets), names)


def _resized(pixels: np.ndarray, labels: np.ndarray, side: int) -> ImageSet:
    images = ImageSet.of(pixels, labels)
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


def _split(images: ImageSet, share: float) -> tuple[ImageSet, ImageSet]:
    held = np.zeros(len(images), bool)
    for label, rows in rows_by_class(images.labels).items():
        if len(rows) < 2:
            raise SrilError("a validation split needs two images or more of every class")
        size = min(max(round(share * len(rows)), 1), len(rows) - 1)
        held[np.random.RandomState(label).permutation(rows)[:size]] = True
    return images[~held], images[held]
