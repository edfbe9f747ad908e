"""Photos that stay on disk, and are decoded and cropped each time that they are read."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sril.data import decode
from sril.data.content import read_encoded
from sril.data.images import ImageSet, key_of, stack_keys
from sril.data.loading import decoding_pool
from sril.data.preprocessing import Preprocessing
from sril.errors import SrilError


class PhotoFiles:
    def __init__(self, paths: Sequence[Any], side: int) -> None:
        self._paths, self._side = paths, side

    @classmethod
    def labelled(cls, by_class: Iterable[list[Any]], side: int) -> ImageSet:
        """A photo's key is a hash of its name, since hashing the files would read them all."""
        paths, labels, keys = list[Any](), list[int](), list[bytes]()
        for label, files in enumerate(by_class):
            # A million paths take far less memory as text. An archive's members stay as they are.
            paths += [str(file) if isinstance(file, Path) else file for file in files]
            labels += [label] * len(files)
            keys += [key_of(os.fsencode(f"{label}/{file.name}")) for file in files]
        rows = np.arange(len(paths))
        return ImageSet(cls(paths, side), side, rows, np.array(labels, np.int64), stack_keys(keys))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.cropped(rows, None)

    def cropped(self, rows: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        """Random crops of the whole photos, or without `noise`, their centres."""
        images = np.empty((len(rows), self._side, self._side, 3), np.uint8)

        def fill(at: int) -> None:
            images[at] = self._read(self._paths[rows[at]], None if noise is None else noise[at])

        with decoding_pool() as pool:
            list(pool.map(fill, range(len(rows))))
        return images

    def _read(self, path: Any, noise: np.ndarray | None) -> np.ndarray:
        try:
            file = read_encoded(Path(path) if isinstance(path, str) else path)
            return decode.to_pixels(file, self._side, Preprocessing(framing="centre-crop"), noise)
        except SrilError as error:
            raise SrilError(f"{path} {error}; mend it, and the same command resumes") from None
