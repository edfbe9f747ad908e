"""What methods that train a network and keep exemplars have in common."""

import sys
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from sril.data.images import ImageSet, rows_by_class, surviving
from sril.errors import SrilError
from sril.memory import Memory, herded, trimmed
from sril.methods.base import Method, MethodSettings, Task, Validation
from sril.methods.discriminant import fit_discriminant
from sril.methods.near_duplicates import similar_groups, typical_distance
from sril.methods.samples import Samples
from sril.networks.backbone import Backbone, unit
from sril.networks.classifiers import Classifier, Discriminant, NearestMean, OnColumns, TrainedHead
from sril.networks.encoders import FinalEmbedding, PooledLayersThenEmbedding
from sril.networks.heads import Head, LinearHead, LocalSimilarityHead, Network
from sril.training.augment import Augmentation, Crop
from sril.training.stage import Decay, Objective, Optimiser, Schedule, Stage, suitable_lr_scale

UNLIMITED = sys.maxsize
_LARGEST_HELD_OUT_SHARE = 0.2
_HELD_OUT_GROUP_SIZE = 3


class RehearsalSettings(MethodSettings):
    backbone: str = "resnet18.a1_in1k"
    epochs: int = Field(160, ge=1)
    first_epochs: int | None = Field(None, ge=1)
    batch_size: int = Field(128, ge=2, le=2**16)
    lr: float = Field(0.1, gt=0)
    backbone_lr_scale: float | None = Field(1.0, ge=0)
    """None suits it to the size of the backbone's weights."""
    decay: Decay = "cosine"
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(5e-4, ge=0)
    gradient_clamp: float = Field(5.0, gt=0)

    crop: Crop = "pad"
    flip: bool = True
    brightness: float = Field(63 / 255, ge=0, le=1)

    memory: int = Field(20, ge=0)
    memory_total: int | None = Field(None, ge=1)
    holdout: int = Field(3, ge=0)

    head: Literal["linear", "lsc"] = "linear"
    proxies: int = Field(10, ge=1, le=1000)
    head_radius: float = Field(1.0, gt=0)
    head_scale: float = Field(1.0, gt=0)
    learn_head_scale: bool = True
    lsc_margin: float | None = Field(None, ge=0)
    classifier: Literal["cnn", "nme", "discriminant"] = "cnn"

    benchmark_defaults: ClassVar[dict[str, Any]] = {"holdout": 0}
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "first_epochs": 8,
        "epochs": 4,
        "batch_size": 32,
        "backbone_lr_scale": None,
        "weight_decay": 1e-4,
        "decay": "cosine",
        "crop": "resize",
        "head_scale": 8.0,
        "classifier": "discriminant",
    }

    def quota(self, classes: int) -> int:
        """Stored images a class, held-out ones included."""
        return self.memory if self.memory_total is None else self.memory_total // classes

    def require_room_for(self, classes: int) -> None:
        if self.memory_total is not None and self.memory_total < classes:
            raise SrilError(
                f"memory_total = {self.memory_total} cannot hold an image of each of {classes} "
                f"classes; the minimum is {classes}"
            )
        if self.classifier != "cnn" and not self.quota(classes):
            raise SrilError(f"{self.classifier} needs stored images; set memory, or classifier=cnn")

    def schedule(self, first_task: bool) -> Schedule:
        epochs = (self.first_epochs if first_task else None) or self.epochs
        return Schedule(epochs, self.batch_size, self.lr, self.decay)

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        stored = min(old_images, old_classes * self.quota(max(old_classes, 1)))
        schedule = self.schedule(first_task=not old_classes)
        return schedule.epochs * schedule.steps_per_epoch(new_images + stored)


