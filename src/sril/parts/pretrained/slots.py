"""A steering that is sized in advance, so that every task's step has the same shapes."""

import torch
from torch import Tensor

from sril.networks.steering import Steering


class SlotsByTask(Steering):
    """Its parameters have an equal share of slots for each task. Only the newest task's train."""

    tasks: Tensor
    """How many tasks have taken their slots."""
    task_of_slot: Tensor
    """(slots,), from 1."""

    def __init__(self, planned_tasks: int, slots_each: int) -> None:
        super().__init__()
        self.slots_each = slots_each
        owners = torch.arange(1, planned_tasks + 1).repeat_interleave(slots_each)
        self.register_buffer("tasks", torch.tensor(0))
        self.register_buffer("task_of_slot", owners, persistent=False)

    def next_slots(self) -> slice:
        """Begin a task, and return its slots."""
        self.tasks = self.tasks + 1
        return slice((int(self.tasks) - 1) * self.slots_each, int(self.tasks) * self.slots_each)

    def is_newest(self) -> Tensor:
        """(slots,): 1 for the newest task's, else 0."""
        return (self.task_of_slot == self.tasks).float()
