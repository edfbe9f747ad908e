"""What the methods on a pretrained ViT share: their settings, and what surrounds their stages."""

from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn

from sril.errors import SrilError, count
from sril.methods.base import Method, TrainedSettings
from sril.networks.backbone import Backbone
from sril.networks.catalogue import DEFAULT_VIT
from sril.networks.classifiers import Classifier, TrainedHead
from sril.networks.encoders import FinalEmbedding
from sril.networks.heads import Head, LinearHead
from sril.networks.sharing import freeze
from sril.networks.steering import Steered, Steering
from sril.parts.base import Preset
from sril.parts.closed_form.gaussians import ClassMeans
from sril.parts.hold_out import HeldOut, validate
from sril.parts.memory import UNLIMITED, trimmed
from sril.parts.pretrained.alignment import head_alone, taught_rows_stage
from sril.parts.pretrained.local import LocalCrossEntropy, grown, has_rivals
from sril.parts.validation import Validation
from sril.training.augment import Crop
from sril.training.optimiser import Algorithm
from sril.training.stage import Stage
from sril.training.task import Task

_PHOTOS_FOR_A_MEAN = 8


class PretrainedSettings(TrainedSettings):
    """The defaults are a short schedule for photos. `benchmark_defaults` holds the paper's."""

    backbone: str = DEFAULT_VIT
    epochs: int = Field(4, ge=1)
    batch_size: int = Field(16, ge=2, le=2**16)
    gradient_clamp: float | None = Field(None, gt=0)
    crop: Crop = "affine"
    flip: bool = False
    lora_rank: Literal[0] = 0
    freeze_batch_norm: Literal[False] = False

    benchmark_defaults: ClassVar[dict[str, Any]] = {"crop": "imagenet", "flip": True}

    @classmethod
    def preset(cls, table: Preset) -> dict[str, Any]:
        """These defaults are meant for a pretrained backbone already."""
        return {} if table == "pretrained_defaults" else super().preset(table)

    def prepare(self, backbone: Backbone) -> None:
        if not backbone.is_plain_vit:
            raise SrilError(
                f"this method needs a plain ViT with a class token, such as {DEFAULT_VIT}, "
                f"and the backbone {backbone.spec.architecture} is none"
            )

    def most_stored_images(self, classes: int) -> int:
        return classes * self.holdout

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        return self.schedule(first_task=not old_classes).steps(new_images)

    def local_stage(self, task: Task, vit: Backbone, steering: Steering, head: Head) -> Stage:
        """A task's main stage: local cross-entropy on its own images."""
        objective = LocalCrossEntropy(Steered(vit, steering), head, task)
        return self.stage("main", objective, task.images, self.schedule(not task.number))


class AdapterSettings(PretrainedSettings):
    adapter_width: int = Field(64, ge=1, le=4096)
    lr: float = Field(0.1, gt=0)

    benchmark_defaults: ClassVar[dict[str, Any]] = {"epochs": 20, "batch_size": 48, "lr": 0.01}


class AdamSettings(PretrainedSettings):
    optimizer: Algorithm = "adamw"
    lr: float = Field(1e-3, gt=0)
    weight_decay: float = Field(0.0, ge=0)


class SizedSettings(PretrainedSettings):
    """For a method whose paper must know in advance how many tasks will come."""

    planned_tasks: int = Field(10, ge=1, le=1000)

    def require_room_for_tasks(self, tasks: int) -> None:
        if tasks > self.planned_tasks:
            raise SrilError(
                f"this method is sized in advance for {count(self.planned_tasks, 'task')}, and "
                f"cannot learn {tasks}; start a new model or run with a larger planned_tasks"
            )


class Pretrained(Method):
    """A ViT, and held-out photos for the verdict. A subclass writes `train_task`."""

    settings: PretrainedSettings
    trains_weights = True
    needs_vit = True
    validated_by = "held-out photos"

    def __init__(self, settings: PretrainedSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.backbone = backbone
        self.held_out = HeldOut(backbone.spec.image_size)

    def train_task(self, task: Task) -> None:
        raise NotImplementedError

    def learn(self, task: Task) -> Validation | None:
        self.held_out.take_from(task, self.backbone, self.settings.holdout, UNLIMITED)
        self.train_task(task)
        return self.refit_and_validate(task)

    def can_validate(self, classes: int) -> bool:
        return self.settings.holdout > 0

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        super().forget(new_label_of, photos, task)
        for head in self.children():
            if isinstance(head, Head):
                head.keep_classes(torch.from_numpy(np.flatnonzero(new_label_of >= 0)))
        return self.refit_and_validate(task)

    def refit_and_validate(self, task: Task) -> Validation | None:
        [classifier] = self.classifiers().values()
        return validate(task, self.encoder(), classifier, self.held_out.images)


class SteeredWithHead(Pretrained):
    """A frozen ViT, a steering and a linear head. A subclass sets `steering`."""

    steering: Steering

    def __init__(self, settings: PretrainedSettings, backbone: Backbone) -> None:
        super().__init__(settings, freeze(backbone))
        self.head = LinearHead(backbone.width)
        self.class_means = ClassMeans(backbone.width)

    def train_steering(self, task: Task) -> None:
        """The paper's stages, for a task of two classes or more. The head has grown already."""
        task.train(self.settings.local_stage(task, self.backbone, self.steering, self.head))

    def train_task(self, task: Task) -> None:
        grown(self.head, task.classes)
        images = task.images
        if has_rivals(task):
            self.train_steering(task)
            images = trimmed(images, np.full(task.classes, _PHOTOS_FOR_A_MEAN))
        embeddings = task.embed(self.encoder(), images)
        # The papers' tasks bring several classes, all new. Any other must be set against the rest.
        taught, old_means = task.taught_classes, self.class_means.means
        if len(taught) < task.classes and (len(taught) == 1 or taught[0] < task.known_classes):
            network = head_alone(self.head, self.backbone)
            task.train(taught_rows_stage(task, network, embeddings, images.labels, old_means))
        self.class_means.add(embeddings, images.labels, task.classes)

    def encoder(self) -> nn.Module:
        return FinalEmbedding(Steered(self.backbone, self.steering))

    def classifiers(self) -> dict[str, Classifier]:
        return {"cnn": TrainedHead(self.head)}
