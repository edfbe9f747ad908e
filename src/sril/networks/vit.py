"""The default backbone's architecture, without timm.

Importing timm would add two seconds to every update of a model, and PyTorch's fused attention is
slow in bfloat16 on a CPU. Parameter names are timm's, so its weights load as they are.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sril.networks.backbone import Backbone, BackboneSpec, Features, as_grid, evenly_spaced
from sril.runtime.dinov2.encoder import PATCH

# Width, depth and attention heads.
DINOV2_SHAPES = {
    "vit_small_patch14_dinov2": (384, 12, 6),
    "vit_base_patch14_dinov2": (768, 12, 12),
    "vit_large_patch14_dinov2": (1024, 24, 16),
}


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Multi-head attention. Each is (batch, tokens, width), and the result has `query`'s shape."""
    query, key, value = (t.unflatten(2, (heads, -1)).transpose(1, 2) for t in (query, key, value))
    if query.device.type == "cpu":
        mixed = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
    else:
        mixed = F.scaled_dot_product_attention(query, key, value)
    return mixed.transpose(1, 2).flatten(2)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).chunk(3, 2)
        return self.proj(attend(query, key, value, self.num_heads))


class _Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(tokens)))


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.float() * self.gamma


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = _Attention(width, heads)
        self.mlp = _Mlp(width)
        self.ls1, self.ls2 = _LayerScale(width), _LayerScale(width)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class _Vit(Backbone):
    class_tokens = 1
    is_plain_vit = True

    def __init__(self, spec: BackboneSpec, width: int, depth: int, heads: int, patch: int) -> None:
        super().__init__(spec)
        self.width = self.map_width = width
        self.patch = patch
        positions = (spec.image_size // patch) ** 2 + 1
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, positions, width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, patch, patch)})
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, 1e-6)
        self.mapped_blocks = evenly_spaced(depth)

    def transformer_blocks(self) -> list[nn.Module]:
        return list(self.blocks)

    def allow_side(self, side: int) -> int:
        return max(side // self.patch, 1) * self.patch

    def features(self, normalised: Tensor) -> Features:
        tokens, maps = self.input_tokens(normalised), []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in self.mapped_blocks:
                maps.append(tokens)
        return Features(self.norm(tokens[:, 0]), maps)

    def input_tokens(self, normalised: Tensor) -> Tensor:
        patches = self.by_position(self.patch_embed["proj"](normalised)).float()
        class_token = self.cls_token.expand(patches.shape[0], -1, -1)
        return torch.cat([class_token, patches], 1) + self._positions(normalised)

    def class_position(self) -> Tensor:
        return self.pos_embed[0, 0]

    def output_norm(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens)

    def _positions(self, images: Tensor) -> Tensor:
        """The position embeddings, resampled if `images` are not of the spec's size."""
        if images.shape[-1] == self.spec.image_size:
            return self.pos_embed
        return resampled_positions(self.pos_embed, images.shape[-1], self.patch)


class DinoV2(_Vit):
    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec, *DINOV2_SHAPES[spec.architecture], PATCH)


class TinyVit(_Vit):
    """Three narrow blocks with random weights, on which `sril check` runs methods for ViTs."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec, width=32, depth=3, heads=2, patch=min(8, spec.image_size))
        nn.init.normal_(self.pos_embed, std=0.1)


def resampled_positions(embeddings: Tensor, image_size: int, patch: int = PATCH) -> Tensor:
    """Position embeddings, (1, tokens, width), for images of another size, as timm makes them."""
    grid = as_grid(embeddings[:, 1:]).movedim(3, 1)
    grid = F.interpolate(grid, image_size // patch, mode="bicubic", antialias=True)
    return torch.cat([embeddings[:, :1], grid.flatten(2).mT], 1)