class Rehearsal(Method):
    """Subclasses write `train_task`; herding, prototypes and held-out photos are done here."""

    settings: RehearsalSettings
    trains_weights = True
    validated_by = "held-out photos"

    def __init__(self, settings: RehearsalSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.network = Network(backbone, self.make_head(backbone.width))
        self.memory = Memory(backbone.spec.image_size)
        self.held_out = Memory(backbone.spec.image_size)
        self.nearest_mean = NearestMean()
        self.discriminant = Discriminant()

    def train_task(self, task: Task) -> None:
        """Grow the head and run the stages. `self.memory` holds the earlier tasks' exemplars."""
        raise NotImplementedError

    def make_head(self, width: int) -> Head:
        chosen = self.settings
        if chosen.head == "linear":
            return LinearHead(width)
        return LocalSimilarityHead(
            width,
            chosen.proxies,
            chosen.head_radius,
            chosen.head_scale,
            chosen.learn_head_scale,
            chosen.lsc_margin,
        )

    def stage(self, name: str, objective: Objective, images: ImageSet, schedule: Schedule) -> Stage:
        """A stage with this method's optimiser and augmentation."""
        chosen = self.settings
        scale = chosen.backbone_lr_scale
        if scale is None:
            scale = suitable_lr_scale(self.network.backbone)
        optimiser = Optimiser(chosen.momentum, chosen.weight_decay, chosen.gradient_clamp, scale)
        augmentation = Augmentation(chosen.crop, chosen.flip, chosen.brightness)
        return Stage(name, objective, images, schedule, optimiser, augmentation)

    def main_stage(self, task: Task, objective: Objective) -> Stage:
        """The task's images and the memory, shuffled together."""
        schedule = self.settings.schedule(first_task=not task.number)
        return self.stage("main", objective, task.images + self.memory.images, schedule)

    def exemplars(self, task: Task) -> ImageSet:
        """The memory, with this task's classes herded under the network as it is now."""
        quota, stored = self.settings.quota(task.classes), self.memory.images
        if quota == UNLIMITED:
            return stored + task.images
        if quota:
            taught = np.isin(stored.labels, task.taught_classes)
            candidates = stored[taught] + task.images
            embeddings = self.embed(task, candidates)
            stored = stored[~taught] + herded(candidates, embeddings, quota)
        held_out = np.bincount(self.held_out.images.labels, minlength=task.classes)
        return trimmed(stored, quota - held_out)

    def learn(self, task: Task) -> Validation | None:
        self._hold_out(task)
        self.train_task(task)
        self.memory.store(self.exemplars(task))
        return self._refit_and_validate(task)

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        self.network.head.keep_classes(torch.from_numpy(np.flatnonzero(new_label_of >= 0)))
        for memory in (self.memory, self.held_out):
            images = memory.images.relabelled(new_label_of)
            memory.store(images[surviving(images.keys, images.labels, photos)])
        return self._refit_and_validate(task)

    def embed(self, task: Task, images: ImageSet) -> Tensor:
        """The network's own embeddings."""
        return task.embed(FinalEmbedding(self.network.backbone), images)

    def encoder(self) -> nn.Module:
        pooled = self.settings.classifier == "discriminant"
        return (PooledLayersThenEmbedding if pooled else FinalEmbedding)(self.network.backbone)

    def classifiers(self) -> dict[str, Classifier]:
        width = self.network.backbone.width
        own, pooled = slice(-width, None), slice(-width)
        offered: dict[str, Classifier] = {"cnn": OnColumns(TrainedHead(self.network.head), own)}
        if len(self.nearest_mean.prototypes):
            offered["nme"] = OnColumns(self.nearest_mean, own)
        if len(self.discriminant.means):
            offered["discriminant"] = OnColumns(self.discriminant, pooled)
        return dict(sorted(offered.items(), key=lambda item: item[0] != self.settings.classifier))

    @property
    def stored_images(self) -> int:
        return len(self.memory) + len(self.held_out)

    def _hold_out(self, task: Task) -> None:
        """Move a few of the task's photos, with all their near-duplicates, out of training."""
        share = int(_LARGEST_HELD_OUT_SHARE * self.settings.quota(task.classes))
        wanted = min(self.settings.holdout, share)
        held = trimmed(self.held_out.images, np.full(task.classes, wanted))
        taken = np.zeros(len(task.images), bool)
        if wanted:
            embeddings = self.embed(task, task.images)
            typical = typical_distance(embeddings)
            already = np.bincount(held.labels, minlength=task.classes)
            for label, rows in rows_by_class(task.images.labels).items():
                room = min(wanted - already[label], int(_LARGEST_HELD_OUT_SHARE * len(rows)))
                for group in similar_groups(embeddings[rows], typical, _HELD_OUT_GROUP_SIZE):
                    if len(group) <= room:
                        taken[rows[group]] = True
                        room -= len(group)
        self.held_out.store(held + task.images[taken])
        task.images = task.images[~taken]

    @torch.no_grad()
    def _refit_and_validate(self, task: Task) -> Validation | None:
        self.nearest_mean, self.discriminant = NearestMean(), Discriminant()
        if len(self.memory):
            self._fit_to_exemplars(task)
        if not len(self.held_out):
            return None
        classifier = next(iter(self.classifiers().values()))
        embeddings = task.embed(self.encoder(), self.held_out.images)
        return Validation.of(classifier, embeddings, self.held_out.keys, self.held_out.labels)

    def _fit_to_exemplars(self, task: Task) -> None:
        """Fit the classifiers that are not trained, on the memory and its mirror images."""
        views = (False, True) if self.settings.flip else (False,)
        embedded = torch.cat([task.embed(self.encoder(), self.memory.images, m) for m in views])
        labels, width = self.memory.labels.repeat(len(views)), self.network.backbone.width
        directions = Samples.of(unit(embedded[:, -width:]), labels, task.classes)
        self.nearest_mean = NearestMean(directions.class_means())
        if self.settings.classifier == "discriminant":
            pooled = Samples.of(embedded[:, :-width], labels, task.classes)
            self.discriminant = fit_discriminant(pooled)
