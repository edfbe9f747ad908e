"""Labelled images of one size, read on demand."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile
from typing import Protocol

import numpy as np

from sril.files import cache_folder

KEY_BYTES = 16
_SPOOL_BYTES_IN_MEMORY = 128 * 2**20


def key_of(content: bytes) -> bytes:
    """The identity of a photo: a hash of its file, or of its pixels if it has no file."""
    return hashlib.sha256(content).digest()[:KEY_BYTES]


def stack_keys(keys: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), KEY_BYTES).copy()


def split_keys(keys: np.ndarray) -> list[bytes]:
    return [key.tobytes() for key in keys]


class Pixels(Protocol):
    """Anything that gives uint8 RGB images, (n, side, side, 3), for an array of row numbers."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


class Spool:
    """Decoded images, held in memory while few and in an unnamed file once many."""

    def __init__(self, side: int) -> None:
        self._shape = (side, side, 3)
        self._file = SpooledTemporaryFile(  # noqa: SIM115 (lives as long as the spool)
            _SPOOL_BYTES_IN_MEMORY, dir=str(cache_folder("scratch"))
        )

    def append(self, image: np.ndarray) -> None:
        self._file.write(image.tobytes())

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self._shape), np.uint8)
        for image, row in zip(images, rows.tolist(), strict=True):
            self._file.seek(row * image.nbytes)
            self._file.readinto(image.data)
        return images

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


@dataclass(frozen=True)
class ImageSet:
    """A selection of rows from a pixel source, each with a class index and an identity."""

    pixels: Pixels
    side: int
    rows: np.ndarray
    labels: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, pixels: np.ndarray, labels: np.ndarray) -> "ImageSet":
        keys = stack_keys([key_of(image.tobytes()) for image in pixels])
        return cls(pixels, pixels.shape[1], np.arange(len(pixels)), labels.astype(np.int64), keys)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: np.ndarray | slice) -> "ImageSet":
        return replace(
            self,
            rows=self.rows[selection],
            labels=self.labels[selection],
            keys=self.keys[selection],
        )

    def __add__(self, other: "ImageSet") -> "ImageSet":
        return ImageSet(
            _Joined(self, other),
            self.side,
            np.arange(len(self) + len(other)),
            np.concatenate([self.labels, other.labels]),
            np.concatenate([self.keys, other.keys]),
        )

    @property
    def nbytes(self) -> int:
        return len(self) * self.side * self.side * 3

    def relabelled(self, new_label_of: np.ndarray) -> "ImageSet":
        return replace(self, labels=new_label_of[self.labels])

    def read(self) -> np.ndarray:
        return self.pixels[self.rows]

    def batches(self, size: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self), size):
            yield self.pixels[self.rows[start : start + size]]

    def fingerprint(self) -> str:
        return key_of(self.keys.tobytes() + self.labels.tobytes()).hex()


@dataclass(frozen=True)
class _Joined:
    first: ImageSet
    second: ImageSet

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        side = self.first.side
        images = np.empty((len(rows), side, side, 3), np.uint8)
        in_first = rows < len(self.first)
        images[in_first] = self.first[rows[in_first]].read()
        images[~in_first] = self.second[rows[~in_first] - len(self.first)].read()
        return images


def rows_by_class(labels: np.ndarray) -> dict[int, np.ndarray]:
    """The positions of each label that occurs, in their original order."""
    order = np.argsort(labels, kind="stable")
    classes, starts = np.unique(labels[order], return_index=True)
    return dict(zip(classes.tolist(), np.split(order, starts)[1:], strict=True))


def surviving(keys: np.ndarray, new_labels: np.ndarray, forgotten: set[bytes]) -> np.ndarray:
    """Which rows outlive the removal of some photos and of the classes relabelled -1."""
    return (new_labels >= 0) & np.array([key not in forgotten for key in split_keys(keys)], bool)
