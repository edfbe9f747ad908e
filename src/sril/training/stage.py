"""What a method hands to the loop: an objective, its samples, a schedule and an optimiser."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from sril.data.images import ImageSet, key_of
from sril.training.augment import Augmentation
from sril.training.objective import Objective
from sril.training.optimiser import Optimiser

Decay = Literal["cosine", "quarter-cosine", "linear", "steps", "constant"]


@dataclass(frozen=True)
class Schedule:
    """A stage's length, and its learning rate at each step."""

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
    warmup: float = 0.0
    """The share of the run over which the rate rises in a straight line from 0."""

    def steps_per_epoch(self, images: int) -> int:
        return math.ceil(images / self.batch_size)

    def steps(self, images: int) -> int:
        start, end = (round(at * self.epochs * self.steps_per_epoch(images)) for at in self.part)
        return self.length or max(end - start, 1)

    def rates(self, steps: int) -> Tensor:
        """(steps,): the learning rate of each step."""
        start, end = self.part
        elapsed = start + (end - start) * torch.arange(steps, dtype=torch.float64) / steps
        drops = torch.tensor(self.drops, dtype=torch.float64)
        factor = {
            "cosine": (1 + torch.cos(math.pi * elapsed)) / 2,
            "quarter-cosine": torch.cos(0.495 * math.pi * elapsed),
            "linear": 1 - elapsed,
            "steps": self.drop_factor ** (elapsed[:, None] >= drops).sum(1).double(),
            "constant": torch.ones(steps),
        }[self.decay]
        if self.warmup:
            factor = factor * ((elapsed + (end - start) / steps) / self.warmup).clamp(max=1)
        return (self.lr * factor).float()


@dataclass(frozen=True)
class FeatureSet:
    """Labelled vectors, for a stage that trains without images, such as a head's alignment."""

    features: Tensor
    """(samples, width)"""
    labels: np.ndarray
    """(samples,), int64"""

    def __len__(self) -> int:
        return len(self.labels)

    def fingerprint(self) -> str:
        values = self.features.detach().float().numpy()
        return key_of(values.tobytes() + self.labels.tobytes()).hex()


@dataclass(frozen=True)
class MemoryBatches:
    """Batches that each step draws at random from a memory, beside its own."""

    images: ImageSet
    """What the memory holds as the stage starts."""
    batch_size: int
    draws: int = 1
    capacity: int = 0
    """If set, each step then offers its samples to the memory, a reservoir of this size."""
    offers: int = 0
    """How many the reservoir has had before this stage."""

    def fingerprint(self) -> str:
        return repr(vars(self) | {"images": self.images.fingerprint()})


@dataclass(frozen=True)
class Stage[SamplesT: (ImageSet, FeatureSet)]:
    """One run of the training loop."""

    name: str
    """Unique within a task: it seeds the stage and names its checkpoint."""
    objective: Objective
    images: SamplesT
    schedule: Schedule
    optimiser: Optimiser
    augmentation: Augmentation | None = None
    """None passes the samples on as they are, which is what features need."""
    companions: Callable[[int], Tensor] | None = None
    """From an epoch's number, (len(images), k): the rows that join each row in its batch."""
    after_epoch: Callable[[int], None] | None = None
    """Told each epoch's number as it ends. It may call `Task.train_nested`."""
    memory: MemoryBatches | None = None

    def with_weight_decay(self, weight_decay: float) -> Self:
        return replace(self, optimiser=replace(self.optimiser, weight_decay=weight_decay))

    def with_muon(self, muon: float) -> Self:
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
