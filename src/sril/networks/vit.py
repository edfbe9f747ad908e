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


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (
            self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        if tokens.device.type == "cpu":
            mixed = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = _Attention(width, heads)
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)}
        )
        self.ls1, self.ls2 = (nn.ParameterDict({"gamma": torch.ones(width)}) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attn(self.norm1(tokens)).float() * self.ls1["gamma"]
        hidden = F.gelu(self.mlp["fc1"](self.norm2(tokens)))
        return tokens + self.mlp["fc2"](hidden).float() * self.ls2["gamma"]


class DinoV2(Backbone):
    class_tokens = 1

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec)
        self.width, depth, heads = DINOV2_SHAPES[spec.architecture]
        self.map_width = self.width
        positions = (spec.image_size // PATCH) ** 2 + 1
        self.cls_token = nn.Parameter(torch.zeros(1, 1, self.width))
        self.pos_embed = nn.Parameter(torch.zeros(1, positions, self.width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, self.width, PATCH, PATCH)})
        self.blocks = nn.ModuleList(_Block(self.width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(self.width, 1e-6)
        self.mapped_blocks = evenly_spaced(depth)

    def transformer_blocks(self) -> list[nn.Module]:
        return list(self.blocks)

    def allow_side(self, side: int) -> int:
        return max(side // PATCH, 1) * PATCH

    def features(self, normalised: Tensor) -> Features:
        patches = self.by_position(self.patch_embed["proj"](normalised)).float()
        class_token = self.cls_token.expand(patches.shape[0], -1, -1)
        tokens, maps = torch.cat([class_token, patches], 1) + self._positions(normalised), []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in self.mapped_blocks:
                maps.append(tokens)
        return Features(self.norm(tokens[:, 0]), maps)

    def _positions(self, images: Tensor) -> Tensor:
        """The position embeddings, resampled if `images` are not of the spec's size."""
        if images.shape[-1] == self.spec.image_size:
            return self.pos_embed
        return resampled_positions(self.pos_embed, images.shape[-1])


def resampled_positions(embeddings: Tensor, image_size: int) -> Tensor:
    """Position embeddings, (1, tokens, width), for images of another size, as timm makes them."""
    grid = as_grid(embeddings[:, 1:]).movedim(3, 1)
    grid = F.interpolate(grid, image_size // PATCH, mode="bicubic", antialias=True)
    return torch.cat([embeddings[:, :1], grid.flatten(2).mT], 1)
