"""SLCA (Zhang et al., ICCV 2023): the whole ViT learns slowly, and then the head is aligned."""

import math
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from sril.methods.pretrained.base import Pretrained, PretrainedSettings
from sril.networks.backbone import Backbone
from sril.networks.classifiers import Classifier, TrainedHead
from sril.networks.encoders import FinalEmbedding
from sril.networks.heads import Head, LinearHead
from sril.networks.steering import Steering
from sril.parts.closed_form.gaussians import ClassGaussians
from sril.parts.optimisation import Share
from sril.parts.pretrained.alignment import NormalisedLogits, equally_many, head_alone
from sril.parts.pretrained.local import grown, has_rivals
from sril.training.optimiser import Optimiser
from sril.training.stage import Decay, Schedule, Stage
from sril.training.task import Task


class SlcaSettings(PretrainedSettings):
    lr: float = Field(1e-3, gt=0)
    backbone_lr_scale: float | None = Field(3e-3, ge=0)
    decay: Decay = "steps"
    lr_drops: tuple[Share, ...] = (0.9,)
    alignment_epochs: int = Field(5, ge=1)
    alignment_lr: float = Field(0.01, gt=0)
    alignment_samples: int = Field(256, ge=2, le=2**16)
    """Drawn for each class in each epoch. It is the batch size too."""

    benchmark_defaults: ClassVar[dict[str, Any]] = {
        "epochs": 20,
        "batch_size": 128,
        "lr": 0.01,
        "backbone_lr_scale": 0.01,
    }


class DatedGaussians(ClassGaussians):
    tasks: Tensor
    """(classes,): the last task that taught each class, from 1."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_buffer("tasks", torch.zeros(0, dtype=torch.int64))

    def draw(self, samples: int) -> Tensor:
        """(classes, samples, width). The older a class, the more its mean is shrunk."""
        means = self.means * (0.9 + 0.1 * self.tasks / self.tasks.max())[:, None]
        return torch.stack([mean + self.offsets(c, samples) for c, mean in enumerate(means)])


class Slca(Pretrained):
    Settings = SlcaSettings
    settings: SlcaSettings
    summary = "The whole ViT at a low rate; the head is aligned on each class's Gaussian."

    def __init__(self, settings: SlcaSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.head: Head = LinearHead(backbone.width)
        self.aligned: Head = LinearHead(backbone.width)
        # A model folder reads what is under this name only to learn or forget.
        self.archive: Any = nn.ModuleDict({"gaussians": DatedGaussians(backbone.width)})

    def train_task(self, task: Task) -> None:
        grown(self.head, task.classes)
        if has_rivals(task):
            task.train(self.settings.local_stage(task, self.backbone, Steering(), self.head))
        gaussians = self.archive.gaussians
        gaussians.add(task.embed(self.encoder(), task.images), task.images.labels, task.classes)
        gaussians.tasks[task.taught_classes] = task.number + 1
        # The aligned head only predicts. The next task goes on from the unaligned one.
        self.aligned = deepcopy(self.head)
        if task.number:
            for epoch in range(self.settings.alignment_epochs):
                task.train(self.alignment_epoch(epoch))

    def alignment_epoch(self, epoch: int) -> Stage:
        """Each epoch is a stage of its own, so that only one epoch's draws are in memory."""
        settings, gaussians = self.settings, self.archive.gaussians
        epochs, samples = settings.alignment_epochs, settings.alignment_samples
        part = epoch / epochs, (epoch + 1) / epochs
        return Stage(
            f"alignment {epoch + 1}",
            NormalisedLogits(head_alone(self.aligned, self.backbone), gaussians.tasks),
            equally_many(gaussians.draw(samples), np.arange(len(gaussians.means))),
            Schedule(epochs, samples, settings.alignment_lr, part=part),
            Optimiser("sgd", settings.momentum, settings.weight_decay, math.inf),
        )

    def encoder(self) -> nn.Module:
        return FinalEmbedding(self.backbone)

    def classifiers(self) -> dict[str, Classifier]:
        return {"cnn": TrainedHead(self.aligned)}
