"""How a photo becomes a model's square of pixels."""

from typing import Literal

from sril.settings import Settings

CENTRE_SHARE = 224 / 256
Colours = Literal["srgb", "as-stored"]
Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""


class Preprocessing(Settings):
    """A model keeps the one that it was taught with, so that its embeddings stay comparable."""

    colours: Colours = "srgb"
    """`as-stored` ignores colour profiles, and cuts 16-bit colour to its upper 8 bits."""
    framing: Literal["stretch", "centre-crop", "bicubic-crop"] = "stretch"
    """The whole photo, or as for ImageNet a central square, `CENTRE_SHARE` of the shorter side.

    `bicubic-crop` takes that square as torchvision's bicubic `Resize` and `CenterCrop` do.
    """


def centre_box(width: int, height: int) -> Box:
    half = CENTRE_SHARE * min(width, height) / 2
    return width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half


def whole_pixel_box(width: int, height: int, side: int) -> Box:
    """The centre, cut on the pixel grid of the photo once its shorter side has been resized."""
    shorter = int(side / CENTRE_SHARE)
    across, down = (int(shorter * each / min(width, height)) for each in (width, height))
    left, top = round((across - side) / 2), round((down - side) / 2)
    return (
        left * width / across,
        top * height / down,
        (left + side) * width / across,
        (top + side) * height / down,
    )
