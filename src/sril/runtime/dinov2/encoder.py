"""What the runtime must know of a DINOv2 encoder, beside its weights."""

import hashlib
from collections.abc import Mapping
from typing import Literal

import numpy as np

from sril.settings import Settings

PATCH = 14
HEAD_WIDTH = 64
Weights = Mapping[str, np.ndarray]
"""By timm's names, with the backbone's `mean` and `std`, and any LoRA `delta` of a layer."""


class Encoder(Settings):
    image_size: int
    depth: int
    pooled_blocks: tuple[int, ...]
    """The blocks, counted from 0, whose outputs are summarised."""
    columns: tuple[Literal["summaries", "final"], ...]
    """An embedding's parts in order: unit summaries that end with the final one, and that raw."""
    int8: bool
    """Whether the matrix products of its blocks, after the first, are in 8-bit integers."""
    checksum: str
    """Of the weights."""
    pretrained_only: bool
    """True if no photo of the user's has shaped the weights."""


def checksum(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(f"{name}{weights[name].shape}".encode())
        digest.update(np.ascontiguousarray(weights[name]).data)
    return digest.hexdigest()[:32]


def middle(side: int) -> slice:
    """The central half of a grid's rows or columns."""
    margin = (side + 1) // 4
    return slice(margin, side - margin)
