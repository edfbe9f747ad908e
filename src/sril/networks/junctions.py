"""ALICE's modules between the backbone and the head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sril.networks.backbone import Backbone, Features, as_grid, unit
from sril.networks.heads import LinearHead, Network

PROJECTION_WIDTH = 85
_CONTEXT_WIDTH = 64
_GATE_RANK = 8
_QUADRANTS = 4
_SHORTCUT_LENGTH = 16


def inhibit(excitation: Tensor) -> Tensor:
    """Gains around 1: a channel is raised only at the others' cost."""
    return 2 * (excitation - excitation.mean(-1, keepdim=True)).sigmoid()


def describe(descriptor: str) -> Tensor:
    """A unit vector of hashed character n-grams, so that like descriptors are alike."""
    from sklearn.feature_extraction.text import HashingVectorizer

    hashed = HashingVectorizer(
        analyzer="char_wb", ngram_range=(3, 4), n_features=2 * _CONTEXT_WIDTH
    )
    return torch.tensor(hashed.transform([descriptor]).toarray()[0], dtype=torch.float32)


class _Gate(nn.Module):
    """Adaptive lateral inhibition. It starts at 1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.down = nn.Linear(channels, _GATE_RANK, bias=False)
        self.up = nn.Linear(_GATE_RANK, channels)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, means: Tensor) -> Tensor:
        return inhibit(self.up(self.down(F.layer_norm(means, means.shape[1:]))).float())


class _SemanticProjection(nn.Module):
    """W_s, in factors: channels are mixed, then quadrants. That takes a quarter of the weights."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = nn.Linear(channels, PROJECTION_WIDTH, bias=False)
        self.quadrants = nn.Parameter(torch.randn(_QUADRANTS, PROJECTION_WIDTH) / 2)

    def forward(self, quadrants: Tensor) -> Tensor:
        return (self.channels(quadrants) * self.quadrants).sum(1)


class _ContextualProjection(nn.Module):
    """The task's context vector, then W_c."""

    described: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("described", torch.zeros(2 * _CONTEXT_WIDTH))
        self.offset = nn.Parameter(torch.zeros(2 * _CONTEXT_WIDTH))
        self.project = nn.Linear(_CONTEXT_WIDTH, PROJECTION_WIDTH)

    def forward(self, mixed: Tensor) -> Tensor:
        scale, shift = (self.described + self.offset).chunk(2)
        return self.project(F.gelu(mixed * (1 + scale) + shift))


class JunctionNetwork(Network):
    """The junctions are shared. What is under `own` belongs to one task at a time."""

    def __init__(self, backbone: Backbone, inhibition: bool, contextual: bool) -> None:
        width, channels = PROJECTION_WIDTH * (2 if contextual else 1), backbone.map_width
        super().__init__(backbone, LinearHead(width))
        self.semantic = nn.Linear(channels, channels, bias=False)
        nn.init.zeros_(self.semantic.weight)
        self.own = nn.ModuleDict(
            {"semantic": _SemanticProjection(channels), "norm": nn.LayerNorm(width)}
        )
        if inhibition:
            self.own["gate"] = _Gate(channels)
        if contextual:
            self.contextual = nn.Linear(backbone.width + channels, _CONTEXT_WIDTH, bias=False)
            self.own["contextual"] = _ContextualProjection()

    def set_descriptor(self, descriptor: str) -> None:
        if "contextual" in self.own:
            self.own["contextual"].get_buffer("described").copy_(describe(descriptor))

    def features(self, images: Tensor) -> Features:
        """The joint junction's `z`. The one map is each channel's activity, after inhibition."""
        return self.join(*self.backbone(images))

    def join(self, embedding: Tensor, maps: list[Tensor]) -> Features:
        patches = self.backbone.by_position(maps[-1])[:, self.backbone.class_tokens :].float()
        # A transformer's last map is not normalised, and would drown the embedding.
        patches = patches * (patches.square().mean((1, 2), keepdim=True) + 1e-6).rsqrt()
        means = patches.mean(1)
        gains = self.own["gate"](means) if "gate" in self.own else torch.ones_like(means)
        # Pooling commutes with a 1 x 1 convolution and with the gate, so it goes first.
        quadrants = _quadrant_means(as_grid(patches))
        streams = [self.own["semantic"]((quadrants + self.semantic(quadrants)) * gains[:, None])]
        if "contextual" in self.own:
            deviations = ((patches - means[:, None]).square().mean(1) + 1e-5).sqrt()
            # A convolutional network's embedding is its map's mean; a transformer's is better.
            mixed = self.contextual(torch.cat([embedding.float(), deviations], 1))
            streams.append(self.own["contextual"](mixed))
        return Features(self.own["norm"](torch.cat(streams, 1).float()), [gains])


class ShortcutNetwork(JunctionNetwork):
    """Its head reads `z` and then the backbone's own embedding, at a fixed length.

    So the head can start from the class means of a pretrained network. Through new junctions
    alone, a short run of training spends its steps on them, and disturbs the backbone meanwhile.
    """

    def __init__(self, backbone: Backbone, inhibition: bool, contextual: bool) -> None:
        super().__init__(backbone, inhibition, contextual)
        self.head = LinearHead(self.head.get_parameter("weight").shape[1] + backbone.width)

    def join(self, embedding: Tensor, maps: list[Tensor]) -> Features:
        z, gains = super().join(embedding, maps)
        return Features(torch.cat([z, _SHORTCUT_LENGTH * unit(embedding.float())], 1), gains)


def _quadrant_means(grid: Tensor) -> Tensor:
    half = (grid.shape[1] + 1) // 2
    halves = slice(half), slice(-half, None)
    return torch.stack([grid[:, a, b].mean((1, 2)) for a in halves for b in halves], 1)
