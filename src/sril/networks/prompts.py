"""What the prompt methods share: an image's query, and the keys that it is matched with."""

import torch
from torch import Tensor

from sril.networks.backbone import Backbone, unit
from sril.networks.steering import encode


@torch.no_grad()
def query_of(vit: Backbone, tokens: Tensor) -> Tensor:
    """(batch, width): the unprompted embedding, at length 1. It costs a pass of its own."""
    return unit(encode(vit, tokens).float())


def cosines(query: Tensor, keys: Tensor) -> Tensor:
    """(batch, keys), in float32: a rounded cosine could choose another prompt."""
    with torch.autocast(query.device.type, enabled=False):
        return query @ unit(keys).T


def uniform(*shape: int) -> Tensor:
    """How L2P and DualPrompt start their prompts and keys."""
    return torch.empty(shape).uniform_(-1, 1)
