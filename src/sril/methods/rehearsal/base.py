"""The parts that every rehearsal method holds, and what happens around its stages."""

from contextlib import ExitStack
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn

from sril.data.images import ImageSet
from sril.errors import SrilError
from sril.methods.base import Method, MethodSettings, TrainedSettings
from sril.methods.plugin import Offer
from sril.networks.backbone import Backbone, as_images, unit
from sril.networks.classifiers import Classifier, Discriminant, NearestMean, OnColumns, TrainedHead
from sril.networks.encoders import FinalEmbedding, PooledLayersThenEmbedding
from sril.networks.heads import Head, Network
from sril.networks.sharing import snapshot
from sril.parts.closed_form.discriminant import fit_discriminant
from sril.parts.closed_form.samples import Samples
from sril.parts.heads import HeadSettings
from sril.parts.hold_out import HeldOut, room_to_hold_out, validate
from sril.parts.increment import Increment
from sril.parts.memory import Memory, MemorySettings, herd, trimmed
from sril.parts.validation import Validation
from sril.training.inference import Preparation, mirrored
from sril.training.objective import Objective
from sril.training.stage import Decay, Schedule, Stage
from sril.training.task import Task


class RehearsalSettings(HeadSettings, MemorySettings, TrainedSettings):
    first_muon: float = Field(0.0, ge=0)
    classifier: Literal["cnn", "nme", "discriminant"] = "cnn"

    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "first_epochs": 8,
        "epochs": 4,
        "classifier": "discriminant",
    }

    def views(self) -> tuple[Preparation, ...]:
        """How an image is shown to a classifier that is fitted in closed form."""
        return (as_images, mirrored) if self.flip else (as_images,)

    def require_room_for(self, classes: int) -> None:
        super().require_room_for(classes)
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


