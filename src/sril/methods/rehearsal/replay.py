"""The reference points: the classification loss alone, with no, some or all old images."""

from dataclasses import replace
from typing import Literal

from sril.data.images import ImageSet
from sril.methods.kind import MethodKind
from sril.methods.rehearsal.base import Rehearsal, RehearsalSettings
from sril.parts.increment import Increment
from sril.parts.memory import UNLIMITED
from sril.training.objective import Objective
from sril.training.stage import Decay, Stage
from sril.training.task import Task


class ReplaySettings(RehearsalSettings):
    decay: Decay = "steps"


class Replay(Rehearsal):
    Settings = ReplaySettings
    summary = "Train on the new images plus a herded memory."

    def main_stage(self, task: Task, objective: Objective, images: ImageSet | None = None) -> Stage:
        # Built first, since the stage may go on to put some layers in evaluation mode.
        plain = Objective(self.network)
        stage = super().main_stage(task, objective, images)
        if not isinstance(objective, Increment) or objective.additions:
            return stage
        # Only a plug-in has any use for the teacher's pass.
        return replace(stage, objective=plain)


class FinetuneSettings(ReplaySettings):
    memory: Literal[0] = 0
    memory_total: None = None
    classifier: Literal["cnn"] = "cnn"

    learns_online = True


class JointSettings(ReplaySettings):
    memory: None = None  # type: ignore[assignment]
    memory_total: None = None

    def quota(self, classes: int) -> int:
        return UNLIMITED


FINETUNE = MethodKind(
    Replay,
    FinetuneSettings,
    "Train on the new images alone: the lower bound.",
    with_identity="task-finetune",
)
JOINT = MethodKind(
    Replay,
    JointSettings,
    "Keep every image and train on them all: the upper bound.",
    with_identity="task-joint",
)
