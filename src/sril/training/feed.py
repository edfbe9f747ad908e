"""The shuffled batches of a stage."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sril.data.images import ahead
from sril.training import ranks
from sril.training.augment import BOX_NOISE
from sril.training.randomness import generator
from sril.training.stage import Stage

_RESIDENT_BYTES_ON_HOST = 2**29
_RESIDENT_SHARE_OF_GPU = 0.25


def _fits(nbytes: int, device: torch.device) -> bool:
    if device.type == "cuda":
        return nbytes <= _RESIDENT_SHARE_OF_GPU * torch.cuda.mem_get_info(device)[0]
    return nbytes <= _RESIDENT_BYTES_ON_HOST


class Feed:
    """Yields each step's (pixels, labels, noise, lr). They depend only on seed and step number.

    Pixels and noise are those of this rank's samples, and then those of their companions.
    """

    def __init__(self, stage: Stage, device: torch.device, seed: int) -> None:
        self._stage, self._device, self._seed = stage, device, seed
        self._labels = torch.from_numpy(stage.images.labels).to(device)
        self._rates = stage.schedule.rates(stage.steps).to(device)
        self._resident: Tensor | None = None
        if not stage.augmentation.crops_on_reading and _fits(stage.images.nbytes, device):
            self._resident = torch.from_numpy(stage.images.read()).to(device)

    def batches(self, start: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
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
                yield (
                    next(pixels),
                    self._labels[order[position]],
                    noise[position].clone(),
                    self._rates[step].clone(),
                )

    def _draw(self, epoch: int) -> tuple[Tensor, Tensor, Tensor]:
        """A short last batch is filled from the next shuffle: padding would skew batch norm."""
        stage, random = self._stage, generator(self._seed, epoch)
        count, steps, size = len(stage.images), stage.steps_per_epoch, stage.schedule.batch_size
        shuffles = [torch.randperm(count, generator=random) for _ in range(0, steps * size, count)]
        order = torch.cat(shuffles)[: steps * size].view(steps, size)
        noise = stage.augmentation.draw(steps * size, random).view(steps, size, -1)
        share = slice(ranks.own(), None, ranks.count())
        order, noise = order[:, share], noise[:, share]
        if stage.companions is None:
            return order, order, noise
        companions = stage.companions(epoch)[order].flatten(1)
        more = stage.augmentation.draw(companions.numel(), random).view(*companions.shape, -1)
        return order, torch.cat([order, companions], 1), torch.cat([noise, more], 1)

    def _pixels(self, rows: Tensor, noise: Tensor) -> Iterator[Tensor]:
        if (resident := self._resident) is not None:
            return (resident.index_select(0, each) for each in rows.to(self._device))
        images, cropping = self._stage.images, self._stage.augmentation.crops_on_reading
        reads = (
            images[each.numpy()].read(numbers[:, :BOX_NOISE].numpy() if cropping else None)
            for each, numbers in zip(rows, noise, strict=True)
        )
        return (torch.from_numpy(pixels).to(self._device) for pixels in ahead(reads))
