"""Any photo, PIL image or array as upright 8-bit RGB pixels of one size.

An error's message lacks its subject ("is damaged"): the caller puts the photo's name before it.
"""

from contextlib import nullcontext
from io import BytesIO
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from sril.data import bit_depth, colour
from sril.data.content import is_encoded, read_encoded
from sril.data.images import fitting_box, key_of, random_box
from sril.data.pillow_guard import MOST_PIXELS, guarded, too_many_pixels
from sril.data.preprocessing import Colours, Preprocessing, centre_box, whole_pixel_box
from sril.errors import SrilError

_SUFFIXES = "jpg jpeg jpe jfif mpo png webp gif bmp tif tiff avif heic heif hif ppm pgm"
PHOTO_SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_BIT_DEPTH_AT = 24
_HUGE_PIXELS = 64_000_000
_STRIP_ROWS = 128
_decoding_huge_photo = Lock()
# A PIL image reads its file on first use, which two threads must not do at once.
_loading_pil_image = [Lock() for _ in range(61)]

Content = bytes | Image.Image | np.ndarray
"""A photo file, a loaded PIL image, or 16-bit colour of shape (height, width, 3 or 4)."""


class _Picture(NamedTuple):
    """Upright, opaque and in 8 bits. `to_srgb` is left until it is small, when it costs little."""

    image: Image.Image
    to_srgb: ImageCms.ImageCmsTransform | None = None


def identify(source: Any) -> tuple[bytes, Content]:
    """A photo's key, and its content for `to_pixels`. No preprocessing changes the key."""
    if is_encoded(source):
        file = read_encoded(source)
        return key_of(file), file
    with guarded():
        content = _loaded(source) if isinstance(source, Image.Image) else _from_array(source)
        image = _picture(content, "as-stored").image
        return key_of(repr(image.size).encode() + image.tobytes()), content


