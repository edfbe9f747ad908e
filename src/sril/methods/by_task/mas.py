"""MAS: Memory Aware Synapses (Aljundi et al., 2018)."""

from pydantic import Field
from torch import Tensor

from sril.methods.by_task.base import TaskMethod
from sril.methods.by_task.tethered import SampledSettings, Tethered, sensitivity
from sril.networks.backbone import Backbone
from sril.training.task import Task


class MasSettings(SampledSettings):
    lambda_mas: float = Field(0.35, ge=0)
    tuned = ("lambda_mas",)


def squared_output(logits: Tensor, is_true: Tensor) -> Tensor:
    return logits.square().sum()


class Mas(TaskMethod):
    Settings = MasSettings
    settings: MasSettings
    summary = "By task: hold weights by the output's sensitivity to them."

    def __init__(self, settings: MasSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.hold_importances()

    def train_task(self, task: Task, index: int) -> None:
        self.train_and_settle(task, Tethered(self, index, self.settings.lambda_mas))
        self.consolidate(sensitivity(self, task, index, squared_output, power=1))
