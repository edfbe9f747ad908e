"""What a stage minimises, and the batch that it is given."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sril.networks.heads import Network
from sril.training import ranks

Signals = dict[str, Tensor]
"""Scalars from one step, by name. `loss` is minimised, and the mean of each is reported."""
Gradients = dict[str, Tensor]
"""The loss's gradient for each trained parameter, by its name in the objective."""


class Replayed(NamedTuple):
    """A batch drawn from memory."""

    images: Tensor
    """(size, 3, side, side), augmented afresh."""
    labels: Tensor
    slots: Tensor
    """(size,): each image's row in the memory."""
    weight: Tensor
    """A scalar to multiply its loss by: 1, or 0 while memory is empty and these are stand-ins."""


class Batch(NamedTuple):
    images: Tensor
    """(batch, 3, side, side), augmented, from 0 to 1. In a stage over features, (batch, width)."""
    labels: Tensor
    """(batch,): each sample's class."""
    companions: Tensor | None = None
    """(batch * k, 3, side, side): the k images that `Stage.companions` names for each sample."""
    ids: Tensor | None = None
    """(batch,): each sample's row in `Stage.images`."""
    pixels: Tensor | None = None
    """(batch, side, side, 3), from 0 to 255: the samples as read, before augmentation."""
    replayed: tuple[Replayed, ...] = ()
    """The batches that `Stage.memory` asks for."""
    slots: Tensor | None = None
    """(batch,): the row of that memory which each sample takes, or one past its capacity."""


class Objective(nn.Module):
    """A loss, and rules for the update. Every parameter in it that requires a gradient trains.

    A step calls `forward`, `edit_gradients`, `before_update`, the optimiser and `after_update`, in
    that order. It may be compiled once and reused for later tasks. So its shapes must be fixed, it
    must not read a value back from a tensor, and numbers that change between tasks must be buffers.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.train()

    def forward(self, batch: Batch) -> Signals:
        """The classification loss alone, unless overridden."""
        logits = self.network(batch.images).logits
        return {"loss": self.network.head.losses(logits, batch.labels).mean()}

    def edit_gradients(self, gradients: Gradients, batch: Batch) -> Gradients:
        """The gradients to apply in place of the loss's. It may run the network again."""
        return gradients

    def trained_parameters(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def gradients_of(self, loss: Tensor) -> Gradients:
        """The gradients of a scalar, as the loop takes them: averaged over all processes."""
        trained = self.trained_parameters()
        with torch.autocast(loss.device.type, enabled=False):
            gradients = torch.autograd.grad(loss, list(trained.values()))
        return dict(zip(trained, ranks.means(gradients), strict=True))

    def update_scales(self) -> dict[str, Tensor]:
        """By parameter name, a factor on its update. 0 freezes an entry, decay included."""
        return {}

    def decay_origins(self) -> dict[str, Tensor]:
        """By parameter name, what weight decay pulls towards in place of zero."""
        return {}

    def before_update(self, signals: Signals) -> None:
        """Edit weights in place, after the gradients are known and before they are applied."""

    def after_update(self, gradients: Gradients, lr: Tensor) -> None:
        """Edit weights or buffers in place, once `gradients` are applied at the rate `lr`."""


@contextmanager
def paused(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Leave these parameters out of any stage that trains meanwhile."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
