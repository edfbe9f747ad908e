"""WA: Weight Aligning (Zhao et al., CVPR 2020), as in PyCIL, which does not clip the weights."""

from pydantic import Field

from sril.methods.rehearsal.base import LinearSettings, Rehearsal
from sril.networks.heads import Network
from sril.parts.heads import align_weights
from sril.parts.increment import Increment, LogitDistillation
from sril.parts.optimisation import Share
from sril.training.task import Task


class WaSettings(LinearSettings):
    epochs: int = Field(170, ge=1)
    lr_drops: tuple[Share, ...] = (60 / 170, 100 / 170, 140 / 170)
    weight_decay: float = Field(2e-4, ge=0)


class Wa(Rehearsal):
    Settings = WaSettings
    summary = "Distil the logits, then scale the new classes' weights to the old ones' length."

    def train_task(self, task: Task) -> None:
        teacher = self.teacher()
        self.network.head.grow(task.classes)
        task.train(self.main_stage(task, self.objective(task, teacher)))
        align_weights(self.network.head, task.known_classes)

    def increment(self, task: Task, teacher: Network) -> Increment:
        return LogitDistillation(self.network, teacher, task)
