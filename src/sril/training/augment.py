"""Batched augmentation on the device. Random numbers come in as a tensor, so a step is pure."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from sril.data.images import WIDEST_ASPECT
from sril.networks.backbone import as_images
from sril.training import auto_augment

NOISE_PER_IMAGE = 6
BOX_NOISE = 4
Crop = Literal["pad", "window", "resize", "affine", "imagenet", "none"]
Policy = bool | Literal["trivial"]
_SMALLEST_AREA = {"resize": 0.3, "affine": 0.5}
_MOST_ROTATION = math.radians(15)
_MOST_SHEAR = 0.2


@dataclass(frozen=True)
class Augmentation:
    crop: Crop = "pad"
    flip: bool = True
    brightness: float = 63 / 255
    auto_augment: Policy = False
    cutout: float = 0.0
    """The side of a square to black out, as a share of the image's."""
    side: int | None = None
    """The result's side. A `window` is cut out at this size, and other crops shrink to it."""

    @property
    def crops_on_reading(self) -> bool:
        """Only the reader has the whole photo at full resolution."""
        return self.crop == "imagenet"

    def draw(self, images: int, random: torch.Generator) -> Tensor:
        """A row of noise for each image."""
        columns = [torch.rand(images, NOISE_PER_IMAGE, generator=random)]
        if self.cutout or self.auto_augment:
            columns.append(torch.rand(images, 2, generator=random))
        if self.auto_augment:
            draw = auto_augment.draw if self.auto_augment is True else auto_augment.draw_trivial
            columns.append(draw(images, random))
        if self.crop == "affine":
            columns.append(torch.rand(images, 2, generator=random))
        return torch.cat(columns, 1)

    def __call__(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """(n, side, side, 3) pixels and their rows of noise, to (n, 3, side, side) from 0 to 1."""
        left, top, area, aspect, mirror, light = noise[:, :NOISE_PER_IMAGE].unbind(1)
        mirrored = mirror < (0.5 if self.flip else 0.0)
        if self.crop in _SMALLEST_AREA:
            area = _SMALLEST_AREA[self.crop] + (1 - _SMALLEST_AREA[self.crop]) * area
            tilt = None
            if self.crop == "affine":
                noise, tilt = noise[:, :-2], noise[:, -2:]
            images = _resized_crop(pixels, left, top, area, aspect, mirrored, tilt)
        else:
            padding = pixels.shape[1] // 8 if self.crop == "pad" else 0
            side = (self.side if self.crop == "window" else None) or pixels.shape[1]
            images = _padded_crop(pixels, padding, side, left, top, mirrored)
        factor = 1 + self.brightness * (2 * light - 1)
        images = (images * factor[:, None, None, None]).clamp(max=1)
        if self.auto_augment:
            images = auto_augment.apply(images, noise[:, NOISE_PER_IMAGE + 2 :])
        if self.cutout:
            centres = noise[:, NOISE_PER_IMAGE : NOISE_PER_IMAGE + 2]
            images = _blacked_out(images, centres, self.cutout)
        if self.side and self.crop != "window":
            images = F.interpolate(images, self.side, mode="bilinear", antialias=True)
        return images


def _blacked_out(images: Tensor, centres: Tensor, share: float) -> Tensor:
    side = images.shape[-1]
    offsets = torch.arange(side, device=images.device) + 0.5 - (centres * side).floor()[..., None]
    rows, columns = (offsets.abs() < share * side / 2).unbind(1)
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def _padded_crop(
    pixels: Tensor, padding: int, side: int, left: Tensor, top: Tensor, mirrored: Tensor
) -> Tensor:
    count, whole = pixels.shape[:2]
    span = torch.arange(side, device=pixels.device)
    shifts = whole + 2 * padding - side + 1
    rows = (top * shifts).long()[:, None] + span
    columns = (left * shifts).long()[:, None] + torch.where(
        mirrored[:, None], side - 1 - span, span
    )
    padded = F.pad(pixels, (0, 0, padding, padding, padding, padding))
    samples = torch.arange(count, device=pixels.device)
    return as_images(padded[samples[:, None, None], rows[:, :, None], columns[:, None, :]])


def _resized_crop(
    pixels: Tensor,
    left: Tensor,
    top: Tensor,
    area: Tensor,
    aspect: Tensor,
    mirrored: Tensor,
    tilt: Tensor | None,
) -> Tensor:
    """`area` is the crop's share of the image. `tilt`, (n, 2) of noise, rotates and shears it."""
    side = pixels.shape[1]
    aspect = torch.exp(math.log(WIDEST_ASPECT) * (2 * aspect - 1))
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    centres = (2 * torch.arange(side, device=pixels.device) + 1) / side - 1
    x = torch.where(mirrored, -width, width)[:, None, None] * centres
    y = height[:, None, None] * centres[:, None]
    if tilt is not None:
        rotation, shear = (2 * tilt - 1)[:, :, None, None].unbind(1)
        of_rows = _MOST_ROTATION * rotation
        of_columns = of_rows + _MOST_SHEAR * shear
        x, y = x * of_rows.cos() - y * of_columns.sin(), x * of_rows.sin() + y * of_columns.cos()
    x = x + ((1 - width) * (2 * left - 1))[:, None, None]
    y = y + ((1 - height) * (2 * top - 1))[:, None, None]
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1)
    return F.grid_sample(as_images(pixels), grid, padding_mode="border", align_corners=False)
