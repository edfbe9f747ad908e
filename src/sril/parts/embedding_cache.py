"""An encoder's outputs on many images, read in parts and computed once where memory allows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from sril.data.images import ImageSet
from sril.networks.backbone import as_images
from sril.training.inference import Preparation
from sril.training.task import Task

_IMAGES_AT_ONCE = 4096
_MOST_BYTES_KEPT = 2**29


class EmbeddingCache:
    """Keeps up to 512 MB of outputs and recomputes the rest, so `encoder` must not change."""

    def __init__(self, task: Task, encoder: nn.Module, images: ImageSet, keep: bool = True) -> None:
        self.images = images
        self._task, self._encoder = task, encoder
        self._kept: dict[tuple[int, Preparation], Tensor] = {}
        self._room = _MOST_BYTES_KEPT if keep else 0

    def parts(self, views: Sequence[Preparation] = (as_images,)) -> Iterator[tuple[Tensor, Tensor]]:
        """(rows, labels) for a few thousand images at a time, once in each of the `views`."""
        for start in range(0, len(self.images), _IMAGES_AT_ONCE):
            part = self.images[start : start + _IMAGES_AT_ONCE]
            for view in views:
                rows = self._kept.get((start, view))
                if rows is None:
                    rows = self._task.embed(self._encoder, part, view)
                    if rows.nbytes <= self._room:
                        self._kept[start, view] = rows
                        self._room -= rows.nbytes
                yield rows, torch.from_numpy(part.labels)
