"""What methods that train a network and keep exemplars have in common."""

import sys
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from sril.data.images import ImageSet
from sril.errors import SrilError
from sril.memory import Memory, herded, trimmed
from sril.methods.base import Task
from sril.methods.discriminant import fit_discriminant
from sril.methods.samples import Samples
from sril.methods.trained import LARGEST_HELD_OUT_SHARE, Trained, TrainingSettings
from sril.methods.validation import Validation
from sril.networks.backbone import Backbone, as_images, unit
from sril.networks.classifiers import Classifier, Discriminant, NearestMean, OnColumns, TrainedHead
from sril.networks.encoders import FinalEmbedding, PooledLayersThenEmbedding
from sril.networks.heads import Head, LinearHead, LocalSimilarityHead, Network
from sril.training.inference import Preparation, mirrored
from sril.training.stage import Decay, Objective, Stage

UNLIMITED = sys.maxsize


class RehearsalSettings(TrainingSettings):
    memory: int = Field(20, ge=0)
    memory_total: int | None = Field(None, ge=1)
    first_muon: float = Field(0.0, ge=0)

    head: Literal["linear", "lsc"] = "linear"
    proxies: int = Field(10, ge=1, le=1000)
    head_radius: float = Field(1.0, gt=0)
    head_scale: float = Field(1.0, gt=0)
    learn_head_scale: bool = True
    lsc_margin: float | None = Field(None, ge=0)
    classifier: Literal["cnn", "nme", "discriminant"] = "cnn"

    pretrained_defaults: ClassVar[dict[str, Any]] = {
        **TrainingSettings.pretrained_defaults,
        "first_epochs": 8,
        "epochs": 4,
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

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        stored = min(old_images, old_classes * self.quota(max(old_classes, 1)))
        return self.schedule(first_task=not old_classes).steps(new_images + stored)


class LinearSettings(RehearsalSettings):
    """What the papers with a linear head agree on."""

    head: Literal["linear"] = "linear"
    memory: int = Field(20, ge=1)
    decay: Decay = "steps"
    gradient_clamp: float | None = Field(None, gt=0)


class Rehearsal(Trained):
    """Subclasses write `train_task`; herding, prototypes and held-out photos are done here."""

    settings: RehearsalSettings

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

    def main_stage(self, task: Task, objective: Objective) -> Stage:
        """The task's images and the memory, shuffled together."""
        schedule = self.settings.schedule(first_task=not task.number)
        stage = self.stage("main", objective, task.images + self.memory.images, schedule)
        return stage if task.number else stage.with_muon(self.settings.first_muon)

    def exemplars(self, task: Task) -> ImageSet:
        """The memory, with this task's classes herded under the network as it is now."""
        quota, stored = self.settings.quota(task.classes), self.memory.images
        if quota == UNLIMITED:
            return stored + task.images
        if quota:
            taught = np.isin(stored.labels, task.taught_classes)
            candidates = stored[taught] + task.images
            embeddings = task.embed(FinalEmbedding(self.herding_backbone()), candidates)
            stored = stored[~taught] + herded(candidates, embeddings, quota)
        held_out = np.bincount(self.held_out.images.labels, minlength=task.classes)
        return trimmed(stored, quota - held_out)

    def herding_backbone(self) -> Backbone:
        return self.network.backbone

    def update_memory(self, task: Task) -> None:
        self.memory.store(self.exemplars(task))

    def learn(self, task: Task) -> Validation | None:
        self._hold_out(task)
        self.train_task(task)
        self.update_memory(task)
        return self._refit_and_validate(task)

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        self.network.head.keep_classes(torch.from_numpy(np.flatnonzero(new_label_of >= 0)))
        for memory in (self.memory, self.held_out):
            memory.forget(new_label_of, photos)
        return self._refit_and_validate(task)

    def embed(self, task: Task, images: ImageSet) -> Tensor:
        """The network's own embeddings."""
        return task.embed(FinalEmbedding(self.network.backbone), images)

    def views(self) -> tuple[Preparation, ...]:
        """How an image is shown to a classifier that is fitted in closed form."""
        return (as_images, mirrored) if self.settings.flip else (as_images,)

    def encoder(self) -> nn.Module:
        pooled = self.settings.classifier == "discriminant"
        return (PooledLayersThenEmbedding if pooled else FinalEmbedding)(self.network.backbone)

    def head_classifier(self) -> Classifier:
        return TrainedHead(self.network.head)

    def classifiers(self) -> dict[str, Classifier]:
        width = self.network.backbone.width
        own, pooled = slice(-width, None), slice(-width)
        offered: dict[str, Classifier] = {"cnn": OnColumns(self.head_classifier(), own)}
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
        share = int(LARGEST_HELD_OUT_SHARE * self.settings.quota(task.classes))
        wanted = min(self.settings.holdout, share)
        held = trimmed(self.held_out.images, np.full(task.classes, wanted))
        already = np.bincount(held.labels, minlength=task.classes)
        taken = self.choose_held_out(task, wanted - already)
        self.held_out.store(held + task.images[taken])
        task.images = task.images[~taken]

    @torch.no_grad()
    def _refit_and_validate(self, task: Task) -> Validation | None:
        self.nearest_mean, self.discriminant = NearestMean(), Discriminant()
        if len(self.memory):
            self.fit_to_exemplars(task)
        if not len(self.held_out):
            return None
        classifier = next(iter(self.classifiers().values()))
        embeddings = task.embed(self.encoder(), self.held_out.images)
        return Validation.of(classifier, embeddings, self.held_out.keys, self.held_out.labels)

    def fit_to_exemplars(self, task: Task) -> None:
        """Fit the classifiers that are not trained, on the memory and its mirror images."""
        views = self.views()
        embedded = torch.cat([task.embed(self.encoder(), self.memory.images, m) for m in views])
        labels, width = self.memory.labels.repeat(len(views)), self.network.backbone.width
        directions = Samples.of(unit(embedded[:, -width:]), labels, task.classes)
        self.nearest_mean = NearestMean(directions.class_means())
        if self.settings.classifier == "discriminant":
            # A photo and its mirror image are one sample, so a small class still counts as small.
            pooled = embedded[:, :-width].unflatten(0, (len(views), -1)).mean(0)
            self.discriminant = fit_discriminant(
                Samples.of(pooled, self.memory.labels, task.classes)
            )
