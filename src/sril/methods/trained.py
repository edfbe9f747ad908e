"""What every method that trains a network has in common."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field
from torch import nn

from sril.data.images import ImageSet, rows_by_class
from sril.methods.base import Method, MethodSettings, Task
from sril.methods.near_duplicates import similar_groups, typical_distance
from sril.networks.encoders import FinalEmbedding
from sril.networks.heads import Network
from sril.training.augment import Augmentation, Crop
from sril.training.stage import Decay, Objective, Optimiser, Schedule, Stage, suitable_lr_scale

LARGEST_HELD_OUT_SHARE = 0.2
_HELD_OUT_GROUP_SIZE = 3
Share = Annotated[float, Field(gt=0, lt=1)]


def first_task_twins(given: Mapping[str, Any]) -> dict[str, Any]:
    """Asking for `epochs` or `lr` means the first task too: the settings that this overrides."""
    return {f"first_{key}": given[key] for key in ("epochs", "lr") if key in given}


class TrainingSettings(MethodSettings):
    backbone: str = "resnet18.a1_in1k"
    epochs: int = Field(160, ge=1)
    first_epochs: int | None = Field(None, ge=1)
    batch_size: int = Field(128, ge=2, le=2**16)
    lr: float = Field(0.1, gt=0)
    first_lr: float | None = Field(None, gt=0)
    backbone_lr_scale: float | None = Field(1.0, ge=0)
    """None suits it to the size of the backbone's weights."""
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

    holdout: int = Field(3, ge=0)

    benchmark_defaults: ClassVar[dict[str, Any]] = {"holdout": 0}
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "batch_size": 32,
        "backbone_lr_scale": None,
        "weight_decay": 1e-4,
        "gradient_clamp": 5.0,
        "decay": "cosine",
        "crop": "resize",
    }

    def schedule(self, first_task: bool) -> Schedule:
        epochs = (self.first_epochs if first_task else None) or self.epochs
        lr = (self.first_lr if first_task else None) or self.lr
        return Schedule(
            epochs,
            self.batch_size,
            lr,
            self.decay,
            drops=self.lr_drops,
            drop_factor=self.lr_drop_factor,
        )

    def augmentation(self) -> Augmentation:
        return Augmentation(self.crop, self.flip, self.brightness, self.auto_augment, self.cutout)


class Trained(Method):
    settings: TrainingSettings
    network: Network
    trains_weights = True
    validated_by = "held-out photos"

    def stage(self, name: str, objective: Objective, images: ImageSet, schedule: Schedule) -> Stage:
        """A stage with this method's optimiser and augmentation."""
        chosen = self.settings
        scale = chosen.backbone_lr_scale
        if scale is None:
            scale = suitable_lr_scale(self.network.backbone)
        if chosen.freeze_batch_norm:
            for layer in objective.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()
        clamp = chosen.gradient_clamp or math.inf
        optimiser = Optimiser(chosen.momentum, chosen.weight_decay, clamp, scale)
        return Stage(name, objective, images, schedule, optimiser, chosen.augmentation())

    def choose_held_out(self, task: Task, wanted: np.ndarray) -> np.ndarray:
        """A mask of up to `wanted[label]` photos a class, each with all its near-duplicates."""
        taken = np.zeros(len(task.images), bool)
        if wanted[task.taught_classes].max() <= 0:
            return taken
        embeddings = task.embed(FinalEmbedding(self.network.backbone), task.images)
        typical = typical_distance(embeddings)
        for label, rows in rows_by_class(task.images.labels).items():
            room = min(wanted[label], int(LARGEST_HELD_OUT_SHARE * len(rows)))
            for group in similar_groups(embeddings[rows], typical, _HELD_OUT_GROUP_SIZE):
                if len(group) <= room:
                    taken[rows[group]] = True
                    room -= len(group)
        return taken
