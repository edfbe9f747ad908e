"""The shuffled batches of a stage."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sril.training.augment import NOISE_PER_IMAGE
from sril.training.randomness import generator
from sril.training.stage import Stage

_RESIDENT_BYTES_ON_HOST = 2**29
_RESIDENT_SHARE_OF_GPU = 0.25


def _fits(nbytes: int, device: torch.device) -> bool:
    if device.type == "cuda":
        return nbytes <= _RESIDENT_SHARE_OF_GPU * torch.cuda.mem_get_info(device)[0]
    return nbytes <= _RESIDENT_BYTES_ON_HOST


class Feed:
    """Yields each step's (pixels, labels, noise, lr). They depend only on seed and step number."""

    def __init__(self, stage: Stage, device: torch.device, seed: int) -> None:
        self._images, self._schedule = stage.images, stage.schedule
        self._device, self._seed = device, seed
        self._labels = torch.from_numpy(stage.images.labels).to(device)
        self._rates = stage.schedule.rates(stage.steps).to(device)
        self._resident: Tensor | None = None
        if _fits(stage.images.nbytes, device):
            self._resident = torch.from_numpy(stage.images.read()).to(device)

    def batches(self, start: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        per_epoch = self._schedule.steps_per_epoch(len(self._images))
        for step in range(start, len(self._rates)):
            epoch, position = divmod(step, per_epoch)
            if step == start or position == 0:
                order, noise = self._draw(epoch, per_epoch)
            rows = order[position]
            # Copies, since compiled code assumes that its inputs start at aligned addresses.
            yield (
                self._pixels(rows),
                self._labels[rows],
                noise[position].clone(),
                self._rates[step].clone(),
            )

    def _draw(self, epoch: int, steps: int) -> tuple[Tensor, Tensor]:
        """A short last batch is filled from the next shuffle: padding would skew batch norm."""
        random = generator(self._seed, epoch)
        count, size = len(self._images), self._schedule.batch_size
        shuffles = [torch.randperm(count, generator=random) for _ in range(0, steps * size, count)]
        order = torch.cat(shuffles)[: steps * size].view(steps, size)
        noise = torch.rand(steps, size, NOISE_PER_IMAGE, generator=random)
        return order.to(self._device), noise.to(self._device)

    def _pixels(self, rows: Tensor) -> Tensor:
        if self._resident is not None:
            return self._resident.index_select(0, rows)
        return torch.from_numpy(self._images[rows.cpu().numpy()].read()).to(self._device)
