"""BiC: Large Scale Incremental Learning (Wu et al., CVPR 2019), in the authors' form.

Their weight decay shrinks with the share of tasks done. A learner never knows how many tasks will
come, so here it is constant.
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from sril.data.images import ImageSet, rows_by_class
from sril.methods.base import Task
from sril.methods.incremental import Increment, Incremental
from sril.methods.rehearsal import LinearSettings
from sril.methods.trained import Share
from sril.methods.validation import Validation
from sril.methods.wa import LogitDistillation
from sril.networks.backbone import Backbone
from sril.networks.classifiers import Classifier, TrainedHead
from sril.networks.heads import Head, Network
from sril.training.stage import Batch, Objective, Schedule, Signals, Stage, paused

_SHIFT_PENALTY = 0.05


class BicSettings(LinearSettings):
    epochs: int = Field(250, ge=1)
    lr_drops: tuple[Share, ...] = (100 / 250, 150 / 250, 200 / 250)
    weight_decay: float = Field(2e-4, ge=0)
    correction_share: Share = 0.1
    correction_epochs: int = Field(200, ge=1)
    correction_lr: float = Field(0.1, gt=0)

    pretrained_defaults: ClassVar[dict[str, Any]] = {
        **LinearSettings.pretrained_defaults,
        "correction_epochs": 10,
        "correction_lr": 0.01,
    }


class BiasCorrection(Objective):
    """Fits a scale and a shift for the logits of the added classes."""

    added: Tensor

    def __init__(self, network: Network, known_classes: int) -> None:
        super().__init__(network)
        network.eval()
        active = network.head.active
        self.register_buffer("added", active & (torch.arange(len(active)) >= known_classes))
        self.scale, self.shift = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(0.0))

    def forward(self, batch: Batch) -> Signals:
        logits = self.network(batch.images).logits
        corrected = torch.where(self.added, self.scale * logits + self.shift, logits)
        loss = F.cross_entropy(corrected, batch.labels) + _SHIFT_PENALTY * self.shift.square()
        return {"loss": loss, "scale": self.scale.clone(), "shift": self.shift.clone()}

    @torch.no_grad()
    def corrected_head(self) -> Head:
        head = deepcopy(self.network.head)
        weight, bias = head.get_parameter("weight"), head.get_parameter("bias")
        weight[self.added] *= self.scale
        bias[self.added] = self.scale * bias[self.added] + self.shift
        return head


class Bic(Incremental):
    Settings = BicSettings
    settings: BicSettings
    summary = "Distil the logits, then correct the new classes' bias on a balanced split."

    def __init__(self, settings: BicSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.corrected = deepcopy(self.network.head)

    def teacher(self) -> Network:
        return deepcopy(Network(self.network.backbone, self.corrected))

    def head_classifier(self) -> Classifier:
        return TrainedHead(self.corrected)

    def increment(self, task: Task, teacher: Network) -> Increment:
        return LogitDistillation(self.network, teacher, task)

    def main_stage(self, task: Task, objective: Objective) -> Stage:
        stage = super().main_stage(task, objective)
        return replace(stage, images=stage.images[~self._set_aside(task, stage.images)])

    def train_task(self, task: Task) -> None:
        super().train_task(task)
        correction, chosen = BiasCorrection(self.network, task.known_classes), self.settings
        images = task.images + self.memory.images
        images = images[self._set_aside(task, images)]
        # With only new classes or only old ones, the best correction would be without bound.
        if len(set(images.labels < task.known_classes)) == 2:
            schedule = Schedule(
                chosen.correction_epochs,
                chosen.batch_size,
                chosen.correction_lr,
                "steps",
                drops=(0.3, 0.6, 0.8, 0.9),
            )
            with paused(self.network.parameters()):
                task.train(
                    self.stage("correction", correction, images, schedule).with_weight_decay(0)
                )
        self.corrected = correction.corrected_head()

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        self.corrected.keep_classes(torch.from_numpy(np.flatnonzero(new_label_of >= 0)))
        return super().forget(new_label_of, photos, task)

    def _set_aside(self, task: Task, images: ImageSet) -> np.ndarray:
        """The same number of each class, and never more than half of one."""
        aside = np.zeros(len(images), bool)
        if 0 < task.known_classes < task.classes:
            wanted = max(
                round(self.settings.correction_share * self.settings.quota(task.classes)), 1
            )
            for rows in rows_by_class(images.labels).values():
                aside[rows[::-1][: min(wanted, len(rows) // 2)]] = True
        return aside
