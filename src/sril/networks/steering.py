"""Running a plain ViT's blocks with prompts, prefixes or adapters that live outside it.

The ViT itself is never edited, so any number of these can share one frozen copy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sril.networks.backbone import Backbone, Features
from sril.networks.vit import attend

Branch = Callable[[Tensor], Tensor]
"""From a block's tokens to something that the block adds."""
Terms = dict[str, Tensor]
"""Scalars that are added to the loss, by name."""
_CLASS_TOKEN, _EVERY_TOKEN = slice(1), slice(None)


def encode(
    vit: Backbone,
    tokens: Tensor,
    *,
    read: slice = _CLASS_TOKEN,
    prefixes: Sequence[Tensor] = (),
    key_value_deltas: Sequence[Branch] = (),
    adapters: Sequence[Branch] = (),
) -> Tensor:
    """(batch, width): the mean output of the tokens `read`. The last block computes no others.

    `tokens` is (batch, tokens, width). Each sequence has an entry for each of the first blocks:

    - A prefix, (batch or 1, rows, 2 * width), is more keys and values to attend to.
    - A delta maps the attention's input to (batch, tokens, 2 * width), added to keys and values.
    - An adapter maps the tokens after attention to a change that is added beside the MLP's.
    """
    blocks: list[Any] = vit.transformer_blocks()
    for index, block in enumerate(blocks):
        wanted = read if block is blocks[-1] else _EVERY_TOKEN
        inputs = block.norm1(tokens)
        query, key_value = _projected(block.attn.qkv, inputs, wanted)
        if index < len(key_value_deltas):
            key_value = key_value + key_value_deltas[index](inputs)
        if index < len(prefixes):
            prefix = prefixes[index].expand(tokens.shape[0], -1, -1)
            key_value = torch.cat([prefix.to(key_value.dtype), key_value], 1)
        key, value = key_value.chunk(2, 2)
        mixed = block.attn.proj(attend(query, key, value, block.attn.num_heads))
        attended = tokens[:, wanted] + block.ls1(mixed)
        tokens = attended + block.ls2(block.mlp(block.norm2(attended)))
        if index < len(adapters):
            tokens = tokens + adapters[index](attended)
    return vit.output_norm(tokens).mean(1)


def _projected(qkv: nn.Linear, inputs: Tensor, wanted: slice) -> tuple[Tensor, Tensor]:
    """The queries of the `wanted` tokens, and the keys and values of all, side by side."""
    sizes = [qkv.out_features // 3, 2 * qkv.out_features // 3]
    weights = qkv.weight.split(sizes)
    biases = (None, None) if qkv.bias is None else qkv.bias.split(sizes)
    query = F.linear(inputs[:, wanted].contiguous(), weights[0], biases[0])
    return query, F.linear(inputs, weights[1], biases[1])


class Steering(nn.Module):
    """What a method trains beside a ViT, and how that enters the pass. This one adds nothing."""

    def forward(self, vit: Backbone, tokens: Tensor) -> tuple[Tensor, Terms]:
        """From the first block's input to the embedding, (batch, width), and any loss terms."""
        return encode(vit, tokens), {}

    def update_scales(self) -> dict[str, Tensor]:
        """As `Objective.update_scales`, by the names of its own parameters."""
        return {}


class Steered(Backbone):
    """A ViT and its steering, as one backbone. It has no maps."""

    def __init__(self, vit: Backbone, steering: Steering) -> None:
        super().__init__(vit.spec)
        self.vit, self.steering, self.width = vit, steering, vit.width

    def features(self, normalised: Tensor) -> Features:
        return Features(self.with_terms(normalised)[0], [])

    def with_terms(self, normalised: Tensor) -> tuple[Tensor, Terms]:
        return self.steering(self.vit, self.vit.input_tokens(normalised))

    def allow_side(self, side: int) -> int:
        return self.vit.allow_side(side)


class SideBySide(nn.Module):
    """The encoder that gives a ViT's embedding under each steering in turn, end to end."""

    def __init__(self, vit: Backbone, steerings: Sequence[nn.Module]) -> None:
        super().__init__()
        self.vit, self.steerings = vit, nn.ModuleList(steerings)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.vit.input_tokens(self.vit.normalised(images))
        return torch.cat([steering(self.vit, tokens)[0] for steering in self.steerings], 1)
