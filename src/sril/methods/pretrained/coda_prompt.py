"""CODA-Prompt (Smith et al., CVPR 2023): each image's prefix is a weighted sum of components."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from sril.errors import SrilError
from sril.methods.pretrained.base import AdamSettings, SizedSettings, SteeredWithHead
from sril.networks.backbone import Backbone, unit
from sril.networks.prompts import query_of
from sril.networks.steering import Terms, encode
from sril.parts.pretrained.slots import SlotsByTask
from sril.training.stage import Decay
from sril.training.task import Task

_BLOCKS = 5
_LEAST_SQUARE = 1e-24


class CodaPromptSettings(SizedSettings, AdamSettings):
    lr: float = Field(5e-3, gt=0)
    decay: Decay = "quarter-cosine"
    components: int = Field(100, ge=1)
    """For each block. The planned tasks share them equally."""
    prompt_length: int = Field(4, ge=1, le=100)

    benchmark_defaults: ClassVar[dict[str, Any]] = {"epochs": 20, "batch_size": 128, "lr": 0.001}

    def prepare(self, backbone: Backbone) -> None:
        super().prepare(backbone)
        if not self.planned_tasks <= self.components <= backbone.width:
            raise SrilError(
                f"components must be from planned_tasks = {self.planned_tasks} "
                f"to the backbone's width of {backbone.width}"
            )


class Components(SlotsByTask):
    """Each tensor is (blocks, components, ...). A component is zero until its task comes."""

    def __init__(self, settings: CodaPromptSettings, width: int) -> None:
        super().__init__(settings.planned_tasks, settings.components // settings.planned_tasks)
        shape = _BLOCKS, len(self.task_of_slot)
        self.prefixes = nn.Parameter(torch.zeros(*shape, settings.prompt_length * 2 * width))
        self.keys = nn.Parameter(torch.zeros(*shape, width))
        self.masks = nn.Parameter(torch.zeros(*shape, width))

    @torch.no_grad()
    def start_task(self) -> None:
        """Its components start as random unit vectors, orthogonal to the earlier ones."""
        slots = self.next_slots()
        for vectors in self.parameters():
            vectors[:, slots].normal_()
            orthonormal = torch.linalg.qr(vectors[:, : slots.stop].mT).Q.mT
            vectors[:, slots] = orthonormal[:, slots]

    def forward(self, vit: Backbone, tokens: Tensor) -> tuple[Tensor, Terms]:
        query = query_of(vit, tokens)
        with torch.autocast(query.device.type, enabled=False):
            # cos(query * mask, key), without forming each masked query.
            products = query @ (self.masks * unit(self.keys)).mT
            squares = (query.square() @ self.masks.square().mT).clamp(min=_LEAST_SQUARE)
            prefixes = (products / squares.sqrt()) @ self.prefixes
        rows = prefixes.unflatten(2, (-1, 2 * vit.width))
        return encode(vit, tokens, prefixes=rows.unbind()), {}

    def update_scales(self) -> dict[str, Tensor]:
        return dict.fromkeys(("prefixes", "keys", "masks"), self.is_newest()[:, None])


class CodaPrompt(SteeredWithHead):
    Settings = CodaPromptSettings
    steering: Components
    summary = "Frozen ViT; each image's prefix is a weighted sum of every task's components."

    def __init__(self, settings: CodaPromptSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.steering = Components(settings, backbone.width)

    def train_steering(self, task: Task) -> None:
        self.settings.require_room_for_tasks(int(self.steering.tasks) + 1)
        self.steering.start_task()
        super().train_steering(task)
