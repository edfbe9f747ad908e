"""AutoAugment's CIFAR-10 policy (Cubuk et al., 2019), on a whole batch and with fixed shapes.

The host draws each image's two operations as numbers. The device then runs every operation on
every image, with numbers that change nothing where it was not drawn.
"""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_LEVELS = 9
_LONGEST_SHIFT = 150 / 331
_FILL = 128
_LUMA = (0.299, 0.587, 0.114)
_TRIVIAL = (
    *("Rotate", "ShearY", "TranslateX", "TranslateY", "Brightness", "Color", "Contrast"),
    *("Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
)


class Operation(NamedTuple):
    """The defaults change nothing."""

    angle: float = 0
    shear: float = 0
    right: float = 0
    down: float = 0
    brightness: float = 1
    colour: float = 1
    contrast: float = 1
    sharpness: float = 1
    tone_step: float = 1
    invert_from: float = 256
    stretch: float = 0
    equalise: float = 0


def operation(name: str, level: int | None, sign: int) -> Operation:
    size = (level or 0) / _LEVELS
    signed = sign * size
    return {
        "Rotate": Operation(angle=math.radians(30 * signed)),
        "ShearY": Operation(shear=0.3 * signed),
        "TranslateX": Operation(right=_LONGEST_SHIFT * signed),
        "TranslateY": Operation(down=_LONGEST_SHIFT * signed),
        "Brightness": Operation(brightness=1 + 0.9 * signed),
        "Color": Operation(colour=1 + 0.9 * signed),
        "Contrast": Operation(contrast=1 + 0.9 * signed),
        "Sharpness": Operation(sharpness=1 + 0.9 * signed),
        "Posterize": Operation(tone_step=2 ** round(4 * size)),
        "Solarize": Operation(invert_from=255 * (1 - size)),
        "Invert": Operation(invert_from=0),
        "AutoContrast": Operation(stretch=1),
        "Equalize": Operation(equalise=1),
    }[name]


@cache
def _policy() -> tuple[Tensor, Tensor]:
    """Chances by (sub-policy, turn), and operations by (sub-policy, turn, sign)."""
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    pairs = AutoAugment(AutoAugmentPolicy.CIFAR10).policies
    chances = [[chance for _, chance, _ in pair] for pair in pairs]
    operations = [
        [[operation(name, level, sign) for sign in (1, -1)] for name, _, level in pair]
        for pair in pairs
    ]
    return torch.tensor(chances), torch.tensor(operations)


def draw(images: int, random: torch.Generator) -> Tensor:
    """Two operations for each image, end to end."""
    chances, operations = _policy()
    pair = torch.randint(len(chances), (images, 1), generator=random)
    signs = torch.randint(2, (images, 2), generator=random)
    happens = torch.rand(images, 2, generator=random) < chances[pair[:, 0]]
    drawn = operations[pair, torch.arange(2), signs]
    return torch.where(happens[..., None], drawn, torch.tensor(Operation())).flatten(1)


@cache
def _trivial_operations() -> Tensor:
    """Each operation at each level and sign, and as many again that change nothing."""
    sizes = list(product(range(_LEVELS + 1), (1, -1)))
    changing = [operation(name, *size) for name in _TRIVIAL for size in sizes]
    return torch.tensor(changing + [Operation()] * len(sizes))


def draw_trivial(images: int, random: torch.Generator) -> Tensor:
    """TrivialAugment (Müller and Hutter, 2021): one operation for each image, of any strength."""
    operations = _trivial_operations()
    return operations[torch.randint(len(operations), (images,), generator=random)]


def apply(images: Tensor, drawn: Tensor) -> Tensor:
    """Images in [0, 1], and a row of `draw` for each."""
    tones = (images * 255).round()
    for numbers in drawn.split(len(Operation._fields), 1):
        columns = numbers[:, :, None, None, None].unbind(1)
        tones = _recoloured(_moved(tones, *columns[:4]), *columns[4:])
    return tones / 255


def _moved(tones: Tensor, angle: Tensor, shear: Tensor, right: Tensor, down: Tensor) -> Tensor:
    side = tones.shape[-1]
    centres = (2 * torch.arange(side, device=tones.device) + 1) / side - 1
    x, y = centres.view(1, 1, side, 1), centres.view(1, side, 1, 1)
    across, along = ((shift * side).trunc() * 2 / side for shift in (right, down))
    source_x = x * angle.cos() - y * angle.sin() - across
    source_y = x * angle.sin() + y * angle.cos() + shear * (x + 1) - along
    grid = torch.cat([source_x, source_y], -1)
    return F.grid_sample(tones - _FILL, grid, "nearest", align_corners=False) + _FILL


def _recoloured(tones: Tensor, *numbers: Tensor) -> Tensor:
    brightness, colour, contrast, sharpness, step, invert_from, stretch, equalise = numbers
    grey = torch.stack([tones[:, c] * share for c, share in enumerate(_LUMA)], 1).sum(1, True)
    inner = (9 * F.avg_pool2d(tones, 3, 1) + 4 * tones[..., 1:-1, 1:-1]) / 13
    edges = F.pad(tones[..., 1:-1, 1:-1] - inner, (1, 1, 1, 1))
    # At most one factor differs from 1, so their effects add.
    tones = (
        tones * brightness
        + (colour - 1) * (tones - grey)
        + (contrast - 1) * (tones - grey.mean((2, 3), keepdim=True))
        + (sharpness - 1) * edges
    )
    tones = (tones.clamp(0, 255).round() / step).floor() * step
    tones = torch.where(tones >= invert_from, 255 - tones, tones)
    low, high = tones.amin((2, 3), keepdim=True), tones.amax((2, 3), keepdim=True)
    stretched = ((tones - low) * 255 / (high - low).clamp(min=1)).floor()
    tones = torch.where((stretch > 0) & (high > low), stretched, tones)
    return torch.where(equalise > 0, _equalised(tones), tones)


def _equalised(tones: Tensor) -> Tensor:
    """Pillow's rule, channel by channel."""
    flat = tones.flatten(2)
    index = flat.long()
    counts = flat.new_zeros(*flat.shape[:2], 256).scatter_add(2, index, torch.ones_like(flat))
    step = ((flat.shape[2] - counts.gather(2, index.amax(2, keepdim=True))) / 255).floor()
    table = ((counts.cumsum(2) - counts + (step / 2).floor()) / step.clamp(min=1)).floor()
    return torch.where(step > 0, table.clamp(max=255).gather(2, index), flat).view(tones.shape)
