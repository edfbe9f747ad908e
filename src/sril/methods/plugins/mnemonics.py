"""Mnemonics Training (Liu et al., CVPR 2020): the exemplars' pixels are optimised after each task.

The paper unrolls training through the whole network; here it is through the head. Each step
moves a batch of exemplars, and the others stand in by their last embeddings. The published rate
then moves a pixel by 1e-5 grey levels in all, so each image's gradient is scaled to a unit size.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from sril.data.images import ImageSet, rows_by_class
from sril.methods.plugin import Offer, Plugin, PluginSettings
from sril.methods.rehearsal.base import Rehearsal
from sril.networks.backbone import as_images, unit
from sril.networks.encoders import FinalEmbedding
from sril.networks.heads import ABSENT, Network
from sril.parts.memory import Memory
from sril.training.objective import Batch, Objective, Signals, paused
from sril.training.stage import Schedule
from sril.training.task import Task

_INNER_STEPS = 3
_INNER_LR = 0.01


class MnemonicsSettings(PluginSettings):
    pixel_loss: Literal["unrolled", "prototypes"] = "unrolled"
    pixel_epochs: int = Field(50, ge=1)
    pixel_lr: float = Field(0.05, ge=0)
    """In grey levels a step, before momentum."""


class PixelTraining(Objective):
    """Moves some exemplars, so that a classifier fitted on all suits a batch of real images."""

    embeddings: Tensor
    labels: Tensor
    moving: Tensor
    start: Tensor
    turn: Tensor

    def __init__(
        self,
        network: Network,
        exemplars: ImageSet,
        embeddings: Tensor,
        moving: np.ndarray,
        settings: Any,
    ) -> None:
        super().__init__(network)
        network.eval()
        self.unrolls = settings.pixel_loss == "unrolled"
        self.register_buffer("embeddings", embeddings)
        self.register_buffer("labels", torch.tensor(exemplars.labels))
        self.register_buffer("moving", torch.from_numpy(np.flatnonzero(moving)))
        self.register_buffer("start", torch.from_numpy(exemplars[moving].read()).float())
        self.register_buffer("turn", torch.arange(min(settings.batch_size, len(self.start))))
        self.shifts = nn.Parameter(torch.zeros_like(self.start))

    def pixels(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return (self.start[rows] + self.shifts[rows]).clamp(0, 255)

    def forward(self, batch: Batch) -> Signals:
        pixels = self.pixels(self.turn)
        fresh, real = (self.network(each).embedding for each in (as_images(pixels), batch.images))
        embeddings = self.embeddings.index_copy(0, self.moving[self.turn], fresh)
        self.embeddings.copy_(embeddings.detach())
        with torch.autocast(real.device.type, enabled=False):
            losses = (self._unrolled if self.unrolls else self._by_prototypes)(
                embeddings, real, batch.labels
            )
        (gradient,) = torch.autograd.grad(losses.mean(), pixels)
        sizes = gradient.flatten(1).norm(dim=1) / math.sqrt(gradient[0].numel())
        downhill = gradient / sizes.clamp(min=torch.finfo().tiny)[:, None, None, None]
        return {
            # It has the loss's value, and the scaled gradient.
            "loss": losses.mean().detach() + (downhill * (pixels - pixels.detach())).sum(),
            "grey_levels_moved": (pixels - self.start[self.turn]).abs().mean(),
        }

    def _unrolled(self, embeddings: Tensor, real: Tensor, labels: Tensor) -> Tensor:
        head = self.network.head
        weights = {"weight": head.get_parameter("weight").detach().requires_grad_()}
        for _ in range(_INNER_STEPS):
            inner = head.losses(functional_call(head, weights, embeddings), self.labels).mean()
            (gradient,) = torch.autograd.grad(inner, weights["weight"], create_graph=True)
            weights = {"weight": weights["weight"] - _INNER_LR * gradient}
        return head.losses(functional_call(head, weights, real), labels)

    def _by_prototypes(self, embeddings: Tensor, real: Tensor, labels: Tensor) -> Tensor:
        """The released code's loss."""
        active = self.network.head.active
        sums = embeddings.new_zeros(len(active), real.shape[1]).index_add(
            0, self.labels, embeddings
        )
        cosines = F.linear(unit(real), unit(sums)).masked_fill(~active, ABSENT)
        return F.cross_entropy(cosines, labels, reduction="none")

    def after_update(self, gradients: dict[str, Tensor], lr: Tensor) -> None:
        self.turn.copy_((self.turn + len(self.turn)) % len(self.moving))


class Mnemonics(Plugin):
    Options = MnemonicsSettings
    summary = "Optimise the stored images' pixels, so that they stand for their classes better."
    needs = Offer.MEMORY

    def __init__(self, host: Rehearsal) -> None:
        super().__init__(host)
        # Float pixels, since steps are far smaller than a grey level.
        self.memory = host.memory = Memory(host.network.backbone.spec.image_size, torch.float32)

    @contextmanager
    def wrap_task(self, task: Task) -> Iterator[None]:
        yield
        stored = self.memory.images
        new, odd = np.isin(stored.labels, task.taught_classes), np.zeros(len(stored), bool)
        for rows in rows_by_class(stored.labels).values():
            odd[rows[1::2]] = True
        self._optimise(task, "new exemplars", new, np.ones_like(new), task.images)
        if self.settings.pixel_loss == "unrolled":
            # Old classes have no other images, so each half of their exemplars serves the other.
            for name, half in (("old exemplars", odd), ("other old exemplars", ~odd)):
                real = ~new & ~half
                self._optimise(task, name, ~new & half, ~real, self.memory.images[real])

    def _optimise(
        self, task: Task, name: str, moving: np.ndarray, fitted: np.ndarray, real: ImageSet
    ) -> None:
        if not (moving.any() and len(real)):
            return
        chosen, network, exemplars = self.settings, self.host.network, self.memory.images[fitted]
        embeddings = task.embed(FinalEmbedding(network.backbone), exemplars)
        objective = PixelTraining(network, exemplars, embeddings, moving[fitted], chosen)
        steps = chosen.pixel_epochs * math.ceil(moving.sum() / chosen.batch_size)
        schedule = Schedule(
            1,
            chosen.batch_size,
            chosen.pixel_lr,
            "steps",
            drops=(0.2, 0.4, 0.6, 0.8),
            drop_factor=0.5,
            length=steps,
        )
        with paused(network.parameters()):
            task.train(chosen.stage(name, objective, real, schedule).with_weight_decay(0))
        self.memory.pixels[moving] = objective.pixels().detach()
