"""AdaptFormer's adapters (Chen et al., 2022): a narrow MLP beside each block's own."""

from torch import Tensor, nn
from torch.nn import functional as F

from sril.networks.backbone import Backbone
from sril.networks.steering import Steering, Terms, encode

_SCALE = 0.1
_DROPOUT = 0.1


class Adapter(nn.Module):
    """`0.1 * up(dropout(relu(down(x))))`, which starts at zero."""

    def __init__(self, width: int, bottleneck: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
        for zeroed in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(zeroed)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = F.dropout(self.down(tokens).relu(), _DROPOUT, self.training)
        return F.linear(hidden, _SCALE * self.up.weight, _SCALE * self.up.bias)


class Adapters(Steering):
    """One adapter for each block of `vit`."""

    def __init__(self, vit: Backbone, bottleneck: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            Adapter(vit.width, bottleneck) for _ in vit.transformer_blocks()
        )

    def forward(self, vit: Backbone, tokens: Tensor) -> tuple[Tensor, Terms]:
        return encode(vit, tokens, adapters=list(self.blocks)), {}
