"""The small-image ResNet of PODNet and SRIL. It is not the textbook one: see `_Block`."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from sril.networks.backbone import Backbone, BackboneSpec, Features

BLOCKS_PER_STAGE = {"resnet8": 1, "resnet20": 3, "resnet32": 5}
CIFAR_MEAN = (0.5071, 0.4867, 0.4408)
CIFAR_STD = (0.2675, 0.2565, 0.2761)
_WIDTHS = (16, 32, 64)


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class _Block(nn.Module):
    """No ReLU follows the sum, and a downsampling shortcut has no weights."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added_channels = outputs - inputs
        self.conv1 = convolution(inputs, outputs, stride=2 if self.added_channels else 1)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = convolution(outputs, outputs)
        self.norm2 = nn.BatchNorm2d(outputs)
        nn.init.zeros_(self.norm2.weight)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x)))))
        if self.added_channels:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added_channels))
        return residual + x


class CifarResNet(Backbone):
    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec)
        depth = BLOCKS_PER_STAGE[spec.architecture]
        outputs = [width for width in _WIDTHS for _ in range(depth)]
        self.stem = nn.Sequential(convolution(3, outputs[0]), nn.BatchNorm2d(outputs[0]), nn.ReLU())
        self.blocks = nn.ModuleList(map(_Block, [outputs[0], *outputs[:-1]], outputs, strict=True))
        self.mapped_blocks = (depth, 2 * depth, 3 * depth - 1, 3 * depth)
        self.width = self.map_width = outputs[-1]

    def residual_stages(self) -> list[nn.Module]:
        layers, ends = [self.stem, *self.blocks], sorted({-1, *self.mapped_blocks})
        return [nn.Sequential(*layers[start + 1 : end + 1]) for start, end in pairwise(ends)]

    def allow_side(self, side: int) -> int:
        return side

    def features(self, normalised: Tensor) -> Features:
        x, maps = self.stem(normalised), []
        for number, block in enumerate(self.blocks, start=1):
            x = block(x)
            if number in self.mapped_blocks:
                maps.append(x)
        # Pooling this view keeps the whole backward pass channels-last.
        return Features(self.by_position(x).float().mean(1), maps)
