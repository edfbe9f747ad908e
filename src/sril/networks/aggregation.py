"""AANet's backbone: a plastic and a stable copy of a ResNet, mixed after each stage."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sril.errors import SrilError
from sril.networks.backbone import Backbone, Features
from sril.networks.sharing import freeze


class _ScaledConvolution(nn.Module):
    """Frozen kernels, each with a scale that trains."""

    def __init__(self, frozen: nn.Conv2d) -> None:
        super().__init__()
        self.frozen = freeze(frozen)
        self.scales = nn.Parameter(torch.ones(frozen.weight.shape[:2].numel()))

    def forward(self, x: Tensor) -> Tensor:
        layer = self.frozen
        weight = layer.weight * self.scales.view(*layer.weight.shape[:2], 1, 1)
        return F.conv2d(
            x, weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
        )


class Aggregated(Backbone):
    def __init__(self, plastic: Backbone) -> None:
        super().__init__(plastic.spec)
        if not plastic.residual_stages():
            raise SrilError(
                f"aanet needs a ResNet backbone, and {plastic.spec.architecture} is none"
            )
        self.width, self.map_width = plastic.width, plastic.map_width
        self.plastic, self.stable = plastic, deepcopy(plastic)
        for name, layer in list(self.stable.named_modules()):
            if isinstance(layer, nn.Conv2d):
                self.stable.set_submodule(name, _ScaledConvolution(layer))
        stages = len(plastic.residual_stages())
        self.stable_shares = nn.Parameter(torch.full((stages,), 0.5), requires_grad=False)

    def features(self, normalised: Tensor) -> Features:
        x, maps = normalised, []
        branches = self.stable.residual_stages(), self.plastic.residual_stages()
        for share, stable, plastic in zip(self.stable_shares, *branches, strict=True):
            x = share * stable(x) + (1 - share) * plastic(x)
            maps.append(x)
        return Features(self.by_position(x).float().mean(1), maps)
