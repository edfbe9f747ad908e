"""Backbones that train from scratch: two for the task-incremental benchmarks, one for ImageNet."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from sril.networks.backbone import Backbone, BackboneSpec, Features
from sril.networks.cifar_resnet import convolution


def _layer(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(convolution(inputs, outputs, stride), nn.BatchNorm2d(outputs), nn.ReLU())


class _Stages(Backbone):
    def __init__(self, spec: BackboneSpec, stages: list[nn.Sequential], width: int) -> None:
        super().__init__(spec)
        self.stages = nn.ModuleList(stages)
        self.width = self.map_width = width

    def residual_stages(self) -> list[nn.Module]:
        return list(self.stages)

    def features(self, normalised: Tensor) -> Features:
        x, maps = normalised, []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return Features(self.by_position(x).float().mean(1), maps)


class ConvNet(_Stages):
    """Three strided convolutions: ten tasks take a minute or two on one core."""

    def __init__(self, spec: BackboneSpec) -> None:
        widths = (3, 32, 64, 128)
        super().__init__(spec, [_layer(*pair, stride=2) for pair in pairwise(widths)], widths[-1])


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, rectified: bool = True) -> None:
        super().__init__()
        self.rectified = rectified
        stride = 1 if inputs == outputs else 2
        self.branch = nn.Sequential(
            _layer(inputs, outputs, stride), convolution(outputs, outputs), nn.BatchNorm2d(outputs)
        )
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        total = self.branch(x) + self.shortcut(x)
        return F.relu(total) if self.rectified else total


class SmallImageResNet18(_Stages):
    """ResNet-18 with a 3 x 3 first convolution and no pooling after it."""

    def __init__(self, spec: BackboneSpec) -> None:
        widths = (64, 64, 128, 256, 512)
        stages = [nn.Sequential(_Residual(a, b), _Residual(b, b)) for a, b in pairwise(widths)]
        stages[0].insert(0, _layer(3, widths[0], stride=1))
        super().__init__(spec, stages, widths[-1])


class PodnetResNet18(_Stages):
    """ResNet-18 as PODNet, AFC and SRIL use it: a 3 x 3 first convolution, and maps before ReLU."""

    def __init__(self, spec: BackboneSpec) -> None:
        widths = (64, 64, 128, 256, 512)
        stages = [
            nn.Sequential(nn.ReLU(), _Residual(a, b), _Residual(b, b, rectified=False))
            for a, b in pairwise(widths)
        ]
        stages[0][0] = nn.Sequential(_layer(3, widths[0], stride=1), nn.MaxPool2d(3, 2, 1))
        super().__init__(spec, stages, widths[-1])
        for block in self.modules():
            if isinstance(block, _Residual):
                nn.init.zeros_(block.get_parameter("branch.2.weight"))
