"""The settings of training, and the stages that they describe."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import nn

from sril.data.images import ImageSet
from sril.parts.base import PartSettings
from sril.training.augment import Augmentation, Crop
from sril.training.objective import Objective
from sril.training.optimiser import Algorithm, Optimiser, ParameterGroup, suitable_lr_scale
from sril.training.stage import Decay, Schedule, Stage

Share = Annotated[float, Field(gt=0, lt=1)]
FIRST_TASK_TWINS = {"epochs": "first_epochs", "lr": "first_lr"}
"""Asking for a setting on the left covers the first task too, unless its twin is also given."""


class TrainingSettings(PartSettings):
    epochs: int = Field(160, ge=1)
    first_epochs: int | None = Field(None, ge=1)
    batch_size: int = Field(128, ge=2, le=2**16)
    optimizer: Algorithm = "sgd"
    lr: float = Field(0.1, gt=0)
    first_lr: float | None = Field(None, gt=0)
    backbone_lr_scale: float | None = Field(1.0, ge=0)
    """None suits SGD's rate to the size of the backbone's weights."""
    warmup: float = Field(0.0, ge=0, lt=1)
    decay: Decay = "cosine"
    lr_drops: tuple[Share, ...] = (0.5, 0.75)
    lr_drop_factor: float = Field(0.1, gt=0, le=1)
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(5e-4, ge=0)
    gradient_clamp: float | None = Field(5.0, gt=0)
    freeze_batch_norm: bool = False

    crop: Crop = "pad"
    flip: bool = True
    brightness: float = Field(63 / 255, ge=0, le=1)
    auto_augment: bool = False
    cutout: float = Field(0.0, ge=0, lt=1)

    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "batch_size": 32,
        "backbone_lr_scale": None,
        "weight_decay": 1e-4,
        "gradient_clamp": 5.0,
        "decay": "cosine",
        "crop": "resize",
    }

    def unused(self) -> dict[str, str]:
        stepped = () if self.decay == "steps" else ("lr_drops", "lr_drop_factor", "first_lr_drops")
        return super().unused() | dict.fromkeys(stepped, f"decay = {self.decay!r}")

    def schedule(self, first_task: bool) -> Schedule:
        """The schedule of a task's main stage."""
        return Schedule(
            (self.first_epochs if first_task else None) or self.epochs,
            self.batch_size,
            (self.first_lr if first_task else None) or self.lr,
            self.decay,
            drops=self.lr_drops,
            drop_factor=self.lr_drop_factor,
            warmup=self.warmup,
        )

    def augmentation(self) -> Augmentation:
        return Augmentation(self.crop, self.flip, self.brightness, self.auto_augment, self.cutout)

    def stage(self, name: str, objective: Objective, images: ImageSet, schedule: Schedule) -> Stage:
        """A stage with these settings' optimiser and augmentation."""
        scale = self.backbone_lr_scale
        if scale is None:
            scale = suitable_lr_scale(objective.network.backbone) if self.optimizer == "sgd" else 1
        if self.freeze_batch_norm:
            for layer in objective.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()
        optimiser = Optimiser(
            self.optimizer,
            self.momentum,
            self.weight_decay,
            self.gradient_clamp or math.inf,
            groups=(ParameterGroup("network.backbone.*", lr_scale=scale),),
        )
        return Stage(name, objective, images, schedule, optimiser, self.augmentation())
