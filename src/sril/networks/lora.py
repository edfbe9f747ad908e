"""LoRA (Hu et al., 2022): a frozen ViT, and a small trained delta to some of its weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sril.errors import SrilError
from sril.networks.backbone import Backbone
from sril.networks.sharing import freeze

# timm's names for the layers that read a block's tokens, in its attention and in its MLP.
_ADAPTED_LAYERS = {"qkv", "q_proj", "k_proj", "v_proj", "fc1", "fc1_g", "fc1_x"}


class Delta(nn.Module):
    """The change `up @ down` to a linear layer's weight. It starts at zero."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-1, 1) * inputs**-0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))


class AdaptedLinear(nn.Module):
    """A linear layer, whose tensors keep their names, plus a `delta`."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        freeze(self)
        self.delta = Delta(layer.in_features, layer.out_features, rank)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens.flatten(0, -2)
        base, low_rank = F.linear(rows, self.weight, self.bias), F.linear(rows, self.delta.down)
        return torch.addmm(base, low_rank, self.delta.up.T).unflatten(0, tokens.shape[:-1])

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        outputs, inputs = self.weight.shape
        layer = nn.Linear(inputs, outputs, device="meta")
        weight = self.weight.addmm(self.delta.up, self.delta.down)
        layer.weight, layer.bias = nn.Parameter(weight, requires_grad=False), self.bias
        return layer


def add_delta(backbone: Backbone, rank: int, blocks: int) -> None:
    """Freeze `backbone`, and adapt its last `blocks` blocks. No gradient reaches earlier ones."""
    layers = [
        (owner, name, layer)
        for block in backbone.transformer_blocks()[-blocks:]
        for owner in block.modules()
        for name, layer in owner.named_children()
        if name in _ADAPTED_LAYERS and isinstance(layer, nn.Linear)
    ]
    if not layers:
        raise SrilError(f"lora_rank needs a ViT backbone, and {backbone.spec.architecture} is none")
    freeze(backbone)
    for owner, name, layer in layers:
        owner.add_module(name, AdaptedLinear(layer, rank))
        if hasattr(owner, "qkv_bias_separate"):  # Otherwise BEiT and EVA read the weight directly.
            owner.qkv_bias_separate = True  # type: ignore[assignment]


def merge_deltas[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Fold every delta into its weight, so that it costs nothing. Give this a copy."""
    for owner in list(module.modules()):
        for name, layer in list(owner.named_children()):
            if isinstance(layer, AdaptedLinear):
                owner.add_module(name, layer.merged())
    return module


@contextmanager
def sharing_frozen_blocks(backbone: Backbone, outputs: dict[int, Tensor]) -> Iterator[None]:
    """Meanwhile, each block before the first delta keeps its output in `outputs`, or reuses it.

    So copies of a backbone that are given the same images, and the same `outputs`, run it once.
    """

    def once(index: int, forward: Any) -> Any:
        def shared(*arguments: Any, **options: Any) -> Tensor:
            if index not in outputs:
                outputs[index] = forward(*arguments, **options)
            return outputs[index]

        return shared

    blocks = backbone.transformer_blocks() if _has_delta(backbone) else []
    with ExitStack() as patches:
        for index, block in enumerate(takewhile(lambda block: not _has_delta(block), blocks)):
            vars(block)["forward"] = once(index, block.forward)
            patches.callback(vars(block).pop, "forward")
        yield


def _has_delta(module: nn.Module) -> bool:
    return any(isinstance(layer, Delta) for layer in module.modules())
