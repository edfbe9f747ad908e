"""The reference points: the classification loss alone, with no, some or all old images."""

from typing import ClassVar, Literal

from sril.methods.base import Task
from sril.methods.incremental import Increment, Incremental
from sril.methods.rehearsal import UNLIMITED, RehearsalSettings
from sril.training.stage import Decay, Objective, Stage


class ReplaySettings(RehearsalSettings):
    decay: Decay = "steps"


class Replay(Incremental):
    Settings: ClassVar[type[ReplaySettings]] = ReplaySettings
    summary = "Train on the new images plus a herded memory."

    def main_stage(self, task: Task, objective: Objective) -> Stage:
        # Only a plug-in has any use for the teacher.
        plain = isinstance(objective, Increment) and not objective.additions
        return super().main_stage(task, Objective(self.network) if plain else objective)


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
