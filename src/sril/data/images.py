"""Labelled images of one size, read on demand."""

import hashlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from tempfile import SpooledTemporaryFile
from threading import Lock
from typing import Protocol

import numpy as np

from sril.files import cache_folder

KEY_BYTES = 16
_SPOOL_BYTES_IN_MEMORY = 128 * 2**20
_BATCHES_AHEAD = 3
_SMALLEST_AREA = 0.08
_SMALLEST_AREA_FOR_VITS = 0.05
_TRIES_AT_A_BOX = 10
WIDEST_ASPECT = 4 / 3


def key_of(content: bytes) -> bytes:
    """The identity of a photo: a hash of its file, or of its pixels if it has no file."""
    return hashlib.sha256(content).digest()[:KEY_BYTES]


def stack_keys(keys: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), KEY_BYTES).copy()


def split_keys(keys: np.ndarray) -> list[bytes]:
    return list(np.ascontiguousarray(keys).view(f"V{KEY_BYTES}").ravel().tolist())


class Pixels(Protocol):
    """Anything that gives RGB images, (n, side, side, 3) from 0 to 255, for an array of rows.

    They are uint8, unless a method has optimised them. A source that holds larger pictures may
    also have `cropped(rows, noise)`.
    """

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


class Spool:
    """Decoded images, held in memory while few and in an unnamed file once many."""

    def __init__(self, side: int) -> None:
        self._shape = (side, side, 3)
        self._reading = Lock()
        self._file = SpooledTemporaryFile(  # noqa: SIM115 (lives as long as the spool)
            _SPOOL_BYTES_IN_MEMORY, dir=str(cache_folder("scratch"))
        )

    def append(self, image: np.ndarray) -> None:
        self._file.write(image.tobytes())

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self._shape), np.uint8)
        with self._reading:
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
    def of(cls, pixels: np.ndarray, labels: np.ndarray) -> ImageSet:
        keys = stack_keys([key_of(image.tobytes()) for image in pixels])
        return cls(pixels, pixels.shape[1], np.arange(len(pixels)), labels.astype(np.int64), keys)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: np.ndarray | slice) -> ImageSet:
        return replace(
            self,
            rows=self.rows[selection],
            labels=self.labels[selection],
            keys=self.keys[selection],
        )

    def __add__(self, other: ImageSet) -> ImageSet:
        return ImageSet(
            _Joined(self, other),
            self.side,
            np.arange(len(self) + len(other)),
            np.concatenate([self.labels, other.labels]),
            np.concatenate([self.keys, other.keys]),
        )

    @cached_property
    def dtype(self) -> np.dtype:
        return self[:0].read().dtype if len(self) else np.dtype(np.uint8)

    @property
    def nbytes(self) -> int:
        return len(self) * self.side * self.side * 3 * self.dtype.itemsize

    def relabelled(self, new_label_of: np.ndarray) -> ImageSet:
        return replace(self, labels=new_label_of[self.labels])

    def read(self, noise: np.ndarray | None = None) -> np.ndarray:
        """With a row of `noise` for each image, random crops: see `random_box`."""
        if noise is None:
            return self.pixels[self.rows]
        if hasattr(self.pixels, "cropped"):
            return self.pixels.cropped(self.rows, noise)
        import torch

        images = self.read().copy()
        for image, numbers in zip(images, noise, strict=True):
            left, top, right, bottom = random_box(self.side, self.side, numbers)
            part = image[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
            planes = torch.from_numpy(part.copy()).permute(2, 0, 1)[None]
            enlarged = torch.nn.functional.interpolate(planes, self.side, mode="bilinear")
            image[:] = enlarged[0].permute(1, 2, 0).numpy()
        return images

    def batches(self, size: int) -> Iterator[np.ndarray]:
        return ahead(self[start : start + size].read() for start in range(0, len(self), size))

    def fingerprint(self) -> str:
        return key_of(self.keys.tobytes() + self.labels.tobytes()).hex()


def no_images(side: int) -> ImageSet:
    return ImageSet.of(np.zeros((0, side, side, 3), np.uint8), np.zeros(0))


@dataclass(frozen=True)
class _Joined:
    first: ImageSet
    second: ImageSet

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.cropped(rows, None)

    def cropped(self, rows: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        first, second = self.first, self.second
        dtype = np.result_type(first.dtype, second.dtype)
        images = np.empty((len(rows), first.side, first.side, 3), dtype)
        in_first = rows < len(first)
        for part, chosen, offset in ((first, in_first, 0), (second, ~in_first, len(first))):
            if chosen.any():
                numbers = None if noise is None else noise[chosen]
                images[chosen] = part[rows[chosen] - offset].read(numbers)
        return images


def random_box(width: int, height: int, noise: np.ndarray) -> tuple[float, float, float, float]:
    """ImageNet's training crop, from four uniform numbers: left, top, area and aspect."""
    left, top, area, aspect = noise.tolist()
    area = width * height * (_SMALLEST_AREA + (1 - _SMALLEST_AREA) * area)
    aspect = WIDEST_ASPECT ** (2 * aspect - 1)
    across, down = min((area * aspect) ** 0.5, width), min((area / aspect) ** 0.5, height)
    left, top = left * (width - across), top * (height - down)
    return left, top, min(left + across, width), min(top + down, height)


def fitting_box(width: int, height: int, noise: np.ndarray) -> tuple[int, int, int, int]:
    """The pretrained-ViT papers' training crop: boxes are drawn until one fits the photo."""
    random = np.random.default_rng((noise * 2**24).astype(np.int64))
    for _ in range(_TRIES_AT_A_BOX):
        area = width * height * random.uniform(_SMALLEST_AREA_FOR_VITS, 1)
        aspect = WIDEST_ASPECT ** random.uniform(-1, 1)
        across, down = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
        if 0 < across <= width and 0 < down <= height:
            left, top = random.integers([width - across + 1, height - down + 1]).tolist()
            return left, top, left + across, top + down
    across = min(width, round(height * WIDEST_ASPECT))
    down = min(height, round(width * WIDEST_ASPECT))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def ahead(batches: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """The same batches, read by another thread while the caller works on earlier ones."""
    with ThreadPoolExecutor(1) as reader:
        coming = deque(reader.submit(next, batches, None) for _ in range(_BATCHES_AHEAD))
        while (batch := coming.popleft().result()) is not None:
            coming.append(reader.submit(next, batches, None))
            yield batch


def rows_by_class(labels: np.ndarray) -> dict[int, np.ndarray]:
    """The positions of each label that occurs, in their original order."""
    order = np.argsort(labels, kind="stable")
    classes, starts = np.unique(labels[order], return_index=True)
    return dict(zip(classes.tolist(), np.split(order, starts)[1:], strict=True))


def surviving(keys: np.ndarray, new_labels: np.ndarray, forgotten: set[bytes]) -> np.ndarray:
    """Which rows outlive the removal of some photos and of the classes relabelled -1."""
    return (new_labels >= 0) & np.array([key not in forgotten for key in split_keys(keys)], bool)
