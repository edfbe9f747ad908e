"""The shuffled batches of a stage."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from sril.data.images import ahead
from sril.errors import SrilError
from sril.training import ranks
from sril.training.augment import BOX_NOISE
from sril.training.randomness import derive_seed, generator
from sril.training.slots import Slots
from sril.training.stage import FeatureSet, Stage

_RESIDENT_BYTES_ON_HOST = 2**29
_RESIDENT_SHARE_OF_GPU = 0.25


class Inputs(NamedTuple):
    """The arguments of one `Step`. `pixels` and `noise` cover the samples, then any others."""

    pixels: Tensor
    labels: Tensor
    ids: Tensor
    noise: Tensor
    lr: Tensor


class MemoryInputs(NamedTuple):
    """The arguments that follow `Inputs` in a stage with a memory. See `Batch` and `Replayed`."""

    slots: Tensor
    drawn_slots: Tensor
    """(draws, size)"""
    drawn_labels: Tensor
    weight: Tensor


class _Turn(NamedTuple):
    """One step's dealings with memory. A row counts through the stage's images, then memory's."""

    slots: list[int]
    drawn_slots: list[list[int]]
    drawn_rows: list[list[int]]
    weight: float


def stage_seed(stage: Stage, seed: int, task: int) -> int:
    return derive_seed(seed, task, stage.name)


def slots_after(stage: Stage, seed: int, task: int) -> Slots:
    """What the stage's memory holds once its last step is done."""
    slots, turns = _turns(stage, stage_seed(stage, seed, task))
    for _ in turns:
        pass
    return slots


def _turns(stage: Stage, seed: int) -> tuple[Slots, Iterator[_Turn]]:
    """The memory's slots, and each step's turn, which changes them as it is taken."""
    assert stage.memory
    count, size = len(stage.images), stage.schedule.batch_size
    slots, capacity = Slots(stage.memory, count, seed), stage.memory.capacity

    def each_step() -> Iterator[_Turn]:
        for epoch in range(stage.steps):
            # An epoch's first shuffle. What fills its last batch is not offered again.
            for batch in torch.randperm(count, generator=generator(seed, epoch)).split(size):
                own, drawn = batch.tolist(), slots.draw()
                held = slots.rows or own
                rows, weight = [[held[at] for at in each] for each in drawn], bool(slots.rows)
                taken = slots.offer(own) if capacity else []
                yield _Turn(taken + [capacity] * (size - len(taken)), drawn, rows, float(weight))

    return slots, islice(each_step(), stage.steps)


def _fits(nbytes: int, device: torch.device) -> bool:
    if device.type == "cuda":
        return nbytes <= _RESIDENT_SHARE_OF_GPU * torch.cuda.mem_get_info(device)[0]
    return nbytes <= _RESIDENT_BYTES_ON_HOST


