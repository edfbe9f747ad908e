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
    framing: Literal["stretch", "centre-crop"] = "stretch"
    """The whole photo, or as for ImageNet a central square, `CENTRE_SHARE` of the shorter side."""


def centre_box(width: int, height: int) -> Box:
    half = CENTRE_SHARE * min(width, height) / 2
    return width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half
