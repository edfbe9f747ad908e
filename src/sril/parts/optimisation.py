"""The settings of training, and the stages that they describe."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import nn

from sril.data.images import ImageSet
from sril.networks.backbone import Backbone
from sril.networks.lora import add_delta
from sril.parts.base import PartSettings
from sril.training.augment import Augmentation, Crop, Policy
from sril.training.objective import Objective
from sril.training.optimiser import Algorithm, Optimiser, ParameterGroup, suitable_lr_scale
from sril.training.stage import Decay, Schedule, Stage

Share = Annotated[float, Field(gt=0, lt=1)]
FIRST_TASK_TWINS = {"epochs": "first_epochs", "lr": "first_lr"}
"""Asking for a setting on the left covers the first task too, unless its twin is also given."""
WITHOUT_EFFECT_ON_A_DELTA = (
    "optimizer",
    "lr",
    "first_lr",
    "finetune_lr",
    "backbone_lr_scale",
    "first_muon",
    "freeze_batch_norm",
)
_WINDOW = 0.75
"""A window's side as a share of the image's, unless `training_size` is given."""
_LORA_PLUS = ParameterGroup("*.delta.up", lr_scale=4)
"""The factor that starts at zero learns faster (Hayou et al., 2024)."""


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

    lora_rank: int = Field(0, ge=0, le=1024)
    """If set, the backbone is frozen, and a delta of this rank trains in its place."""
    lora_blocks: int = Field(8, ge=1)
    lora_lr: float = Field(1e-3, gt=0)
    """With a delta, every stage trains by AdamW at this rate."""

    training_size: int | None = Field(None, ge=8)
    crop: Crop = "pad"
    flip: bool = True
    brightness: float = Field(63 / 255, ge=0, le=1)
    auto_augment: Policy = False
    cutout: float = Field(0.0, ge=0, lt=1)

    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "batch_size": 32,
        "backbone_lr_scale": None,
        "weight_decay": 1e-4,
        "gradient_clamp": 5.0,
        "decay": "cosine",
        "crop": "resize",
    }
    lora_plus: ClassVar[bool] = False
    """It learns faster and forgets faster, so it suits a method that copies each task's delta."""
    lora_defaults: ClassVar[dict[str, Any]] = {
        "first_epochs": 4,
        "epochs": 3,
        "batch_size": 16,
        "warmup": 0.1,
    }
    online_defaults: ClassVar[dict[str, Any]] = {
        "epochs": 1,
        "first_epochs": None,
        "batch_size": 10,
        "lr": 0.1,
        "first_lr": None,
        "decay": "constant",
        "warmup": 0.0,
        "momentum": 0.0,
        "weight_decay": 0.0,
    }

    def unused(self) -> dict[str, str]:
        stepped = () if self.decay == "steps" else ("lr_drops", "lr_drop_factor", "first_lr_drops")
        rates = WITHOUT_EFFECT_ON_A_DELTA if self.lora_rank else ("lora_blocks", "lora_lr")
        return (
            super().unused()
            | dict.fromkeys(stepped, f"decay = {self.decay!r}")
            | dict.fromkeys(rates, f"lora_rank = {self.lora_rank}")
        )

    def prepare(self, backbone: Backbone) -> None:
        if self.lora_rank:
            add_delta(backbone, self.lora_rank, self.lora_blocks)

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
        backbone, augmentation = objective.network.backbone, self.augmentation()
        algorithm, scale = self.optimizer, self.backbone_lr_scale
        if self.lora_rank:
            algorithm, scale, schedule = "adamw", 1, replace(schedule, lr=self.lora_lr)
        elif scale is None:
            scale = suitable_lr_scale(backbone) if algorithm == "sgd" else 1
        whole = backbone.spec.image_size
        side = self.training_size or (round(_WINDOW * whole) if self.crop == "window" else whole)
        if side < whole:
            augmentation = replace(augmentation, side=backbone.allow_side(side))
        if self.freeze_batch_norm:
            for layer in objective.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()
        faster = (_LORA_PLUS,) if self.lora_plus else ()
        optimiser = Optimiser(
            algorithm,
            self.momentum,
            self.weight_decay,
            self.gradient_clamp or math.inf,
            groups=(*faster, ParameterGroup("network.backbone.*", lr_scale=scale)),
        )
        return Stage(name, objective, images, schedule, optimiser, augmentation)
