"""The colour space that a photo declares, and its conversion to sRGB by Little CMS."""

import re
from functools import cache, lru_cache
from io import BytesIO
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageCms

from sril.data.icc import rgb_profile

_MODE_OF_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_D65 = (0.3127, 0.3290)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_ADOBE_RGB, _ADOBE_GAMMA = (0.640, 0.330, 0.210, 0.710, 0.150, 0.060), 563 / 256
_SIGNALS = np.linspace(0, 1, 1024)
# By the code points of ITU-T H.273: the white point, and the x and y of red, green and blue.
_BT709 = 1
_PRIMARIES = {
    _BT709: (_D65, (0.640, 0.330, 0.300, 0.600, 0.150, 0.060)),
    9: (_D65, (0.708, 0.292, 0.170, 0.797, 0.131, 0.046)),
    11: ((0.314, 0.351), _P3),
    12: (_D65, _P3),
}
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0}
_PQ, _HLG = 16, 18
_HDR_WHITE_SIGNAL = {_PQ: 0.58, _HLG: 0.75}  # ITU-R BT.2408's reference white.
_NCLX_BOX = re.compile(rb"\x00\x00\x00\x13colrnclx\x00(.)\x00(.)", re.DOTALL)
_HEADER_BYTES = 2**16
_UNCALIBRATED = 0xFFFF
_ROUNDING = 1


def transform_for(image: Image.Image, file: bytes = b"") -> ImageCms.ImageCmsTransform | None:
    """From the image's colours to sRGB; None if they are sRGB, undeclared or declared wrongly."""
    profile = image.info.get("icc_profile") or _implied_profile(image, file)
    transform = _transform(profile) if isinstance(profile, bytes) else None
    if transform is None:
        return None
    # Editors leave a profile behind when they change the mode.
    is_grey = Image.getmodebase(image.mode) == "L"
    suits = {"CMYK": image.mode == "CMYK", "L": is_grey, "RGB": image.mode not in ("CMYK", "LAB")}
    return transform if suits[transform.input_mode] else None


@lru_cache(maxsize=32)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        mode = _MODE_OF_SPACE[source.profile.xcolor_space]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, KeyError, ValueError, ImageCms.PyCMSError:
        return None  # As viewers do, show a photo with a broken profile as sRGB.
    return None if _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """sRGB comes under many names, so it is known by what it does to a chart of colours."""
    colours = np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)
    chart = Image.fromarray(colours).convert(transform.input_mode)
    before, after = (np.asarray(c, int) for c in (chart.convert("RGB"), transform.apply(chart)))
    return bool(np.abs(after - before).max() <= _ROUNDING)


def _implied_profile(image: Image.Image, file: bytes) -> bytes | None:
    """For photos that name their colour space, and embed no profile."""
    if nclx := image.info.get("nclx_profile"):
        return _nclx_profile(nclx["color_primaries"], nclx["transfer_characteristics"])
    # Pillow does not pass on an AVIF's nclx box.
    if image.format == "AVIF" and (box := _NCLX_BOX.search(file, 0, _HEADER_BYTES)):
        return _nclx_profile(ord(box[1]), ord(box[2]))
    return _adobe_rgb_profile() if _camera_says_adobe_rgb(image) else None


def _camera_says_adobe_rgb(image: Image.Image) -> bool:
    """Cameras mark it in EXIF alone, as the DCF standard's "option file"."""
    if b"R03\x00" not in (image.info.get("exif") or b""):
        return False
    try:
        exif = image.getexif()
        space = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace)
        index = exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex)
    except Exception:  # Malformed EXIF fails in many ways, and says nothing.
        return False
    return (space, index) == (_UNCALIBRATED, "R03")


@cache
def _adobe_rgb_profile() -> bytes:
    return rgb_profile(_D65, _ADOBE_RGB, _SIGNALS**_ADOBE_GAMMA)


@cache
def _nclx_profile(primaries: int, transfer: int) -> bytes | None:
    """Video's primaries and curves are close to sRGB's, and are taken for them."""
    primaries = primaries if primaries in _PRIMARIES else _BT709
    if primaries == _BT709 and transfer not in (*_GAMMAS, _PQ, _HLG):
        return None
    white, corners = _PRIMARIES[primaries]
    light = _linear_light(_SIGNALS, transfer)
    light /= _linear_light(np.array(_HDR_WHITE_SIGNAL.get(transfer, 1.0)), transfer)
    return rgb_profile(white, corners, light)


def _linear_light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Up to a constant factor. PQ and HLG are as ITU-R BT.2100 defines them."""
    if transfer in _GAMMAS:
        return signal ** _GAMMAS[transfer]
    if transfer == _PQ:
        root = signal ** (32 / 2523)
        return (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 299 / 16 * root)) ** (8192 / 1305)
    if transfer == _HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, upper)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