class Feed:
    """Yields this rank's share of each step's `Inputs`. They depend only on seed and step."""

    def __init__(self, stage: Stage, device: torch.device, seed: int, online: bool = False) -> None:
        self._stage, self._device, self._seed, self._online = stage, device, seed, online
        if stage.memory and ranks.count() > 1:
            raise SrilError("this method runs in one process; start it without torchrun")
        self._samples = stage.images + stage.memory.images if stage.memory else stage.images
        self._labels = torch.from_numpy(self._samples.labels).to(device)
        self._rates = stage.schedule.rates(stage.steps).to(device)
        self._crops_on_reading = bool(stage.augmentation and stage.augmentation.crops_on_reading)
        self._resident: Tensor | None = None
        if isinstance(stage.images, FeatureSet):
            self._resident = stage.images.features.detach().to(device)
        elif not self._crops_on_reading and _fits(self._samples.nbytes, device):
            self._resident = torch.from_numpy(self._samples.read()).to(device)

    def batches(self, start: int) -> Iterator[tuple[Tensor, ...]]:
        """The inputs of the steps from number `start` on, counted from 0."""
        stage, per_epoch = self._stage, self._stage.steps_per_epoch
        turns = islice(_turns(stage, self._seed)[1], start, None) if stage.memory else None
        for epoch in range(start // per_epoch, (len(self._rates) - 1) // per_epoch + 1):
            steps = range(max(start, epoch * per_epoch), (epoch + 1) * per_epoch)
            steps = steps[: len(self._rates) - steps[0]]
            wanted = slice(steps[0] % per_epoch, steps[-1] % per_epoch + 1)
            order, rows, noise = (drawn[wanted] for drawn in self._draw(epoch))
            memory: tuple[Tensor, ...] = ()
            if turns:
                old_rows, memory = self._from_memory(list(islice(turns, len(steps))))
                every_step = old_rows[:1].expand(per_epoch, -1)
                old_noise = self._noise_for(every_step, generator(self._seed, epoch, "memory"))
                rows = torch.cat([rows, old_rows], 1)
                noise = torch.cat([noise, old_noise[wanted]], 1)
            pixels = self._pixels(rows, noise)
            order, noise = order.to(self._device), noise.to(self._device)
            for position, step in enumerate(steps):
                # Copies, since compiled code assumes that its inputs start at aligned addresses.
                ids, numbers, lr = order[position], noise[position], self._rates[step]
                inputs = Inputs(
                    next(pixels), self._labels[ids], ids.clone(), numbers.clone(), lr.clone()
                )
                yield (*inputs, *(each[position].clone() for each in memory)) if memory else inputs

    def _from_memory(self, turns: list[_Turn]) -> tuple[Tensor, MemoryInputs]:
        """For each of these steps: the rows to read, and its other inputs on the device."""
        slots, drawn, rows, weights = (torch.tensor(each) for each in zip(*turns, strict=True))
        labels = self._labels[rows.to(self._device)]
        inputs = (each.to(self._device) for each in (slots, drawn, labels, weights))
        return rows.flatten(1), MemoryInputs(*inputs)

    def _noise_for(self, rows: Tensor, random: torch.Generator) -> Tensor:
        if self._stage.augmentation is None:
            return torch.zeros(*rows.shape, 0)
        return self._stage.augmentation.draw(rows.numel(), random).view(*rows.shape, -1)

    def _draw(self, epoch: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each step of an epoch: its samples' rows, all rows to read, and the latter's noise.

        A short last batch is filled from the next shuffle: padding would skew batch norm. Online,
        it repeats its own samples, so that none is in two steps.
        """
        stage, random = self._stage, generator(self._seed, epoch)
        count, steps, size = len(stage.images), stage.steps_per_epoch, stage.schedule.batch_size
        shuffles = [torch.randperm(count, generator=random) for _ in range(0, steps * size, count)]
        order = torch.cat(shuffles)[: steps * size].view(steps, size)
        if self._online:
            order[-1] = order[-1, torch.arange(size) % (count % size or size)]
        share = slice(ranks.own(), None, ranks.count())
        order, noise = order[:, share], self._noise_for(order, random)[:, share]
        if stage.companions is None:
            return order, order, noise
        companions = stage.companions(epoch)[order].flatten(1)
        return (
            order,
            torch.cat([order, companions], 1),
            torch.cat([noise, self._noise_for(companions, random)], 1),
        )

    def _pixels(self, rows: Tensor, noise: Tensor) -> Iterator[Tensor]:
        if (resident := self._resident) is not None:
            return (resident.index_select(0, each) for each in rows.to(self._device))
        images, cropping = self._samples, self._crops_on_reading
        reads = (
            images[each.numpy()].read(numbers[:, :BOX_NOISE].numpy() if cropping else None)
            for each, numbers in zip(rows, noise, strict=True)
        )
        return (torch.from_numpy(pixels).to(self._device) for pixels in ahead(reads))
