"""BiC: Large Scale Incremental Learning (Wu et al., CVPR 2019), in the authors' form.

Their weight decay shrinks with the share of tasks done. A learner never knows how many tasks will
come, so here it is constant.
"""

from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from sril.data.images import ImageSet, rows_by_class
from sril.methods.rehearsal.base import LinearSettings, Rehearsal
from sril.networks.backbone import Backbone
from sril.networks.classifiers import TrainedHead
from sril.networks.heads import Head, Network
from sril.networks.sharing import snapshot
from sril.parts.increment import Increment, LogitDistillation
from sril.parts.optimisation import Share
from sril.parts.validation import Validation
from sril.training.objective import Batch, Objective, Signals, paused
from sril.training.stage import Schedule
from sril.training.task import Task

_SHIFT_PENALTY = 0.05


class BicSettings(LinearSettings):
    epochs: int = Field(250, ge=1)
    lr_drops: tuple[Share, ...] = (100 / 250, 150 / 250, 200 / 250)
    weight_decay: float = Field(2e-4, ge=0)
    correction_share: Share = 0.1
    correction_epochs: int = Field(200, ge=1)
    correction_lr: float = Field(0.1, gt=0)

    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "correction_epochs": 10,
        "correction_lr": 0.01,
    }

    def correction_schedule(self) -> Schedule:
        drops = (0.3, 0.6, 0.8, 0.9)
        return Schedule(
            self.correction_epochs, self.batch_size, self.correction_lr, "steps", drops=drops
        )


def set_aside(task: Task, images: ImageSet, each: float) -> np.ndarray:
    """A mask of the images to correct on: about `each` a class, and never more than half of one."""
    aside = np.zeros(len(images), bool)
    if 0 < task.known_classes < task.classes:
        for rows in rows_by_class(images.labels).values():
            aside[rows[::-1][: min(max(round(each), 1), len(rows) // 2)]] = True
    return aside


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


class Bic(Rehearsal):
    Settings = BicSettings
    settings: BicSettings
    summary = "Distil the logits, then correct the new classes' bias on a balanced split."

    def __init__(self, settings: BicSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        # This head predicts and teaches. The network's own goes on training uncorrected.
        self.corrected = deepcopy(self.network.head)

    def train_task(self, task: Task) -> None:
        network, chosen, teacher = self.network, self.settings, self.teacher()
        network.head.grow(task.classes)
        images = task.images + self.memory.images
        aside = set_aside(task, images, chosen.correction_share * chosen.quota(task.classes))
        task.train(self.main_stage(task, self.objective(task, teacher), images[~aside]))

        correction, balanced = BiasCorrection(network, task.known_classes), images[aside]
        # With only new classes or only old ones, the best correction would be without bound.
        if len(set(balanced.labels < task.known_classes)) == 2:
            stage = self.stage("correction", correction, balanced, chosen.correction_schedule())
            with paused(network.parameters()):
                task.train(stage.with_weight_decay(0))
        self.corrected = correction.corrected_head()

    def increment(self, task: Task, teacher: Network) -> Increment:
        return LogitDistillation(self.network, teacher, task)

    def teacher(self) -> Network:
        return snapshot(Network(self.network.backbone, self.corrected))

    def head_classifier(self) -> TrainedHead:
        return TrainedHead(self.corrected)

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        self.corrected.keep_classes(torch.from_numpy(np.flatnonzero(new_label_of >= 0)))
        return super().forget(new_label_of, photos, task)
