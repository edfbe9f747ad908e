"""DualPrompt (Wang et al., ECCV 2022): a general prefix, and an expert one for each task."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from sril.methods.pretrained.base import AdamSettings, SteeredWithHead
from sril.networks.backbone import Backbone
from sril.networks.prompts import cosines, query_of, uniform
from sril.networks.steering import Steering, Terms, encode
from sril.training.stage import Decay
from sril.training.task import Task

_GENERAL_BLOCKS = 2
_EXPERT_BLOCKS = 3


class DualPromptSettings(AdamSettings):
    decay: Decay = "constant"
    prompt_length: int = Field(5, ge=1, le=100)
    lambda_keys: float = Field(0.1, ge=0)

    benchmark_defaults: ClassVar[dict[str, Any]] = {"epochs": 5, "batch_size": 24, "lr": 0.001}


class Experts(Steering):
    """What predicts: each image takes the expert whose key is nearest to its query."""

    prefixes: Tensor
    """(tasks, blocks, rows, 2 * width)"""
    keys: Tensor
    """(tasks, width)"""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.general = nn.Parameter(uniform(_GENERAL_BLOCKS, 1, rows, 2 * width))
        # The first expert starts from this one, which serves until a task has trained.
        self.register_buffer("prefixes", uniform(1, _EXPERT_BLOCKS, rows, 2 * width))
        self.register_buffer("keys", torch.zeros(0, width))

    def add(self, expert: NewExpert) -> None:
        trained = self.prefixes[: len(self.keys)]
        self.prefixes = torch.cat([trained, expert.prefix.detach().transpose(0, 1)])
        self.keys = torch.cat([self.keys, expert.key.detach()])

    def forward(self, vit: Backbone, tokens: Tensor) -> tuple[Tensor, Terms]:
        chosen = self.prefixes
        if len(chosen) > 1:
            chosen = chosen[cosines(query_of(vit, tokens), self.keys).argmax(1)]
        return encode(vit, tokens, prefixes=[*self.general, *chosen.unbind(1)]), {}


class NewExpert(Steering):
    """What a task trains: the general prefix, a copy of the last expert, and a key of its own."""

    def __init__(self, experts: Experts, lambda_keys: float) -> None:
        super().__init__()
        self.general, self.lambda_keys = experts.general, lambda_keys
        self.prefix = nn.Parameter(experts.prefixes[-1, :, None].clone())
        self.key = nn.Parameter(uniform(1, experts.keys.shape[1]))

    def forward(self, vit: Backbone, tokens: Tensor) -> tuple[Tensor, Terms]:
        match = cosines(query_of(vit, tokens), self.key).mean()
        embedding = encode(vit, tokens, prefixes=[*self.general, *self.prefix])
        return embedding, {"keys": -self.lambda_keys * match}


class DualPrompt(SteeredWithHead):
    Settings = DualPromptSettings
    settings: DualPromptSettings
    steering: Experts
    summary = "Frozen ViT; a prefix that tasks share, and the prefix of the nearest task."

    def __init__(self, settings: DualPromptSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.steering = Experts(settings.prompt_length, backbone.width)

    def train_steering(self, task: Task) -> None:
        expert = NewExpert(self.steering, self.settings.lambda_keys)
        task.train(self.settings.local_stage(task, self.backbone, expert, self.head))
        self.steering.add(expert)
