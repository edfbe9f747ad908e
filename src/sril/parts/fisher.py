"""How much the earlier tasks' loss depends on each weight of a network."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sril.networks.heads import LinearHead, Network
from sril.parts.base import Part


def fixed_copies(tensors: Iterable[Tensor]) -> nn.ParameterList:
    """Tensors for a module to hold, which are saved and moved with it but never train."""
    return nn.ParameterList(nn.Parameter(t.detach().clone(), requires_grad=False) for t in tensors)


class Fisher(Part):
    """The diagonal of the Fisher information, shaped as the weights that train."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        trained = (weight for weight in network.backbone.parameters() if weight.requires_grad)
        self.backbone = fixed_copies(map(torch.zeros_like, trained))
        self.head = LinearHead(network.backbone.width).requires_grad_(False)

    def diagonals(self) -> list[Tensor]:
        """In the order of the network's parameters."""
        return list(self.parameters())

    def follow(self, head: nn.Module) -> None:
        """Take the capacity of a head that has grown."""
        self.head.reserve(len(head.get_parameter("weight")))

    def add(self, measured: Iterable[Tensor], kept: float, classes: int) -> None:
        """Mix in a task's, keeping that share of the old. Added classes' rows have no old."""
        kept_rows = kept * self.head.active.float()
        shares: list[Any] = [*[kept] * len(self.backbone), kept_rows[:, None], kept_rows]
        for diagonal, new, share in zip(self.diagonals(), measured, shares, strict=True):
            diagonal.lerp_(new, 1 - share)
        self.head.active[:classes] = True

    def forget(self, new_label_of: np.ndarray, photos: set[bytes]) -> None:
        self.head.keep_classes(torch.from_numpy(np.flatnonzero(new_label_of >= 0)))
