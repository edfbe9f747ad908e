"""What the methods that follow PyCIL's code share: a first task with a schedule of its own."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from sril.data.images import ImageSet
from sril.methods.base import MethodSettings
from sril.methods.rehearsal.base import LinearSettings, Rehearsal
from sril.parts.optimisation import Share, TrainingSettings
from sril.training.objective import Objective
from sril.training.stage import Schedule, Stage
from sril.training.task import Task


class PycilSettings(LinearSettings):
    """The defaults are those of DER and MEMO."""

    epochs: int = Field(170, ge=1)
    lr_drops: tuple[Share, ...] = (80 / 170, 120 / 170, 150 / 170)
    weight_decay: float = Field(2e-4, ge=0)
    first_epochs: int | None = Field(200, ge=1)
    first_lr_drops: tuple[Share, ...] = (60 / 200, 120 / 200, 170 / 200)
    first_weight_decay: float = Field(5e-4, ge=0)

    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "first_weight_decay": TrainingSettings.pretrained_defaults["weight_decay"],
    }
    online_defaults: ClassVar[dict[str, Any]] = {"first_weight_decay": 0.0}

    def schedule(self, first_task: bool) -> Schedule:
        schedule = super().schedule(first_task)
        return replace(schedule, drops=self.first_lr_drops) if first_task else schedule


class MemorylessSettings(PycilSettings):
    memory: Literal[0] = 0
    memory_total: None = None
    classifier: Literal["cnn"] = "cnn"

    learns_online = True


class PycilMethod(Rehearsal):
    Settings: ClassVar[type[MethodSettings]] = PycilSettings
    settings: PycilSettings

    def main_stage(self, task: Task, objective: Objective, images: ImageSet | None = None) -> Stage:
        stage = super().main_stage(task, objective, images)
        first_decay = self.settings.first_weight_decay
        return stage if task.known_classes else stage.with_weight_decay(first_decay)