class Rehearsal(Method):
    """A network, a herded memory, held-out photos, and classifiers fitted to the exemplars.

    A subclass writes `increment` to change the loss, and `train_task` to change the stages.
    """

    Settings: ClassVar[type[MethodSettings]] = RehearsalSettings
    settings: RehearsalSettings
    trains_weights = True
    validated_by = "held-out photos"
    offers = Offer.MEMORY | Offer.TEACHER

    def __init__(self, settings: RehearsalSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.network = Network(backbone, self.make_head(backbone.width))
        self.memory = Memory(backbone.spec.image_size)
        self.held_out = HeldOut(backbone.spec.image_size)
        self.nearest_mean = NearestMean()
        self.discriminant = Discriminant()

    # What a method writes.

    def train_task(self, task: Task) -> None:
        """Grow the head and run the stages. `self.memory` holds the earlier tasks' exemplars."""
        teacher = self.teacher()
        self.add_classes(task)
        task.train(self.main_stage(task, self.objective(task, teacher)))
        if task.known_classes:
            self.after_increment(task)

    def add_classes(self, task: Task) -> None:
        """Give the head a row for each added class."""
        self.network.head.grow(task.classes)

    def after_increment(self, task: Task) -> None:
        """What follows the main stage of a later task."""

    def increment(self, task: Task, teacher: Network) -> Increment:
        """The objective of a later task."""
        return Increment(self.network, teacher, task)

    def make_head(self, width: int) -> Head:
        return self.settings.new_head(width)

    def head_classifier(self) -> TrainedHead:
        """The classifier named `cnn`, before any plug-in wraps it."""
        return TrainedHead(self.network.head)

    # What it builds its stages from.

    def teacher(self) -> Network:
        """The network as it is now. Take it before the head grows."""
        return snapshot(self.network)

    def objective(self, task: Task, teacher: Network) -> Objective:
        """Classification alone in the first task, and `increment` in later ones."""
        return self.increment(task, teacher) if task.known_classes else Objective(self.network)

    def stage(self, name: str, objective: Objective, images: ImageSet, schedule: Schedule) -> Stage:
        """A stage with this method's optimiser and augmentation."""
        return self.settings.stage(name, objective, images, schedule)

    def main_stage(self, task: Task, objective: Objective, images: ImageSet | None = None) -> Stage:
        """The stage that plug-ins join. `images` default to the task's and the memory's."""
        for plugin in self.plugins if task.known_classes else ():
            if isinstance(objective, Increment):
                plugin.add_to_objective(task, objective)
            elif Offer.TEACHER in plugin.needs:
                raise SrilError(f"{type(plugin).__name__} needs a host that trains an Increment")
        images = task.images + self.memory.images if images is None else images
        stage = self.stage("main", objective, images, self.settings.schedule(not task.number))
        if not task.number:
            stage = stage.with_muon(self.settings.first_muon)
        for plugin in self.plugins:
            stage = plugin.wrap_stage(task, stage)
        return stage

    def exemplars(self, task: Task, backbone: Backbone | None = None) -> ImageSet:
        """The memory, with this task's classes herded under the network as it is now."""
        quota = self.settings.quota(task.classes)
        herded = herd(task, self.memory.images, backbone or self.network.backbone, quota)
        held_out = np.bincount(self.held_out.images.labels, minlength=task.classes)
        return trimmed(herded, quota - held_out)

    # What happens around the stages.

    def learn(self, task: Task) -> Validation | None:
        quota = self.settings.quota(task.classes)
        self.held_out.take_from(task, self.network.backbone, self.settings.holdout, quota)
        with ExitStack() as wrapped:
            for plugin in reversed(self.plugins):
                wrapped.enter_context(plugin.wrap_task(task))
            self.train_task(task)
            self.update_memory(task)
        return self.refit_and_validate(task)

    def can_validate(self, classes: int) -> bool:
        return room_to_hold_out(self.settings.holdout, self.settings.quota(classes)) > 0

    def update_memory(self, task: Task) -> None:
        self.memory.store(self.exemplars(task))

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        super().forget(new_label_of, photos, task)
        self.network.head.keep_classes(torch.from_numpy(np.flatnonzero(new_label_of >= 0)))
        return self.refit_and_validate(task)

    @torch.no_grad()
    def refit_and_validate(self, task: Task) -> Validation | None:
        self.nearest_mean, self.discriminant = NearestMean(), Discriminant()
        if len(self.memory):
            self.fit_to_exemplars(task)
        return self.validate(task)

    def validate(self, task: Task) -> Validation | None:
        classifier = next(iter(self.classifiers().values()))
        return validate(task, self.encoder(), classifier, self.held_out.images)

    def fit_to_exemplars(self, task: Task) -> None:
        """Fit the classifiers that are not trained, on the memory and its mirror images."""
        views = self.settings.views()
        embedded = torch.cat([task.embed(self.encoder(), self.memory.images, m) for m in views])
        labels, width = self.memory.labels.repeat(len(views)), self.network.backbone.width
        directions = Samples.of(unit(embedded[:, -width:]), labels, task.classes)
        self.nearest_mean = NearestMean(directions.class_means())
        if self.settings.classifier == "discriminant":
            # A photo and its mirror image are one sample, so a small class still counts as small.
            pooled = embedded[:, :-width].unflatten(0, (len(views), -1)).mean(0)
            samples = Samples.of(pooled, self.memory.labels, task.classes, width)
            self.discriminant = fit_discriminant(samples)

    # What predicts.

    def encoder(self) -> nn.Module:
        pooled = self.settings.classifier == "discriminant"
        return (PooledLayersThenEmbedding if pooled else FinalEmbedding)(self.network.backbone)

    def classifiers(self) -> dict[str, Classifier]:
        own = slice(-self.network.backbone.width, None)
        offered: dict[str, Classifier] = {"cnn": OnColumns(self.wrapped_head(), own)}
        if len(self.nearest_mean.prototypes):
            offered["nme"] = OnColumns(self.nearest_mean, own)
        if len(self.discriminant.means):
            pooled = slice(self.discriminant.means.shape[1])
            offered["discriminant"] = OnColumns(self.discriminant, pooled)
        return dict(sorted(offered.items(), key=lambda item: item[0] != self.settings.classifier))

    def wrapped_head(self) -> TrainedHead:
        classifier = self.head_classifier()
        for plugin in self.plugins:
            classifier = plugin.wrap_classifier(classifier)
        return classifier

    def trained_backbone(self) -> Backbone:
        return self.network.backbone
