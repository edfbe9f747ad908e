"""DER: Dynamically Expandable Representation (Yan et al., CVPR 2021), as in PyCIL: no pruning."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from sril.methods.base import Task
from sril.methods.rehearsal import LinearSettings, Rehearsal
from sril.methods.trained import Share
from sril.methods.wa import align_weights
from sril.networks.expansion import expanded, members_of, shaped_like
from sril.networks.heads import LinearHead, Network, Output
from sril.training.stage import Batch, Objective, Schedule, Signals


class DerSettings(LinearSettings):
    epochs: int = Field(170, ge=1)
    lr_drops: tuple[Share, ...] = (80 / 170, 120 / 170, 150 / 170)
    weight_decay: float = Field(2e-4, ge=0)
    first_epochs: int | None = Field(200, ge=1)
    first_lr_drops: tuple[Share, ...] = (60 / 200, 120 / 200, 170 / 200)
    first_weight_decay: float = Field(5e-4, ge=0)

    pretrained_defaults: ClassVar[dict[str, Any]] = {
        **LinearSettings.pretrained_defaults,
        "first_weight_decay": LinearSettings.pretrained_defaults["weight_decay"],
    }

    def schedule(self, first_task: bool) -> Schedule:
        schedule = super().schedule(first_task)
        return replace(schedule, drops=self.first_lr_drops) if first_task else schedule


class WithAuxiliaryHead(Objective):
    """A second head, which reads the newest backbone alone, makes that one learn for itself."""

    targets: Tensor

    def __init__(self, network: Network, targets: Tensor) -> None:
        """`targets` gives, for each class, the auxiliary head's label."""
        super().__init__(network)
        self.newest_width = members_of(network.backbone)[-1].width
        self.auxiliary = LinearHead(self.newest_width)
        self.auxiliary.grow(int(targets.max()) + 1)
        self.register_buffer(
            "targets", F.pad(targets, (0, len(network.head.active) - len(targets)))
        )

    def auxiliary_loss(self, output: Output, labels: Tensor) -> Tensor:
        logits = self.auxiliary(output.embedding[:, -self.newest_width :])
        return F.cross_entropy(logits.float(), self.targets[labels])

    def forward(self, batch: Batch) -> Signals:
        output = self.network(batch.images)
        auxiliary = self.auxiliary_loss(output, batch.labels)
        return {
            "loss": F.cross_entropy(output.logits, batch.labels) + auxiliary,
            "auxiliary": auxiliary,
        }


def auxiliary_targets(task: Task) -> Tensor:
    """0 for every old class, and then one label for each new class."""
    targets, taught = torch.zeros(task.classes, dtype=torch.int64), task.taught_classes
    targets[taught] = torch.arange(1, len(taught) + 1)
    return targets


class Der(Rehearsal):
    Settings = DerSettings
    settings: DerSettings
    summary = "Freeze the backbones so far and add another for each task."

    def train_task(self, task: Task) -> None:
        if not task.known_classes:
            self.network.head.grow(task.classes)
            stage = self.main_stage(task, Objective(self.network))
            task.train(stage.with_weight_decay(self.settings.first_weight_decay))
            return
        self.network = expanded(self.network, task.classes)
        task.train(self.main_stage(task, WithAuxiliaryHead(self.network, auxiliary_targets(task))))
        align_weights(self.network.head, task.known_classes)

    def make_room(self, tensors: Mapping[str, Tensor]) -> None:
        self.network = shaped_like(tensors, "network", self.network.backbone)
