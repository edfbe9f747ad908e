"""Describing an encoder to the runtime, which runs DINOv2 without PyTorch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sril.networks import encoders
from sril.networks.lora import AdaptedLinear
from sril.networks.sharing import frozen_weights
from sril.networks.vit import DinoV2
from sril.runtime.dinov2.encoder import Encoder, Weights, checksum

_COLUMNS: dict[type, Any] = {
    encoders.FinalEmbedding: ("final",),
    encoders.UnitEmbedding: ("summaries",),
    encoders.PooledLayers: ("summaries",),
    encoders.PooledLayersThenEmbedding: ("summaries", "final"),
}


class Portable(NamedTuple):
    encoder: Encoder
    tensors: dict[str, Tensor]

    def weights(self) -> Weights:
        return _as_arrays(self.tensors)


def suits_int8(encoder: nn.Module) -> bool:
    """The cost of int8 is measured for pretrained weights, and not for those trained whole."""
    backbone = getattr(encoder, "backbone", None)
    if not isinstance(backbone, DinoV2) or not backbone.spec.int8:
        return False
    return all(".delta." in name for name in _trained_weights(backbone))


def portable(encoder: nn.Module, may_quantise: bool) -> Portable | None:
    """None for an encoder that only PyTorch can run."""
    backbone = getattr(encoder, "backbone", None)
    if type(encoder) not in _COLUMNS or type(backbone) is not DinoV2 or not _is_stock(backbone):
        return None
    tensors = {name: tensor.cpu() for name, tensor in backbone.state_dict().items()}
    is_pooled = isinstance(encoder, encoders.PooledLayers)
    described = Encoder(
        image_size=backbone.spec.image_size,
        depth=len(backbone.blocks),
        pooled_blocks=tuple(backbone.mapped_blocks) if is_pooled else (),
        columns=_COLUMNS[type(encoder)],
        int8=may_quantise and suits_int8(encoder),
        checksum=checksum(_as_arrays(tensors)),
        pretrained_only=not _trained_weights(backbone),
    )
    return Portable(described, tensors)


def _trained_weights(backbone: DinoV2) -> set[str]:
    return dict(backbone.named_parameters()).keys() - frozen_weights(backbone).keys()


def _as_arrays(tensors: dict[str, Tensor]) -> Weights:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _is_stock(backbone: DinoV2) -> bool:
    """Whether no method has added to it or hooked it, other than with LoRA deltas."""
    with torch.device("meta"):
        stock = DinoV2(backbone.spec)
    hooked = any(m._forward_hooks or m._forward_pre_hooks for m in backbone.modules())
    return not hooked and _outline(backbone) == _outline(stock)


def _outline(backbone: DinoV2) -> tuple[list[Any], list[str]]:
    layers = [
        (name, nn.Linear if type(layer) is AdaptedLinear else type(layer))
        for name, layer in backbone.named_modules()
        if not name.endswith(".delta")
    ]
    tensors = [n for n in backbone.state_dict() if not n.endswith((".delta.up", ".delta.down"))]
    return sorted(layers), sorted(tensors)
