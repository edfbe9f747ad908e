"""DER: Dynamically Expandable Representation (Yan et al., CVPR 2021), as in PyCIL: no pruning."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.plugin import Offer
from sril.methods.rehearsal.base import LinearSettings, Rehearsal
from sril.networks.expansion import expanded, shaped_like
from sril.parts.auxiliary import WithAuxiliaryHead
from sril.parts.heads import align_weights
from sril.parts.optimisation import Share, TrainingSettings
from sril.training.objective import Objective
from sril.training.stage import Schedule
from sril.training.task import Task


class DerSettings(LinearSettings):
    epochs: int = Field(170, ge=1)
    lr_drops: tuple[Share, ...] = (80 / 170, 120 / 170, 150 / 170)
    weight_decay: float = Field(2e-4, ge=0)
    first_epochs: int | None = Field(200, ge=1)
    first_lr_drops: tuple[Share, ...] = (60 / 200, 120 / 200, 170 / 200)
    first_weight_decay: float = Field(5e-4, ge=0)

    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "first_weight_decay": TrainingSettings.pretrained_defaults["weight_decay"],
    }

    def schedule(self, first_task: bool) -> Schedule:
        schedule = super().schedule(first_task)
        return replace(schedule, drops=self.first_lr_drops) if first_task else schedule


def auxiliary_targets(task: Task) -> Tensor:
    """(classes,): the auxiliary head's labels: 0 for every old class, and one for each new."""
    targets, taught = torch.zeros(task.classes, dtype=torch.int64), task.taught_classes
    targets[taught] = torch.arange(1, len(taught) + 1)
    return targets


class Der(Rehearsal):
    Settings = DerSettings
    settings: DerSettings
    summary = "Freeze the backbones so far and add another for each task."
    offers = Offer.MEMORY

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
