"""The images a method keeps from earlier tasks, and herding, which chooses them."""

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.images import KEY_BYTES, ImageSet, rows_by_class, surviving
from sril.networks.backbone import unit

_HERDING_ROUNDS = 1000


def herding_order(embeddings: Tensor, quota: int) -> np.ndarray:
    """Up to `quota` distinct rows, ordered so that each prefix's mean is near the class mean."""
    directions = unit(embeddings.float())
    mean = directions.mean(0)
    quota = min(quota, len(directions))
    chosen: dict[int, None] = {}
    target = mean.clone()
    for _ in range(_HERDING_ROUNDS):
        if len(chosen) == quota:
            break
        best = int((directions @ target).argmax())
        chosen[best] = None
        target += mean - directions[best]
    unchosen = [row for row in range(len(directions)) if row not in chosen]
    return np.array([*chosen, *unchosen][:quota], np.int64)


class Memory(nn.Module):
    """Labelled images as plain tensors. Within a class, the most representative come first."""

    pixels: Tensor
    labels: Tensor
    keys: Tensor

    def __init__(self, side: int, dtype: torch.dtype = torch.uint8) -> None:
        super().__init__()
        self.register_buffer("pixels", torch.zeros(0, side, side, 3, dtype=dtype))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("keys", torch.zeros(0, KEY_BYTES, dtype=torch.uint8))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def images(self) -> ImageSet:
        side, rows = self.pixels.shape[1], np.arange(len(self))
        return ImageSet(self.pixels.numpy(), side, rows, self.labels.numpy(), self.keys.numpy())

    def store(self, images: ImageSet) -> None:
        """Hold copies of exactly these images."""
        self.pixels = torch.from_numpy(images.read()).to(self.pixels.dtype)
        self.labels = torch.tensor(images.labels)
        self.keys = torch.tensor(images.keys)

    def forget(self, new_label_of: np.ndarray, photos: set[bytes]) -> None:
        images = self.images.relabelled(new_label_of)
        self.store(images[surviving(images.keys, images.labels, photos)])


def herded(images: ImageSet, embeddings: Tensor, quota: int) -> ImageSet:
    """The best `quota` images of each class, best first."""
    by_class = rows_by_class(images.labels).values()
    return images[
        np.concatenate([rows[herding_order(embeddings[rows], quota)] for rows in by_class])
    ]


def trimmed(images: ImageSet, quotas: np.ndarray) -> ImageSet:
    """The first `quotas[label]` images of each class."""
    kept = np.zeros(len(images), bool)
    for label, rows in rows_by_class(images.labels).items():
        kept[rows[: quotas[label]]] = True
    return images[kept]
