"""Photos that stay on disk, and are decoded and cropped each time that they are read."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sril.data import decode
from sril.data.content import read_encoded
from sril.data.file_keys import keys_of_files
from sril.data.images import ImageSet, key_of, stack_keys
from sril.data.loading import decoding_pool
from sril.data.preprocessing import Preprocessing
from sril.errors import SrilError

_CROPPED = Preprocessing(framing="centre-crop")


class PhotoFiles:
    """`files` are paths, or members of an archive."""

    def __init__(self, files: Sequence[Any], side: int, preprocessing: Preprocessing) -> None:
        # A million paths take far less memory as text.
        self._files = [str(file) if isinstance(file, Path) else file for file in files]
        self._side = side
        self.preprocessing = preprocessing

    @classmethod
    def labelled(
        cls, by_class: Iterable[list[Any]], side: int, preprocessing: Preprocessing = _CROPPED
    ) -> ImageSet:
        classes = list(by_class)
        files = [file for of_class in classes for file in of_class]
        labels = np.arange(len(classes), dtype=np.int64).repeat([*map(len, classes)])
        keys = keys_of_files(classes)
        return ImageSet(cls(files, side, preprocessing), side, np.arange(len(files)), labels, keys)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.cropped(rows, None)

    def cropped(self, rows: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        """Random crops of the whole photos, or without `noise`, their centres."""
        images = np.empty((len(rows), self._side, self._side, 3), np.uint8)

        def fill(at: int) -> None:
            images[at] = self._read(self._files[rows[at]], None if noise is None else noise[at])

        with decoding_pool() as pool:
            list(pool.map(fill, range(len(rows))))
        return images

    def name(self, row: int) -> str:
        file = self._files[row]
        return file.rpartition(os.sep)[2] if isinstance(file, str) else file.name

    def _read(self, file: Any, noise: np.ndarray | None) -> np.ndarray:
        try:
            content = read_encoded(Path(file) if isinstance(file, str) else file)
            return decode.to_pixels(content, self._side, self.preprocessing, noise)
        except SrilError as error:
            raise SrilError(f"{file} {error}; mend it, and the same command resumes") from None


def keyed_by_name(images: ImageSet) -> ImageSet:
    """Streamed photos with keys that outlast the mending of a file. Others are left as they are."""
    if not isinstance(files := images.pixels, PhotoFiles):
        return images
    pairs = zip(images.labels.tolist(), images.rows.tolist(), strict=True)
    keys = [key_of(os.fsencode(f"{label}/{files.name(row)}")) for label, row in pairs]
    return replace(images, keys=stack_keys(keys))
