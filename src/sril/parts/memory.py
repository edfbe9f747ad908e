"""The images that a method keeps from earlier tasks, and herding, which chooses them."""

import sys

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from sril.data.images import KEY_BYTES, ImageSet, rows_by_class, surviving
from sril.errors import SrilError
from sril.networks.backbone import Backbone, unit
from sril.networks.encoders import FinalEmbedding
from sril.parts.base import Part, PartSettings
from sril.training.task import Task

UNLIMITED = sys.maxsize
_HERDING_ROUNDS = 1000


class MemorySettings(PartSettings):
    memory: int = Field(20, ge=0)
    memory_total: int | None = Field(None, ge=1)

    @classmethod
    def kept_from_recipes(cls) -> set[str]:
        """A method that stores no images by default is not handed a memory meant for others."""
        sizes = {"memory", "memory_total"}
        stores_none = not any(cls.model_fields[key].default for key in sizes)
        return super().kept_from_recipes() | (sizes if stores_none else set())

    def unused(self) -> dict[str, str]:
        total = {"memory": f"memory_total = {self.memory_total}"} if self.memory_total else {}
        return super().unused() | total

    def quota(self, classes: int) -> int:
        """Stored images a class, held-out ones included."""
        return self.memory if self.memory_total is None else self.memory_total // classes

    def most_stored_images(self, classes: int) -> int:
        return classes * self.quota(classes)

    def require_room_for(self, classes: int) -> None:
        super().require_room_for(classes)
        if self.memory_total is not None and self.memory_total < classes:
            raise SrilError(
                f"memory_total = {self.memory_total} cannot hold an image of each of {classes} "
                f"classes; the minimum is {classes}"
            )


class Memory(Part):
    """Labelled images as plain tensors. A method decides which, and calls `store`."""

    pixels: Tensor
    """(images, side, side, 3), from 0 to 255."""
    labels: Tensor
    keys: Tensor
    """(images, 16): the hash by which each photo is known."""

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

    @property
    def stored_images(self) -> int:
        return len(self)

    def store(self, images: ImageSet) -> None:
        """Hold copies of exactly these images."""
        self.pixels = torch.from_numpy(images.read()).to(self.pixels.dtype)
        self.labels = torch.tensor(images.labels)
        self.keys = torch.tensor(images.keys)

    def forget(self, new_label_of: np.ndarray, photos: set[bytes]) -> None:
        images = self.images.relabelled(new_label_of)
        self.store(images[surviving(images.keys, images.labels, photos)])


def herd(task: Task, stored: ImageSet, backbone: Backbone, quota: int) -> ImageSet:
    """`stored`, with the best `quota` exemplars of each class that `task` has images of.

    Within a class the most representative come first, so a smaller quota keeps a prefix.
    """
    if quota == UNLIMITED:
        return stored + task.images
    if not quota:
        return stored
    taught = np.isin(stored.labels, task.taught_classes)
    candidates = stored[taught] + task.images
    embeddings = task.embed(FinalEmbedding(backbone), candidates)
    return stored[~taught] + herded(candidates, embeddings, quota)


def herded(images: ImageSet, embeddings: Tensor, quota: int) -> ImageSet:
    """The best `quota` images of each class, best first."""
    by_class = rows_by_class(images.labels).values()
    return images[
        np.concatenate([rows[herding_order(embeddings[rows], quota)] for rows in by_class])
    ]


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


def trimmed(images: ImageSet, quotas: np.ndarray) -> ImageSet:
    """The first `quotas[label]` images of each class."""
    kept = np.zeros(len(images), bool)
    for label, rows in rows_by_class(images.labels).items():
        kept[rows[: quotas[label]]] = True
    return images[kept]
