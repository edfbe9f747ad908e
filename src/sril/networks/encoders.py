"""From a backbone's outputs to the one vector that a classifier reads."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sril.networks.backbone import Backbone, as_grid, unit
from sril.runtime.dinov2.encoder import middle


class FinalEmbedding(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images).embedding


class UnitEmbedding(FinalEmbedding):
    def forward(self, images: Tensor) -> Tensor:
        return unit(super().forward(images).float())


class PooledLayers(FinalEmbedding):
    """Unit summaries of each map, end to end, and the final embedding last.

    Early layers keep the colour and texture that tell similar products apart. Each map is averaged
    whole and over its middle, where a photo's subject tends to be; the classifier weighs the two.
    """

    def forward(self, images: Tensor) -> Tensor:
        return self.summarise(*self.backbone(images))

    def summarise(self, embedding: Tensor, maps: list[Tensor]) -> Tensor:
        leading, parts = self.backbone.class_tokens, []
        for feature_map in maps:
            tokens = self.backbone.by_position(feature_map).float()
            tokens = F.layer_norm(tokens, tokens.shape[-1:])
            patches = tokens[:, leading:]
            parts += [patches.mean(1), _middle(patches).mean((1, 2))]
            if leading and feature_map is not maps[-1]:  # The last one is the embedding.
                parts.append(tokens[:, 0])
        return torch.cat([unit(part) for part in (*parts, embedding.float())], 1)


class PooledLayersThenEmbedding(PooledLayers):
    """Serves a classifier of pooled layers and one of the raw embedding from one pass."""

    def forward(self, images: Tensor) -> Tensor:
        embedding, maps = self.backbone(images)
        return torch.cat([self.summarise(embedding, maps), embedding.float()], 1)


def _middle(patches: Tensor) -> Tensor:
    grid = as_grid(patches)
    central = middle(grid.shape[1])
    return grid[:, central, central]
