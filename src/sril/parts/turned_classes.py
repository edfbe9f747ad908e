"""Rotated images as classes of their own (Lee et al., 2020), for features that transfer."""

import torch
from torch.nn import functional as F

from sril.networks.heads import Head, Network
from sril.training.objective import Batch, Objective, Signals

_TURNS = 3


class TurnedClasses(Objective):
    """A share of each batch is turned by 90, 180 or 270 degrees, and each turn is a new class.

    `spare`, a head with no classes yet, learns those classes and is then thrown away.
    """

    def __init__(self, network: Network, spare: Head, share: float) -> None:
        super().__init__(network)
        self.classes, self.spare, self.share = network.head.classes, spare, share
        spare.grow(_TURNS * self.classes)

    def forward(self, batch: Batch) -> Signals:
        size = len(batch.labels)
        each = int(self.share * size / _TURNS)
        sizes = [size - _TURNS * each] + [each] * _TURNS
        turned = [part.rot90(turn, (2, 3)) for turn, part in enumerate(batch.images.split(sizes))]
        own = self.network(torch.empty_like(batch.images).copy_(torch.cat(turned)))
        with torch.autocast(own.logits.device.type, enabled=False):
            logits = torch.cat([own.logits, self.spare(own.embedding)], 1)
        starts = [0] + [own.logits.shape[1] + turn * self.classes for turn in range(_TURNS)]
        labels = [
            part + start for part, start in zip(batch.labels.split(sizes), starts, strict=True)
        ]
        return {"loss": F.cross_entropy(logits, torch.cat(labels))}
