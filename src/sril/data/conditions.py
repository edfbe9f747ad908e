"""Made-up weather and light, for benchmarks whose classes stay while the conditions change."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image, ImageFilter

from sril.data.images import ImageSet, key_of, split_keys, stack_keys

Condition = Literal["clear", "rain", "fog", "night", "blur", "noise"]
Random = np.random.Generator


def _rain(image: np.ndarray, random: Random) -> np.ndarray:
    side = len(image)
    drops = random.random((side, side, 1)) < 0.8 / side
    streaks = np.any([np.roll(drops, (k, k // 2), (0, 1)) for k in range(max(side // 6, 1))], 0)
    return np.where(streaks, 0.35 * image + 150, 0.8 * image)


def _fog(image: np.ndarray, random: Random) -> np.ndarray:
    coarse = Image.fromarray(random.uniform(0.4, 0.8, (3, 3)).astype(np.float32))
    thickness = np.asarray(coarse.resize(image.shape[:2], Image.Resampling.BILINEAR))[..., None]
    return (1 - thickness) * image + 215 * thickness


def _night(image: np.ndarray, random: Random) -> np.ndarray:
    return (image / 255) ** 1.5 * (70, 80, 110) + random.normal(0, 3, image.shape)


def _blur(image: np.ndarray, random: Random) -> np.ndarray:
    radius = len(image) * random.uniform(1, 1.6) / 32
    return np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(radius)))


_EFFECTS: dict[Condition, tuple[str, Callable[[np.ndarray, Random], np.ndarray]]] = {
    "clear": ("in clear light", lambda image, _: image),
    "rain": ("in the rain", _rain),
    "fog": ("in fog", _fog),
    "night": ("at night", _night),
    "blur": ("out of focus", _blur),
    "noise": ("with sensor noise", lambda image, random: image + random.normal(0, 28, image.shape)),
}


def descriptor_of(condition: Condition) -> str:
    return f"objects {_EFFECTS[condition][0]}"


def under(condition: Condition, images: ImageSet) -> ImageSet:
    """An image always comes out the same, since its own identity seeds the effect."""
    keys = stack_keys([key_of(key + condition.encode()) for key in split_keys(images.keys)])
    rows = np.arange(len(images))
    return replace(images, pixels=_Altered(images, keys, condition), rows=rows, keys=keys)


@dataclass(frozen=True)
class _Altered:
    source: ImageSet
    seeds: np.ndarray
    condition: Condition

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images, effect = self.source[rows].read(), _EFFECTS[self.condition][1]
        for image, seed in zip(images, self.seeds[rows].view(np.uint32), strict=True):
            image[:] = effect(image, np.random.default_rng(seed)).round().clip(0, 255)
        return images
