"""Methods whose every step takes a batch of the task, and batches from a reservoir beside it."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from sril import progress
from sril.methods.base import MethodSettings
from sril.methods.plugin import Offer
from sril.methods.rehearsal.base import LinearSettings, Rehearsal
from sril.networks.backbone import Backbone
from sril.parts.optimisation import Share
from sril.parts.reservoir import Reservoir
from sril.training.objective import Objective
from sril.training.stage import Stage
from sril.training.task import Task


class ReplayingSettings(LinearSettings):
    """In a run, the schedule is Mammoth's for DER++ on CIFAR-100."""

    replay_batch_size: int | None = Field(None, ge=2, le=2**16)
    """Of each batch from memory. None is `batch_size`."""
    epochs: int = Field(50, ge=1)
    batch_size: int = Field(32, ge=2, le=2**16)
    lr: float = Field(0.03, gt=0)
    lr_drops: tuple[Share, ...] = (35 / 50, 45 / 50)
    lr_drop_factor: float = Field(0.2, gt=0, le=1)
    weight_decay: float = Field(0.0, ge=0)
    brightness: float = Field(0.0, ge=0, le=1)

    # Without momentum, the few steps of a small catalogue leave the old classes unlearned.
    benchmark_defaults: ClassVar[dict[str, Any]] = {"momentum": 0.0}
    online_defaults: ClassVar[dict[str, Any]] = {"classifier": "cnn"}
    learns_online = True

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        return super().planned_steps(new_images, 0, old_classes)


class Replaying(Rehearsal):
    """A subclass writes `replay_objective`. The memory's batches are in `Batch.replayed`."""

    Settings: ClassVar[type[MethodSettings]] = ReplayingSettings
    settings: ReplayingSettings
    memory: Reservoir
    offers = Offer(0)
    draws: ClassVar[int] = 1
    """How many batches each step takes from memory."""

    def __init__(self, settings: ReplayingSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.memory = Reservoir(backbone.spec.image_size)

    def replay_objective(self, task: Task) -> Objective:
        raise NotImplementedError

    def train_task(self, task: Task) -> None:
        self.add_classes(task)
        self.memory.fill(task, self.replay_stage(task, offering=True))

    def capacity(self, task: Task) -> int:
        """How many images the memory may hold, beside the held-out ones."""
        chosen = self.settings
        return (chosen.memory_total or chosen.memory * task.classes) - len(self.held_out)

    def replay_stage(self, task: Task, offering: bool) -> Stage:
        """The main stage, on the task's images. If `offering`, each step offers them to memory."""
        self.memory.shrink(capacity := self.capacity(task))
        size = self.settings.replay_batch_size or self.settings.batch_size
        stage = self.main_stage(task, self.replay_objective(task), task.images)
        return replace(stage, memory=self.memory.batches(size, self.draws, capacity * offering))

    def update_memory(self, task: Task) -> None:
        """The steps have done it."""

    def fit_to_exemplars(self, task: Task) -> None:
        """Only on request, and only if it can be: a reservoir may hold no image of a class."""
        if self.settings.classifier == "cnn":
            return
        if len(self.memory.labels.unique()) == task.classes:
            super().fit_to_exemplars(task)
        else:
            progress.warn(
                "the memory lacks a class, so the head predicts in place of "
                f"{self.settings.classifier}; the method replay keeps every class"
            )
