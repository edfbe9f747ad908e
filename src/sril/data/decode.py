"""Any photo, PIL image or array as upright 8-bit RGB pixels of one size."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from threading import Lock
from typing import Any

import numpy as np
import pi_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from sril.data.content import is_encoded, read_encoded
from sril.data.images import key_of
from sril.errors import SrilError, first_line

MOST_PIXELS = 260_000_000
_SUFFIXES = "jpg jpeg jpe jfif mpo png webp gif bmp tif tiff avif heic heif hif ppm pgm"
PHOTO_SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
_TOO_LARGE = f"has more than {MOST_PIXELS // 10**6} megapixels; shrink it"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_NEARLY_BLACK_IN_16_BITS = 2**12


class _LiftedPixelLimit:
    """Phone cameras have passed Pillow's pixel limit, which can only be set for the whole process.

    It stands at ours while any thread decodes, and the last one to finish puts it back.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._decoding = 0
        self._original: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._decoding:
                self._original = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = self._original and max(self._original, MOST_PIXELS)
            self._decoding += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._decoding -= 1
            if not self._decoding:
                Image.MAX_IMAGE_PIXELS = self._original


_lifted_pixel_limit = _LiftedPixelLimit()
pi_heif.register_heif_opener()


def decoders() -> _LiftedPixelLimit:
    return _lifted_pixel_limit


def identify(source: Any) -> tuple[bytes, bytes | Image.Image]:
    """A photo's key, and its content for `to_pixels`. Errors read on from the photo's name."""
    if is_encoded(source):
        content = read_encoded(source)
        return key_of(content), content
    with _as_damage():
        image = to_rgb(source if isinstance(source, Image.Image) else _from_array(source))
    return key_of(repr(image.size).encode() + image.tobytes()), image


def to_pixels(content: bytes | Image.Image, side: int) -> np.ndarray:
    """The whole picture, stretched to (side, side, 3)."""
    picture = opened(content, side * 3 // 2) if isinstance(content, bytes) else content
    with _as_damage():
        return np.asarray(picture.resize((side, side), Image.Resampling.BICUBIC))


def opened(file: Any, least_side: int) -> Image.Image:
    """A JPEG decodes several times faster at a fraction of its size, so it may come smaller."""
    with _as_damage():
        image = Image.open(BytesIO(read_encoded(file)), formats=_FORMATS)
        image.draft(None, (least_side, least_side))
        return to_rgb(image)


def to_rgb(image: Image.Image) -> Image.Image:
    """The first frame, upright, in 8 bits, with any transparency laid on white."""
    if image.width * image.height > MOST_PIXELS:
        raise SrilError(_TOO_LARGE)
    image.load()
    # ImageOps.exif_transpose also rewrites the metadata, and fails on photos with odd tags.
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith(("I", "F")):
        image = _deep_grey_to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _deep_grey_to_8_bits(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, np.float32))
    low, high = float(values.min()), float(values.max())
    if image.mode == "F" and low >= 0 and high <= 255:
        low, high = 0, (1 if high <= 1 else 255)
    elif low == high or (low >= 0 and _NEARLY_BLACK_IN_16_BITS <= high < 2**16):
        low, high = 0, 2**16 - 1
    # Otherwise a sensor has used a sliver of the range, and only a stretch keeps the contrast.
    grey = ((values - low) * (255 / (high - low))).clip(0, 255).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _from_array(source: Any) -> Image.Image:
    is_tensor = hasattr(source, "detach")
    array = np.asarray(source.detach().cpu() if is_tensor else source)
    if array.ndim == 3:
        first, last = array.shape[0] in (1, 3, 4), array.shape[2] in (1, 3, 4)
        if first and (is_tensor or not last):
            array = array.transpose(1, 2, 0)
        if array.shape[2] == 1:
            array = array[:, :, 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not shaped or not array.size or array.dtype.kind not in "buif":
        raise SrilError(f"is not an image: it has shape {array.shape} and type {array.dtype}")
    if array.dtype == np.uint16:
        return Image.fromarray(array if array.ndim == 2 else (array >> 8).astype(np.uint8))
    if array.dtype != np.uint8:
        low, high = array.min(), array.max()
        if not 0 <= low <= high <= 255:
            raise SrilError(
                f"has values from {low:.3g} to {high:.3g}; give 0-255 or 0-1, not normalised"
            )
        in_unit_range = array.dtype.kind in "bf" and high <= 1.001
        array = (array * 255.0 if in_unit_range else array).round().astype(np.uint8)
    return Image.fromarray(array)


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except SrilError:
        raise
    except UnidentifiedImageError:
        raise SrilError("is damaged, or is not a photo") from None
    except Image.DecompressionBombError:
        raise SrilError(_TOO_LARGE) from None
    except Exception as error:  # Each decoder fails on damaged input in its own way.
        raise SrilError(f"is damaged: {first_line(error)}") from None
