"""InfLoRA (Liang and Li, CVPR 2024): each task's LoRA reads inputs that old tasks did not use."""

from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from sril.methods.pretrained.base import AdamSettings, SizedSettings, SteeredWithHead
from sril.networks.backbone import Backbone
from sril.networks.steering import Branch, Steered, Steering, Terms, encode
from sril.parts.pretrained.local import LocalCrossEntropy
from sril.parts.pretrained.slots import SlotsByTask
from sril.training.objective import paused
from sril.training.stage import Decay, Schedule
from sril.training.task import Task


class InfLoraSettings(SizedSettings, AdamSettings):
    lr: float = Field(3e-3, gt=0)
    decay: Decay = "quarter-cosine"
    rank: int = Field(10, ge=1, le=32)
    protected_energy: float = Field(0.95, gt=0, lt=1)
    """The share of the first task's inputs that later tasks keep clear of. It rises towards 1."""

    benchmark_defaults: ClassVar[dict[str, Any]] = {"epochs": 20, "batch_size": 128, "lr": 5e-4}


class KeyValueLora(SlotsByTask):
    """Adds `up @ down` to each block's key and value weights. Only `up` trains."""

    down: Tensor
    """(blocks, slots, width)"""

    def __init__(self, settings: InfLoraSettings, blocks: int, width: int) -> None:
        super().__init__(settings.planned_tasks, settings.rank)
        self.register_buffer("down", torch.zeros(blocks, len(self.task_of_slot), width))
        self.up = nn.Parameter(torch.zeros(blocks, 2 * width, len(self.task_of_slot)))

    def start_task(self, directions: Tensor) -> None:
        """`directions`, (blocks, width, width), has the best ones in its first columns."""
        self.down[:, self.next_slots()] = directions[..., : self.slots_each].mT / 3**0.5

    def deltas(self) -> list[Branch]:
        return [partial(_low_rank, *pair) for pair in zip(self.down, self.up, strict=True)]

    def forward(self, vit: Backbone, tokens: Tensor) -> tuple[Tensor, Terms]:
        return encode(vit, tokens, key_value_deltas=self.deltas()), {}

    def update_scales(self) -> dict[str, Tensor]:
        return {"up": self.is_newest()}


def _low_rank(down: Tensor, up: Tensor, inputs: Tensor) -> Tensor:
    return F.linear(F.linear(inputs, down), up)


class InputMoments(Steering):
    """Runs as `lora` does, and adds up `x x'` over the tokens that enter each block's attention."""

    sums: Tensor
    """(blocks, width, width)"""

    def __init__(self, lora: KeyValueLora) -> None:
        super().__init__()
        self.lora = lora
        blocks, _, width = lora.down.shape
        self.register_buffer("sums", torch.zeros(blocks, width, width))

    def forward(self, vit: Backbone, tokens: Tensor) -> tuple[Tensor, Terms]:
        def recorded(sums: Tensor, delta: Branch, inputs: Tensor) -> Tensor:
            rows = inputs.flatten(0, 1).float()
            sums.addmm_(rows.T, rows)
            return delta(inputs)

        pairs = zip(self.sums, self.lora.deltas(), strict=True)
        return encode(vit, tokens, key_value_deltas=[partial(recorded, *p) for p in pairs]), {}


class ProtectedInputs(nn.Module):
    basis: Tensor
    """(blocks, width, columns): orthonormal directions that old tasks use, and zero padding."""

    def __init__(self, blocks: int, width: int) -> None:
        super().__init__()
        self.register_buffer("basis", torch.zeros(blocks, width, 0))

    def free_directions(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        """The left singular vectors and values of the part of `moments` outside the basis."""
        basis, moments = self.basis.double(), moments.double()
        directions, sizes, _ = torch.linalg.svd(moments - basis @ (basis.mT @ moments))
        return directions.float(), sizes.float()

    def extend(self, moments: Tensor, energy: float) -> None:
        """Add directions until the basis holds this share of the squares of `moments`."""
        moments = moments / torch.linalg.matrix_norm(moments, keepdim=True)
        directions, sizes = self.free_directions(moments)
        outside = sizes.square().flip(1).cumsum(1).flip(1)
        counts = (outside > 1 - energy).sum(1)
        if not self.basis.shape[2]:  # The authors' code stops one short in the first task.
            counts = (counts - 1).clamp(min=1)
        taken = torch.arange(int(counts.max())) < counts[:, None, None]
        self.basis = torch.cat([self.basis, directions[..., : taken.shape[2]] * taken], 2)


class InfLora(SteeredWithHead):
    Settings = InfLoraSettings
    settings: InfLoraSettings
    steering: KeyValueLora
    summary = "Frozen ViT; a LoRA for each task, on inputs that earlier tasks did not use."

    def __init__(self, settings: InfLoraSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        shape = len(backbone.transformer_blocks()), backbone.width
        self.steering = KeyValueLora(settings, *shape)
        self.protected = ProtectedInputs(*shape)

    def train_steering(self, task: Task) -> None:
        earlier, first = int(self.steering.tasks), self.settings.protected_energy
        self.settings.require_room_for_tasks(earlier + 1)
        directions, _ = self.protected.free_directions(self.input_moments(task, "inputs before"))
        self.steering.start_task(directions)
        super().train_steering(task)
        if earlier + 1 < self.settings.planned_tasks:  # No later task could need it otherwise.
            energy = first + (1 - first) * earlier / self.settings.planned_tasks
            self.protected.extend(self.input_moments(task, "inputs after"), energy)

    def input_moments(self, task: Task, name: str) -> Tensor:
        """From one augmented epoch at a rate of 0, with no backward pass through the ViT."""
        moments = InputMoments(self.steering)
        objective = LocalCrossEntropy(Steered(self.backbone, moments), self.head, task)
        one_epoch = Schedule(1, self.settings.batch_size, lr=0)
        with paused(moments.parameters()):
            task.train(self.settings.stage(name, objective, task.images, one_epoch))
        return moments.sums
