"""A memory that holds a uniform sample of the images offered to it, and values beside them."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.images import ImageSet, surviving
from sril.networks.heads import ABSENT
from sril.parts.memory import Memory
from sril.training.feed import slots_after
from sril.training.objective import Batch, Replayed
from sril.training.randomness import derive_seed, generator
from sril.training.slots import Slots
from sril.training.stage import MemoryBatches, Stage
from sril.training.task import Task


class Extra(nn.Module):
    """A vector beside each image of a `Reservoir`. An objective that uses it must hold it."""

    values: Tensor
    """(images, width). During a stage, spare rows follow."""

    def __init__(self, width: int | None = None) -> None:
        """Without a `width` it holds logits, with -10000 for classes that came after the image."""
        super().__init__()
        self.holds_logits = width is None
        self.register_buffer("values", torch.zeros(0, width or 0))

    def of(self, replayed: Replayed) -> Tensor:
        """(batch, width): what was kept with those images."""
        return self.values[replayed.slots]

    @torch.no_grad()
    def keep(self, batch: Batch, values: Tensor) -> None:
        """Store `values`, (batch, width), for the samples that enter memory. Read before this."""
        self.values[batch.slots] = values.detach().float()

    def resize(self, rows: int, logits: int | None = None) -> None:
        width = logits if logits and self.holds_logits else self.values.shape[1]
        kept = self.values[:rows]
        self.values = torch.full((rows, width), ABSENT if self.holds_logits else 0.0)
        self.values[: len(kept), : kept.shape[1]] = kept

    def select(self, rows: np.ndarray, new_label_of: np.ndarray | None = None) -> None:
        self.values = self.values[rows]
        if self.holds_logits and new_label_of is not None:
            self.values = self.values[:, torch.from_numpy(np.flatnonzero(new_label_of >= 0))]


class Reservoir(Memory):
    """Every offer has the same chance to be held. An image offered twice may be held twice."""

    offers: Tensor

    def __init__(self, side: int) -> None:
        super().__init__(side)
        self.extras = nn.ModuleDict()
        self.register_buffer("offers", torch.tensor(0))

    def add_extra(self, name: str, width: int | None = None) -> None:
        """Keep an `Extra` beside each image. Call it in a method's `__init__`."""
        self.extras[name] = Extra(width)

    def extra(self, name: str) -> Extra:
        return cast(Extra, self.extras[name])

    def batches(self, size: int, draws: int = 1, capacity: int = 0) -> MemoryBatches:
        """For `Stage.memory`. With a `capacity`, give the stage to `fill`."""
        return MemoryBatches(self.images, size, draws, capacity, int(self.offers))

    def fill(self, task: Task, stage: Stage) -> None:
        """Train a stage whose steps offer their samples, and hold what is left at its end."""
        assert stage.memory and stage.memory.capacity
        # A power of two, so that a capacity which grows with the classes seldom recompiles.
        rows = 1 << stage.memory.capacity.bit_length()
        for extra in self._extras():
            extra.resize(rows, len(stage.objective.network.head.active))
        task.train(stage)
        self._hold(stage.images, slots_after(stage, task.seed, task.number))

    def offer(self, task: Task, capacity: int) -> None:
        """Offer each of the task's images once, outside any stage. Extras are not filled."""
        self.shrink(capacity)
        shuffled = torch.randperm(len(task.images), generator=generator(task.seed, task.number))
        slots = Slots(
            self.batches(0, 0, capacity), len(task.images), derive_seed(task.seed, task.number)
        )
        slots.offer(shuffled.tolist())
        self._hold(task.images, slots)

    def shrink(self, capacity: int) -> None:
        """Drop images at random until no more than `capacity` are left."""
        if len(self) > capacity:
            shuffled = torch.randperm(len(self), generator=generator(int(self.offers)))
            self._select(self.images, shuffled[:capacity].numpy())

    def forget(self, new_label_of: np.ndarray, photos: set[bytes]) -> None:
        if not len(self):
            return
        images = self.images.relabelled(new_label_of)
        rows = np.flatnonzero(surviving(images.keys, images.labels, photos))
        # What is left is a uniform sample of fewer offers, so the freed slots fill again.
        self.offers = self.offers * len(rows) // len(self)
        self._select(images, rows, new_label_of)

    def _select(
        self, images: ImageSet, rows: np.ndarray, new_label_of: np.ndarray | None = None
    ) -> None:
        self.store(images[rows])
        for extra in self._extras():
            extra.select(rows, new_label_of)

    def _hold(self, offered: ImageSet, slots: Slots) -> None:
        self.store((offered + self.images)[np.array(slots.rows, np.int64)])
        self.offers = torch.tensor(slots.offers)
        for extra in self._extras():
            extra.resize(len(self))

    def _extras(self) -> list[Extra]:
        return [*map(self.extra, self.extras)]
