"""The shuffled batches of a stage."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sril.data.images import ahead
from sril.training import ranks
from sril.training.augment import BOX_NOISE
from sril.training.randomness import generator
from sril.training.stage import FeatureSet, Stage

_RESIDENT_BYTES_ON_HOST = 2**29
_RESIDENT_SHARE_OF_GPU = 0.25


class Inputs(NamedTuple):
    """The arguments of one `Step`. `pixels` and `noise` cover the samples, then any companions."""

    pixels: Tensor
    labels: Tensor
    ids: Tensor
    noise: Tensor
    lr: Tensor


def _fits(nbytes: int, device: torch.device) -> bool:
    if device.type == "cuda":
        return nbytes <= _RESIDENT_SHARE_OF_GPU * torch.cuda.mem_get_info(device)[0]
    return nbytes <= _RESIDENT_BYTES_ON_HOST


class Feed:
    """Yields this rank's share of each step's `Inputs`. They depend only on seed and step."""

    def __init__(self, stage: Stage, device: torch.device, seed: int) -> None:
        self._stage, self._device, self._seed = stage, device, seed
        self._labels = torch.from_numpy(stage.images.labels).to(device)
        self._rates = stage.schedule.rates(stage.steps).to(device)
        self._crops_on_reading = bool(stage.augmentation and stage.augmentation.crops_on_reading)
        self._resident: Tensor | None = None
        if isinstance(stage.images, FeatureSet):
            self._resident = stage.images.features.detach().to(device)
        elif not self._crops_on_reading and _fits(stage.images.nbytes, device):
            self._resident = torch.from_numpy(stage.images.read()).to(device)

    def batches(self, start: int) -> Iterator[Inputs]:
        """The inputs of the steps from number `start` on, counted from 0."""
        per_epoch = self._stage.steps_per_epoch
        for epoch in range(start // per_epoch, (len(self._rates) - 1) // per_epoch + 1):
            steps = range(max(start, epoch * per_epoch), (epoch + 1) * per_epoch)
            steps = steps[: len(self._rates) - steps[0]]
            wanted = slice(steps[0] % per_epoch, steps[-1] % per_epoch + 1)
            order, rows, noise = (drawn[wanted] for drawn in self._draw(epoch))
            pixels = self._pixels(rows, noise)
            order, noise = order.to(self._device), noise.to(self._device)
            for position, step in enumerate(steps):
                # Copies, since compiled code assumes that its inputs start at aligned addresses.
                ids, numbers, lr = order[position], noise[position], self._rates[step]
                yield Inputs(
                    next(pixels), self._labels[ids], ids.clone(), numbers.clone(), lr.clone()
                )

    def _draw(self, epoch: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each step of an epoch: its samples' rows, all rows to read, and the latter's noise.

        A short last batch is filled from the next shuffle: padding would skew batch norm.
        """
        stage, random = self._stage, generator(self._seed, epoch)

        def noise_for(rows: Tensor) -> Tensor:
            if stage.augmentation is None:
                return torch.zeros(*rows.shape, 0)
            return stage.augmentation.draw(rows.numel(), random).view(*rows.shape, -1)

        count, steps, size = len(stage.images), stage.steps_per_epoch, stage.schedule.batch_size
        shuffles = [torch.randperm(count, generator=random) for _ in range(0, steps * size, count)]
        order = torch.cat(shuffles)[: steps * size].view(steps, size)
        share = slice(ranks.own(), None, ranks.count())
        order, noise = order[:, share], noise_for(order)[:, share]
        if stage.companions is None:
            return order, order, noise
        companions = stage.companions(epoch)[order].flatten(1)
        return (
            order,
            torch.cat([order, companions], 1),
            torch.cat([noise, noise_for(companions)], 1),
        )

    def _pixels(self, rows: Tensor, noise: Tensor) -> Iterator[Tensor]:
        if (resident := self._resident) is not None:
            return (resident.index_select(0, each) for each in rows.to(self._device))
        images, cropping = self._stage.images, self._crops_on_reading
        reads = (
            images[each.numpy()].read(numbers[:, :BOX_NOISE].numpy() if cropping else None)
            for each, numbers in zip(rows, noise, strict=True)
        )
        return (torch.from_numpy(pixels).to(self._device) for pixels in ahead(reads))
