"""EWC: Elastic Weight Consolidation (Kirkpatrick et al., 2017), in its online form."""

from pydantic import Field
from torch import Tensor

from sril.methods.by_task.base import TaskMethod
from sril.methods.by_task.tethered import SampledSettings, Tethered, sensitivity
from sril.networks.backbone import Backbone
from sril.training.task import Task


class EwcSettings(SampledSettings):
    lambda_ewc: float = Field(1000.0, ge=0)
    tuned = ("lambda_ewc",)


def log_likelihood(logits: Tensor, is_true: Tensor) -> Tensor:
    return (logits.log_softmax(0) * is_true).sum()


class Ewc(TaskMethod):
    Settings = EwcSettings
    settings: EwcSettings
    summary = "By task: hold weights by their Fisher information."

    def __init__(self, settings: EwcSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.hold_importances()

    def train_task(self, task: Task, index: int) -> None:
        self.train_and_settle(task, Tethered(self, index, self.settings.lambda_ewc / 2))
        fisher = sensitivity(self, task, index, log_likelihood, power=2)
        self.consolidate([block / 2 for block in fisher], kept=0.5)