def to_pixels(
    content: Content,
    side: int,
    preprocessing: Preprocessing | None = None,
    noise: np.ndarray | None = None,
    most_pixels: int = MOST_PIXELS,
) -> np.ndarray:
    """uint8 (side, side, 3). With `noise`, a crop is a random one in place of the centre."""
    preprocessing = preprocessing or Preprocessing()
    with guarded():
        if isinstance(content, bytes):
            # torchvision decodes a JPEG whole, and `bicubic-crop` is to match it.
            enough = {"stretch": side * 3 // 2, "centre-crop": 2 * side}
            least_side = enough.get(preprocessing.framing, most_pixels)
            image, to_srgb = _decoded(content, preprocessing.colours, least_side, most_pixels)
        else:
            image, to_srgb = _picture(content, preprocessing.colours)
            _require_few_enough_pixels(image, most_pixels)
        square = _framed(image, side, preprocessing.framing, noise)
        return np.asarray(to_srgb.apply(square) if to_srgb else square)


def _framed(image: Image.Image, side: int, framing: str, noise: np.ndarray | None) -> Image.Image:
    size = side, side
    if framing == "stretch":
        return image.resize(size, Image.Resampling.BICUBIC)
    if framing == "centre-crop":
        box = centre_box(*image.size) if noise is None else random_box(*image.size, noise)
        return image.resize(size, Image.Resampling.BILINEAR, box)
    if noise is None:
        return image.resize(size, Image.Resampling.BICUBIC, whole_pixel_box(*image.size, side))
    return image.crop(fitting_box(*image.size, noise)).resize(size, Image.Resampling.BILINEAR)


def to_thumbnail(file: bytes, side: int, most_pixels: int = MOST_PIXELS) -> Image.Image:
    """The whole photo for a person to look at, in sRGB, with no side longer than `side`."""
    with guarded():
        image, to_srgb = _decoded(file, "srgb", side, most_pixels)
        image.thumbnail((side, side))
        shown = to_srgb.apply(image) if to_srgb else image
        shown.info.clear()  # Or saving it would pass on the comments in the file.
        return shown


def _decoded(file: bytes, colours: Colours, least_side: int, most_pixels: int) -> _Picture:
    """A JPEG decodes several times faster at a fraction of its size, so it may come smaller."""
    image = _opened(file)
    _require_few_enough_pixels(image, most_pixels)
    image.draft(None, (least_side, least_side))
    is_huge = image.width * image.height > _HUGE_PIXELS
    with _decoding_huge_photo if is_huge else nullcontext():
        if colours == "srgb" and _has_16_bit_colour(image, file):
            turn, to_srgb = _turn(image), colour.transform_for(image)
            image = _from_16_bit_colour(_read_16_bit_colour(image, file), colours)
        else:
            image.load()
            turn = _turn(image)  # Only now: loading a TIFF turns it, and drops the tag.
            to_srgb = colour.transform_for(image, file) if colours == "srgb" else None
            image = _in_8_bits(image, colours)
        if is_huge and image.has_transparency_data:
            image = _shrunk_on_white(image, least_side)
        return _finished(image, turn, to_srgb)


def _picture(content: Image.Image | np.ndarray, colours: Colours) -> _Picture:
    if isinstance(content, np.ndarray):
        return _finished(_from_16_bit_colour(content, colours), None, None)
    to_srgb = colour.transform_for(content) if colours == "srgb" else None
    return _finished(_in_8_bits(content, colours), _turn(content), to_srgb)


def _finished(
    image: Image.Image, turn: Image.Transpose | None, to_srgb: ImageCms.ImageCmsTransform | None
) -> _Picture:
    image = _on_white(image)
    mode = to_srgb.input_mode if to_srgb else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return _Picture(image if turn is None else image.transpose(turn), to_srgb)


def _opened(file: bytes) -> Image.Image:
    try:
        return Image.open(BytesIO(file), formats=_FORMATS)
    except UnidentifiedImageError, ValueError:
        if file[4:11] != b"ftypavi":
            raise
        # The AVIF decoder refuses malformed EXIF, but passes over an item of an unknown type.
        return Image.open(BytesIO(file.replace(b"Exif", b"skip", 1)), formats=_FORMATS)


def _loaded(image: Image.Image) -> Image.Image:
    _require_few_enough_pixels(image)
    with _loading_pil_image[id(image) % len(_loading_pil_image)]:
        image.load()
        _turn(image)  # EXIF is parsed on first use too.
    return image


def _require_few_enough_pixels(image: Image.Image, limit: int = MOST_PIXELS) -> None:
    limit = min(limit, MOST_PIXELS)
    if image.width * image.height > limit:
        raise too_many_pixels(limit)


def _turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the metadata, and fails on photos with odd tags.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Malformed EXIF fails in many ways, and the pixels are none the worse.
        return None


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _shrunk_on_white(image: Image.Image, least_side: int) -> Image.Image:
    """Strip by strip, since `_on_white` holds four copies of what it is given."""
    factor = next((f for f in (8, 4, 2) if min(image.size) >= 4 * f * least_side), 1)
    shrunk = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    for top in range(0, image.height, _STRIP_ROWS):
        strip = image.crop((0, top, image.width, min(top + _STRIP_ROWS, image.height)))
        shrunk.paste(_on_white(strip).convert("RGB").reduce(factor), (0, top // factor))
    return shrunk


def _in_8_bits(image: Image.Image, colours: Colours) -> Image.Image:
    if not image.mode.startswith(("I", "F")):
        return image
    samples = np.asarray(image)
    rule = bit_depth.to_8_bits if colours == "srgb" else bit_depth.grey_to_8_bits_as_stored
    grey = rule(samples)
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _has_16_bit_colour(image: Image.Image, file: bytes) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in np.atleast_1d(image.getexif().get(ExifTags.Base.BitsPerSample, 0))
    return image.format == "PNG" and file[_PNG_BIT_DEPTH_AT] == 16


def _read_16_bit_colour(image: Image.Image, file: bytes) -> np.ndarray:
    """Pillow would keep only the upper 8 bits, where 12-bit data has 16 levels."""
    import pyvips

    load = pyvips.Image.pngload_buffer if image.format == "PNG" else pyvips.Image.tiffload_buffer
    pyvips.cache_set_max(0)  # Otherwise it keeps the last hundred photos in memory.
    samples = load(file, access="sequential", fail_on="error").numpy()
    return samples[:, :, : len(image.mode)] if image.format == "TIFF" else samples


def _from_16_bit_colour(samples: np.ndarray, colours: Colours) -> Image.Image:
    """`samples` is (height, width, channels): grey and alpha, RGB, or RGB and alpha."""
    if colours == "as-stored":
        return Image.fromarray((samples >> 8).astype(np.uint8))
    has_alpha = samples.shape[2] != 3
    shades = bit_depth.to_8_bits(samples[:, :, :-1] if has_alpha else samples)
    if has_alpha:
        shades = np.dstack([shades, (samples[:, :, -1] >> 8).astype(np.uint8)])
    return Image.fromarray(shades)


def _from_array(source: Any) -> Image.Image | np.ndarray:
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
    if array.shape[0] * array.shape[1] > MOST_PIXELS:
        raise too_many_pixels()
    if array.dtype == np.uint16:
        return Image.fromarray(array) if array.ndim == 2 else array
    if array.dtype != np.uint8:
        low, high = array.min(), array.max()
        if not 0 <= low <= high <= 255:
            raise SrilError(
                f"has values out of range: {low:.3g} to {high:.3g}; "
                "give 0-255 or 0-1, not normalised"
            )
        in_unit_range = array.dtype.kind in "bf" and high <= 1.001
        array = (array * 255.0 if in_unit_range else array).round().astype(np.uint8)
    return Image.fromarray(array)
