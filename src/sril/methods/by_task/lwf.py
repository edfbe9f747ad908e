"""Learning without Forgetting (Li and Hoiem, 2017): keep old tasks' outputs on the new images."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call

from sril.methods.by_task.base import TaskMethod, TaskSettings
from sril.networks.sharing import snapshot
from sril.parts.by_task.within_task import WithinTask
from sril.parts.losses import soft_cross_entropy
from sril.training.objective import Batch, Signals
from sril.training.task import Task

_FIRST_CAPACITY = 16


class LwfSettings(TaskSettings):
    lambda_kd: float = Field(1.0, ge=0)
    tuned = ("lambda_kd",)


class Distilling(WithinTask):
    """With a head alone for each task, one pass gives every old task's outputs."""

    weight: Tensor

    def __init__(self, method: Lwf, index: int) -> None:
        super().__init__(method.network, method.task_of_class, index)
        self.teacher = snapshot(method.network).eval().requires_grad_(False)
        self.register_buffer("weight", torch.tensor(method.settings.lambda_kd))

    def forward(self, batch: Batch) -> Signals:
        logits = self.network(batch.images).logits
        distillation = self.distil(batch.images, logits)
        loss = self.losses(logits, batch.labels).mean() + self.weight * distillation
        return {"loss": loss, "distillation": distillation}

    def distil(self, images: Tensor, logits: Tensor) -> Tensor:
        old = (self.task_of_row >= 0) & (self.trained_rows == 0)
        return soft_cross_entropy(logits, self.teacher(images).logits, old)


class DistillingInTurn(Distilling):
    """With layers for each task, an old task's outputs need a pass of its own: one task a step."""

    old_tasks: Tensor
    old_count: Tensor
    turn: Tensor

    def __init__(self, method: Lwf, index: int) -> None:
        super().__init__(method, index)
        old = torch.tensor([task for task in method.task_of_class.unique() if task != index])
        capacity = max(_FIRST_CAPACITY, 1 << len(old).bit_length())
        self.register_buffer("old_tasks", old[torch.arange(capacity) % len(old)])
        self.register_buffer("old_count", torch.tensor(len(old)))
        self.register_buffer("turn", torch.zeros(1, dtype=torch.int64))
        self.own_names = method.layers.names
        self.shared_names = [name.removeprefix("network.") for name in method.shared_weights()]
        self.stacks = nn.ParameterList(
            nn.Parameter(stack[self.old_tasks], requires_grad=False)
            for stack in method.layers.stacks().values()
        )

    def distil(self, images: Tensor, logits: Tensor) -> Tensor:
        rows = (stack.index_select(0, self.turn)[0] for stack in self.stacks)
        layers = dict(zip(self.own_names, rows, strict=True))
        parameters = dict(self.network.named_parameters())
        shared = {name: parameters[name] for name in self.shared_names}
        before = functional_call(self.teacher, layers, images).logits
        now = functional_call(self.teacher, layers | shared, images).logits
        return soft_cross_entropy(now, before, self.task_of_row == self.old_tasks[self.turn])

    def before_update(self, signals: Signals) -> None:
        self.turn.copy_((self.turn + 1) % self.old_count)


class Lwf(TaskMethod):
    Settings = LwfSettings
    settings: LwfSettings
    summary = "By task: distil the old tasks' outputs on the new images."

    def train_task(self, task: Task, index: int) -> None:
        kind = DistillingInTurn if self.settings.task_layers else Distilling
        alone = (self.task_of_class == index).all()
        self.train_and_settle(task, self.within_task(index) if alone else kind(self, index))
