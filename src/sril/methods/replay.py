"""The reference points: the classification loss alone, with no, some or all old images."""

from typing import ClassVar, Literal

from sril.methods.base import Task
from sril.methods.rehearsal import UNLIMITED, Rehearsal, RehearsalSettings
from sril.training.stage import Decay, Objective


class ReplaySettings(RehearsalSettings):
    decay: Decay = "steps"


class Replay(Rehearsal):
    Settings: ClassVar[type[ReplaySettings]] = ReplaySettings
    summary = "Train on the new images plus a herded memory."

    def train_task(self, task: Task) -> None:
        self.network.head.grow(task.classes)
        task.train(self.main_stage(task, Objective(self.network)))


class FinetuneSettings(ReplaySettings):
    memory: Literal[0] = 0
    memory_total: None = None
    classifier: Literal["cnn"] = "cnn"


class Finetune(Replay):
    Settings = FinetuneSettings
    summary = "Train on the new images alone: the lower bound."


class JointSettings(ReplaySettings):
    memory: None = None  # type: ignore[assignment]
    memory_total: None = None

    def quota(self, classes: int) -> int:
        return UNLIMITED


class Joint(Replay):
    Settings = JointSettings
    summary = "Keep every image and train on them all: the upper bound."
