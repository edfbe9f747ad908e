"""Lists of photos that a model keeps: each one's hash, class and path, but not its pixels."""

from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.images import KEY_BYTES, split_keys
from sril.data.loading import Decoded, decoded_chunks
from sril.data.places import path_opener
from sril.data.preprocessing import Preprocessing
from sril.data.sources import Photo, Photos

UNMEASURED = -1


class TaughtPhoto(NamedTuple):
    path: str | None
    """Where its file was. None if it was no file, or was taught before paths were recorded."""
    label: str
    key: bytes


class Ledger(nn.Module):
    """Every buffer but `paths` has one row a photo."""

    keys: Tensor
    labels: Tensor
    paths: Tensor
    """Each photo's path in UTF-8, followed by a zero byte."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(0, KEY_BYTES, dtype=torch.uint8))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("paths", torch.zeros(0, dtype=torch.uint8))

    def __len__(self) -> int:
        return len(self.labels)

    def key_list(self) -> list[bytes]:
        return split_keys(self.keys.numpy())

    def path_list(self) -> list[str | None]:
        text = self.paths.numpy().tobytes().decode(errors="surrogatepass")
        return [path or None for path in text.split("\0")[:-1]]

    def photos(self, classes: Sequence[str]) -> list[TaughtPhoto]:
        names = [classes[label] for label in self.labels.tolist()]
        return list(map(TaughtPhoto, self.path_list(), names, self.key_list(), strict=True))

    def append(self, keys: np.ndarray, labels: np.ndarray) -> None:
        self.keys = torch.cat([self.keys, torch.from_numpy(keys)])
        self.labels = torch.cat([self.labels, torch.from_numpy(labels)])
        self.paths = nn.functional.pad(self.paths, (0, len(labels)))

    def record_paths(self, paths: Mapping[bytes, str]) -> None:
        self._store_paths(list(map(paths.get, self.key_list(), self.path_list(), strict=True)))

    def without_a_file(self, seen_at: Mapping[bytes, str]) -> dict[bytes, str]:
        """Those of `seen_at` whose photo is listed here with no path, or with one that is gone."""
        return {
            key: seen_at[key]
            for key, path in zip(self.key_list(), self.path_list(), strict=True)
            if seen_at.get(key, path) != path and not (path and Path(path).exists())
        }

    def keep(self, stays: np.ndarray, new_label_of: np.ndarray) -> None:
        """Keep the rows that are true in `stays`, and renumber their classes."""
        self._store_paths([p for p, kept in zip(self.path_list(), stays, strict=True) if kept])
        for name, rows in list(self.named_buffers()):
            if name != "paths" and len(rows):
                setattr(self, name, rows[stays])
        self.labels = torch.from_numpy(new_label_of[self.labels.numpy()])

    def _store_paths(self, paths: list[str | None]) -> None:
        text = "".join(f"{path or ''}\0" for path in paths).encode(errors="surrogatepass")
        self.paths = torch.from_numpy(np.frombuffer(text, np.uint8).copy())


class Taught(Ledger):
    """Each photo ever taught, and its last prediction by a classifier not fitted on it."""

    predicted: Tensor
    """A label, or `UNMEASURED`."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("predicted", torch.zeros(0, dtype=torch.int64))

    def append(self, keys: np.ndarray, labels: np.ndarray) -> None:
        super().append(keys, labels)
        self.predicted = nn.functional.pad(self.predicted, (0, len(labels)), value=UNMEASURED)


def read_again(
    photos: Sequence[TaughtPhoto],
    side: int,
    preprocessing: Preprocessing,
    only_identified: Container[bytes] = (),
) -> Iterator[list[Decoded]]:
    """Decode photos from their recorded paths. One that is gone or changed has a `problem`."""
    source_at, wanted = path_opener(), iter(photos)
    items = (Photo(source_at(str(path)), str(path), label) for path, label, _ in photos)
    sources = Photos(items, len(photos))
    for chunk in decoded_chunks(sources, side, "Reading photos", only_identified, preprocessing):
        yield [_unless_changed(decoded, next(wanted).key) for decoded in chunk]


def _unless_changed(decoded: Decoded, key: bytes) -> Decoded:
    if decoded.problem or decoded.key == key:
        return decoded
    problem = f"{decoded.photo.name} has changed since it was taught"
    return Decoded(decoded.photo, problem=problem, cause="changed")
