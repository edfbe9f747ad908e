"""L2P (Wang et al., CVPR 2022): an image's query chooses prompts from a pool that tasks share."""

from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from sril.methods.pretrained.base import AdamSettings, SteeredWithHead
from sril.networks.backbone import Backbone
from sril.networks.prompts import cosines, query_of, uniform
from sril.networks.steering import Steering, Terms, encode
from sril.training.stage import Decay


class L2pSettings(AdamSettings):
    lr: float = Field(3e-3, gt=0)
    backbone_lr_scale: float | None = Field(0.03, ge=0)
    """The factor on the rate of the prompts and their keys."""
    decay: Decay = "constant"
    prompts: int = Field(10, ge=1, le=1000)
    chosen_prompts: int = Field(5, ge=1)
    prompt_length: int = Field(5, ge=1, le=100)
    prompt_range: float = Field(0.03, gt=0)
    """Prompts start uniform within this. The paper's 1 drowns DINOv2's small tokens."""
    lambda_keys: float = Field(0.1, ge=0)

    benchmark_defaults: ClassVar[dict[str, Any]] = {
        "epochs": 5,
        "batch_size": 16,
        "lr": 0.001875,
        "backbone_lr_scale": 1.0,
        "prompt_range": 1.0,
    }

    @model_validator(mode="after")
    def _has_enough_prompts(self) -> Self:
        if self.chosen_prompts > self.prompts:
            raise ValueError(f"chosen_prompts cannot be more than prompts = {self.prompts}")
        return self


class PromptPool(Steering):
    def __init__(self, settings: L2pSettings, width: int) -> None:
        super().__init__()
        self.chosen, self.lambda_keys = settings.chosen_prompts, settings.lambda_keys
        self.prompts = nn.Parameter(
            settings.prompt_range * uniform(settings.prompts, settings.prompt_length, width)
        )
        self.keys = nn.Parameter(uniform(settings.prompts, width))

    def choose(self, matches: Tensor) -> Tensor:
        """(batch, chosen): each image's best prompts, or in training, its batch's majority's.

        A vote at prediction would make an image's answer depend on its neighbours.
        """
        best = matches.topk(self.chosen).indices
        if not self.training:
            return best
        votes = torch.zeros_like(matches).scatter(1, best, 1).sum(0)
        return votes.topk(self.chosen).indices.expand_as(best)

    def forward(self, vit: Backbone, tokens: Tensor) -> tuple[Tensor, Terms]:
        matches = cosines(query_of(vit, tokens), self.keys)
        chosen = self.choose(matches)
        prompts = self.prompts[chosen].flatten(1, 2) + vit.class_position()
        # Attention ignores the order of tokens, so the prompts may as well come first.
        embedding = encode(vit, torch.cat([prompts, tokens], 1), read=slice(prompts.shape[1]))
        return embedding, {"keys": -self.lambda_keys * matches.gather(1, chosen).sum(1).mean()}


class L2p(SteeredWithHead):
    Settings = L2pSettings
    summary = "Frozen ViT; each image chooses its prompts from a pool."

    def __init__(self, settings: L2pSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.steering = PromptPool(settings, backbone.width)
