"""Learning without Forgetting (Li and Hoiem, 2017) with no task identity, as in PyCIL."""

from pydantic import Field
from torch import Tensor

from sril.methods.rehearsal.pycil import MemorylessSettings, PycilMethod
from sril.networks.heads import Network
from sril.parts.increment import Increment, Seen, competing_classes
from sril.parts.losses import cross_entropy_among, soft_cross_entropy
from sril.parts.optimisation import Share
from sril.training.objective import Signals
from sril.training.task import Task


class ClassLwfSettings(MemorylessSettings):
    lambda_kd: float = Field(3.0, ge=0)
    epochs: int = Field(250, ge=1)
    lr_drops: tuple[Share, ...] = (60 / 250, 120 / 250, 180 / 250, 220 / 250)
    first_lr_drops: tuple[Share, ...] = (60 / 200, 120 / 200, 160 / 200)

    tuned = ("lambda_kd",)


class Distilling(Increment):
    """The new classes compete among themselves, and the old ones follow the teacher."""

    competing: Tensor

    def __init__(self, network: Network, teacher: Network, task: Task) -> None:
        super().__init__(network, teacher, task)
        self.register_buffer("competing", competing_classes(network.head, task))

    def losses(self, seen: Seen) -> Tensor:
        return cross_entropy_among(seen.student.logits, seen.labels, self.competing)

    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        student, teacher = seen.student.logits, seen.teacher.logits
        return {"distillation": soft_cross_entropy(student, teacher, self.is_old)}


class ClassLwf(PycilMethod):
    Settings = ClassLwfSettings
    settings: ClassLwfSettings
    summary = "lwf with no task identity: distil the old classes' logits on the new images."

    def increment(self, task: Task, teacher: Network) -> Increment:
        objective = Distilling(self.network, teacher, task)
        objective.weigh(distillation=self.settings.lambda_kd)
        return objective
