"""What every backbone offers."""

import math
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from sril.settings import Settings

LARGEST_IMAGE_SIZE = 1024
MAPS = 4


class BackboneSpec(Settings):
    """Enough to rebuild a backbone, weights apart, without a download."""

    architecture: str
    image_size: int = Field(ge=1, le=LARGEST_IMAGE_SIZE)
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    int8: bool = False
    """Whether it may embed in 8-bit integers on a CPU, while its base is frozen."""


class Features(NamedTuple):
    embedding: Tensor
    """(batch, width)"""
    maps: list[Tensor]
    """Intermediate outputs that `embedding` was computed from, so gradients reach them."""


class Backbone(nn.Module):
    """Maps RGB images in [0, 1] to an embedding and a few intermediate maps."""

    width: int
    """The length of the embedding."""
    map_width: int
    """The channels of the last map."""
    class_tokens: int = 0
    """How many leading positions of a map are not part of the picture."""
    is_plain_vit: bool = False
    """Whether it is timm's plain blocks under a class token, so that `steering` can run them."""
    mean: Tensor
    std: Tensor

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.spec = spec
        self.register_buffer("mean", torch.tensor(spec.mean, device="cpu").view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(spec.std, device="cpu").view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Features:
        if images.is_mps:  # There, channels-last gives batch norm and pooling wrong gradients.
            images = images.contiguous()
        return self.features(self.normalised(images))

    def normalised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def features(self, normalised: Tensor) -> Features:
        raise NotImplementedError

    def residual_stages(self) -> list[nn.Module]:
        """For a ResNet, the parts that run in turn and end in its maps. Otherwise none."""
        return []

    def transformer_blocks(self) -> list[nn.Module]:
        """For a ViT, its blocks in order. Otherwise none."""
        return []

    def input_tokens(self, normalised: Tensor) -> Tensor:
        """For a plain ViT, (batch, tokens, width): what its first block reads."""
        raise NotImplementedError

    def class_position(self) -> Tensor:
        """For a plain ViT, (width,): the position embedding of its class token."""
        raise NotImplementedError

    def output_norm(self, tokens: Tensor) -> Tensor:
        """For a plain ViT, the normalisation that follows its last block."""
        raise NotImplementedError

    def allow_side(self, side: int) -> int:
        """Get ready for images smaller than the spec's, and return the nearest side that runs."""
        return self.spec.image_size

    def by_position(self, feature_map: Tensor) -> Tensor:
        """View a map, or its gradient, as (sample, position, channel)."""
        if feature_map.ndim == 3:
            return feature_map
        return feature_map.permute(0, 2, 3, 1).flatten(1, 2)


def as_grid(patches: Tensor) -> Tensor:
    """(sample, position, channel) as (sample, row, column, channel)."""
    side = math.isqrt(patches.shape[1])
    return patches[:, : side * side].unflatten(1, (side, side))


def as_images(pixels: Tensor) -> Tensor:
    """uint8 (n, height, width, 3) as a backbone's input, which is channels-last in memory."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def unit(vectors: Tensor) -> Tensor:
    """Scale the last axis to length 1. A zero vector stays zero, with a finite gradient."""
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-12)


def evenly_spaced(layers: int) -> list[int]:
    """The layers that end each quarter of a network; of four or five stages, the last four."""
    if layers <= MAPS + 1:
        return list(range(layers))[-MAPS:]
    return [layers * quarter // MAPS - 1 for quarter in range(1, MAPS + 1)]
