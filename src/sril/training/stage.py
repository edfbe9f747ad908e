"""What a method hands to the loop: an objective, images and a schedule."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from sril.data.images import ImageSet
from sril.networks.heads import Network
from sril.training.augment import Augmentation

Signals = dict[str, Tensor]
"""Scalars from one step. `loss` is minimised; the mean of each is reported."""
Decay = Literal["cosine", "steps", "constant"]
_WEIGHT_SIZE_AT_FULL_LR = 0.25


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    companions: Tensor | None = None
    """The images that `Stage.companions` names: the first sample's, then the second's."""


class Objective(nn.Module):
    """What a stage optimises: every parameter in it that requires a gradient.

    A step may be compiled once and reused for later tasks. So its shapes must be fixed, it must
    not read a value back from a tensor, and numbers that change between tasks must be buffers.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.train()

    def forward(self, batch: Batch) -> Signals:
        """The classification loss alone, unless overridden."""
        logits = self.network(batch.images).logits
        return {"loss": self.network.head.losses(logits, batch.labels).mean()}

    def update_scales(self) -> dict[str, Tensor]:
        """By parameter name, a factor on its update. 0 freezes an entry, decay included."""
        return {}

    def decay_origins(self) -> dict[str, Tensor]:
        """By parameter name, what weight decay pulls towards in place of zero."""
        return {}

    def before_update(self, signals: Signals) -> None:
        """Edit weights in place, after the gradients are known and before they are applied."""

    def after_update(self, gradients: dict[str, Tensor], lr: Tensor) -> None:
        """Edit weights or buffers in place. `gradients` are the loss's, by parameter name."""


@contextmanager
def paused(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Leave these out of any stage that trains meanwhile."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


@dataclass(frozen=True)
class Optimiser:
    """SGD with momentum and weight decay, on gradients clamped entry by entry."""

    momentum: float = 0.9
    weight_decay: float = 5e-4
    clamp: float = 5.0
    backbone_lr_scale: float = 1.0
    muon: float = 0.0
    """If set, convolutions instead move by this times their rate, as a share of their length."""


def suitable_lr_scale(backbone: nn.Module) -> float:
    """A factor on the learning rate that moves pretrained weights by a like share of their size.

    Under normalisation, SGD's relative step goes as 1 / size^2, and sizes differ 16-fold between
    checkpoints. A power of two stays the same from task to task, so nothing recompiles.
    """
    sizes = [w.detach().square().mean().sqrt() for w in backbone.parameters() if w.ndim > 1]
    ratio = float(torch.stack(sizes).median()) / _WEIGHT_SIZE_AT_FULL_LR
    return min(2.0 ** round(2 * math.log2(ratio)), 1.0)


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    lr: float
    decay: Decay = "cosine"
    part: tuple[float, float] = (0, 1)
    """Where this stage starts and ends, if several share one run of the learning rate."""
    drops: tuple[float, ...] = (0.5, 0.75)
    """With `steps` decay, the shares of the run after which the rate is cut."""
    drop_factor: float = 0.1
    length: int | None = None
    """A number of steps, in place of `epochs`."""

    def steps_per_epoch(self, images: int) -> int:
        return math.ceil(images / self.batch_size)

    def steps(self, images: int) -> int:
        start, end = (round(at * self.epochs * self.steps_per_epoch(images)) for at in self.part)
        return self.length or max(end - start, 1)

    def rates(self, steps: int) -> Tensor:
        """The learning rate of each step."""
        start, end = self.part
        elapsed = start + (end - start) * torch.arange(steps, dtype=torch.float64) / steps
        drops = torch.tensor(self.drops, dtype=torch.float64)
        factors = {
            "cosine": (1 + torch.cos(math.pi * elapsed)) / 2,
            "steps": self.drop_factor ** (elapsed[:, None] >= drops).sum(1).double(),
            "constant": torch.ones(steps),
        }
        return (self.lr * factors[self.decay]).float()


@dataclass(frozen=True)
class Stage:
    name: str
    """Unique within a task: it seeds the stage and names its checkpoint."""
    objective: Objective
    images: ImageSet
    schedule: Schedule
    optimiser: Optimiser
    augmentation: Augmentation
    companions: Callable[[int], Tensor] | None = None
    """From an epoch's number, the rows of `images` that go with each row: (images, companions)."""
    after_epoch: Callable[[int], None] | None = None
    """Told each epoch's number as it ends. It may train an interlude."""

    def with_weight_decay(self, weight_decay: float) -> "Stage":
        return replace(self, optimiser=replace(self.optimiser, weight_decay=weight_decay))

    def with_muon(self, muon: float) -> "Stage":
        return replace(self, optimiser=replace(self.optimiser, muon=muon))

    @property
    def steps_per_epoch(self) -> int:
        return self.schedule.steps_per_epoch(len(self.images))

    @property
    def steps(self) -> int:
        return self.schedule.steps(len(self.images))

    @property
    def trains_backbone(self) -> bool:
        return any(weight.requires_grad for weight in self.objective.network.backbone.parameters())
