"""Colour profiles, 16-bit photos, and models that keep the rules they were taught with."""

import shutil
import struct
from io import BytesIO
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from support import pictures, quick_learner

import sril
from sril.data import colour, decode
from sril.data.preprocessing import Preprocessing

AS_STORED = Preprocessing(colours="as-stored")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
PICTURE = pictures("any", 1)[0]
RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)
PROFILES = {
    "P3": ((0.3127, 0.3290), (0.68, 0.32, 0.265, 0.69, 0.15, 0.06), 2.2),
    "Adobe RGB": ((0.3127, 0.3290), (0.64, 0.33, 0.21, 0.71, 0.15, 0.06), 563 / 256),
    "ProPhoto": ((0.3457, 0.3585), (0.7347, 0.2653, 0.1596, 0.8404, 0.0366, 0.0001), 1.8),
}


def profile(name):
    white, primaries, gamma = PROFILES[name]
    return imagecodecs.cms_profile("rgb", whitepoint=white, primaries=primaries, gamma=gamma)


def decoded(source, preprocessing=None, side=16):
    return decode.to_pixels(decode.identify(source)[1], side, preprocessing).astype(int)


def encoded(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def in_space(name):
    return ImageCms.profileToProfile(Image.fromarray(PICTURE), SRGB, BytesIO(profile(name)))


@pytest.mark.parametrize("name", PROFILES)
def test_a_wide_gamut_photo_equals_its_srgb_twin(name):
    image = in_space(name)
    assert np.abs(np.asarray(image, int) - PICTURE).mean() > 3
    deep = imagecodecs.tiff_encode(np.asarray(image, np.uint16) * 257, iccprofile=profile(name))
    for source in (image, encoded(image), encoded(image.convert("RGBA"), "TIFF"), deep):
        assert np.abs(decoded(source) - PICTURE).mean() < 1
        assert np.array_equal(decoded(source, AS_STORED), image)


def test_srgb_broken_and_unsuited_profiles_change_no_pixel():
    grey = imagecodecs.cms_profile("gray", whitepoint=(0.3457, 0.3585), gamma=1.0)
    for icc in (SRGB.tobytes(), b"junk" * 40, profile("P3")[:200], grey):
        assert np.array_equal(decoded(encoded(Image.fromarray(PICTURE), icc_profile=icc)), PICTURE)
    assert (
        colour.transform_for(
            Image.open(BytesIO(encoded(in_space("P3"), icc_profile=SRGB.tobytes())))
        )
        is None
    )
    # Half of the light is 188 in sRGB.
    assert (decoded(encoded(Image.new("L", (9, 9), 128), icc_profile=grey)) == 188).all()


def test_a_cmyk_profile():
    """A made-up press, on which only black ink shows: an ICC lut8 from CMYK to Lab."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    corners = bytes([255, 128, 128, 0, 128, 128]) * 8
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + 4 * ramp + corners + 3 * ramp
    body = struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    header = struct.pack(">I4xI12s12x4s88x", 128 + len(body), 2 << 24, b"prtrCMYKLab ", b"acsp")
    file = encoded(Image.new("CMYK", (9, 9), (255, 0, 0, 128)), "TIFF", icc_profile=header + body)
    assert np.abs(decoded(file) - 119).max() <= 2  # A lightness of 50.
    assert (decoded(file, AS_STORED) == (0, 127, 127)).all()


def test_a_cameras_adobe_rgb_mark():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    file = encoded(in_space("Adobe RGB"), "JPEG", exif=exif, quality=100, subsampling=0)
    assert np.abs(decoded(file) - PICTURE).mean() < 1.5


@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "expected"),
    [
        (1, 13, (200, 90, 40), (200, 90, 40)),
        (2, 2, (200, 90, 40), (200, 90, 40)),
        (12, 13, (234, 51, 35), (255, 0, 0)),  # sRGB's red, in Display P3.
        (1, 8, (128,) * 3, (188,) * 3),
        (9, 16, (97,) * 3, (100,) * 3),  # An 18% grey card is 26 of 203 nits.
        (9, 18, (128,) * 3, (153,) * 3),
    ],
)
def test_nclx(primaries, transfer, stored, expected):
    image = Image.new("RGB", (16, 16), stored)
    avif = imagecodecs.avif_encode(np.asarray(image), 100, primaries=primaries, transfer=transfer)
    image.info["nclx_profile"] = {  # As the HEIC decoder reports it.
        "color_primaries": primaries,
        "transfer_characteristics": transfer,
    }
    for source in (bytes(avif), image):
        assert np.abs(decoded(source) - expected).max() <= 2


def deep_forms(grey):
    """One picture as grey and as colour, in arrays and files."""
    grey = grey.round().astype(np.uint16)
    rgb = np.dstack([grey] * 3)
    opaque = np.full_like(grey, 65535)
    pngs = map(imagecodecs.png_encode, (grey, rgb, np.dstack([grey, opaque])))
    tiffs = [
        encoded(Image.fromarray(grey), "TIFF"),
        imagecodecs.tiff_encode(rgb.copy(), photometric="rgb", compression="lzw", byteorder=">"),
        imagecodecs.tiff_encode(np.stack([grey] * 3), photometric="rgb", planarconfig="separate"),
    ]
    return [grey, rgb, np.dstack([rgb, opaque]), *pngs, *tiffs]


@pytest.mark.parametrize(("low", "high"), [(0, 4095), (300, 700), (0, 16383), (30_000, 30_400)])
def test_a_sensors_contrast_survives_hot_and_dead_pixels(low, high):
    levels = low + RAMP * (high - low)
    clean = decoded(levels.round().astype(np.uint16), side=32)
    assert (clean.min(), clean.max()) == (0, 255)
    assert np.abs(clean[..., 0] - 255 * RAMP).max() < 10
    levels[9, 9], levels[20, 3] = 65535, 0
    clean[9, 9], clean[20, 3] = 255, 0
    for source in deep_forms(levels):
        assert np.array_equal(decoded(source, side=32), clean)


@pytest.mark.parametrize("shades", [255 * RAMP, 40 + 100 * RAMP, 0 * RAMP, 0 * RAMP + 30])
def test_a_16_bit_photo_equals_its_8_bit_version(shades):
    for source in deep_forms(shades.round() * 257):
        assert np.array_equal(decoded(source, side=32)[..., 1], shades.round())


@pytest.mark.parametrize("low", [0, 2000, 30_000])
def test_slightly_more_range_never_changes_a_picture_much(low):
    spans = np.geomspace(500, 65535 - low, 500)
    results = [decoded((low + RAMP * span).astype(np.uint16)) for span in spans]
    assert np.abs(np.diff(results, axis=0)).max() <= 12


@pytest.mark.parametrize("white", [1, 255])
def test_a_float_photo_with_a_hot_pixel(white):
    levels = (RAMP * white).astype(np.float32)
    levels[9, 9], levels[3, 3] = 1e6, np.nan
    wrong = decoded(Image.fromarray(levels), side=32)[..., 0] != (255 * RAMP).round()
    assert wrong.sum() == 2


def test_16_bit_colour_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    shallow = encoded(Image.fromarray(PICTURE), exif=exif)
    chunk = shallow[shallow.index(b"eXIf") - 4 : shallow.index(b"IDAT") - 4]
    deep = imagecodecs.png_encode(PICTURE.astype(np.uint16) * 257)
    assert np.array_equal(decoded(deep[:33] + chunk + deep[33:]), np.rot90(PICTURE, -1))


def test_keys_are_those_that_stored_models_hold():
    deep = (RAMP * 4000).astype(np.uint16)
    rgba = np.dstack([deep % 251, deep % 241, deep % 239, deep % 233]).astype(np.uint8)
    tagged = Image.fromarray(rgba[..., :3])
    tagged.info["icc_profile"] = profile("P3")
    sources = (deep, np.dstack([deep] * 3), rgba, tagged)
    assert [decode.identify(source)[0].hex()[:12] for source in sources] == [
        "c7c2d9fb0506",
        "58fb9e42fb12",
        "3ba6f31292e0",
        "fce1ccc38a25",
    ]


def test_a_stored_model_goes_on_ignoring_profiles_and_a_new_one_does_not(pets):
    tagged = in_space("ProPhoto")
    shutil.copytree(Path(__file__).parent / "stored_models/format-1/discriminant", "old")
    for name, learner in (("old", sril.load("old")), ("new", quick_learner())):
        learner.learn(pets)
        learner.save(name)
        first, untagged, converted = sril.load(name).predict(
            [tagged, np.asarray(tagged), decoded(tagged)]
        )
        same, other = (untagged, converted) if name == "old" else (converted, untagged)
        assert first.familiarity == pytest.approx(same.familiarity, rel=1e-5)
        assert first.familiarity != pytest.approx(other.familiarity, rel=1e-3)
