"""Photo files and arrays as users really have them."""

from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import pictures, quick_learner, write_photos

import sril
from sril.data import decode, images, sources
from sril.data.loading import load_all

PICTURE = pictures("any", 1)[0]
GREY = PICTURE[..., 0]


def decoded(source):
    with decode.decoders():
        return decode.to_pixels(decode.identify(source)[1], 16).astype(int)


def saved(image, name, **options):
    image.save(name, **options)
    return Path(name)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(Image.fromarray(PICTURE), "turned.png", exif=exif)
    assert np.array_equal(decoded(file), ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.JPG", "CMYK"), ("a.gif", "P"), ("a.webp", "RGB"), ("a.avif", "RGB"), ("a.tif", "RGBA")],
)
def test_formats_and_modes(name, mode):
    image = Image.fromarray(PICTURE)
    image = image.quantize() if mode == "P" else image.convert(mode)
    options = {} if name.endswith(".tif") else {"quality": 100}
    assert np.abs(decoded(saved(image, name, **options)) - PICTURE).mean() < 8


def test_16_bits():
    full_range = saved(Image.fromarray(GREY.astype(np.uint16) * 257), "deep.png")
    assert np.array_equal(decoded(full_range)[..., 0], GREY)
    sensor = decoded(saved(Image.fromarray(GREY.astype(np.uint16) + 300), "sensor.tif"))
    assert (sensor.min(), sensor.max()) == (0, 255)


def test_transparency_is_white_whatever_lies_under_it():
    assert (decoded(saved(Image.new("RGBA", (9, 9), (9, 0, 0, 0)), "a.png")) == 255).all()
    assert (decoded(saved(Image.new("P", (9, 9), 0), "a.gif", transparency=0)) == 255).all()


def test_arrays_and_tensors_equal_the_picture():
    planes = torch.tensor(PICTURE).permute(2, 0, 1)
    for source in (PICTURE.astype("int64"), PICTURE / 255, planes, planes / 255):
        assert np.array_equal(decoded(source), PICTURE)
    with pytest.raises(sril.SrilError, match="not normalised"):
        decoded(planes / 128 - 1)


def test_too_many_pixels_are_refused_unread():
    content = BytesIO()
    Image.new("1", (24_000, 24_000)).save(content, "PNG")
    Path("huge.png").write_bytes(content.getvalue()[:1000])
    with pytest.raises(sril.SrilError, match="260 megapixels"):
        decoded(Path("huge.png"))


def test_images_spill_to_disk_unchanged(monkeypatch, pets):
    in_memory = load_all(sources.labelled(pets, None, "train", ()), 16).images.read()
    monkeypatch.setattr(images, "_SPOOL_BYTES_IN_MEMORY", 2000)
    spilled = load_all(sources.labelled(pets, None, "train", ()), 16).images
    assert np.array_equal(spilled[::-1].read(), in_memory[::-1])


def test_every_unusable_photo_is_named_before_learning(pets, tmp_path):
    whole = (pets / "cat/0-0.png").read_bytes()
    (pets / "cat/cut.png").write_bytes(whole[:80])
    (pets / "dog/empty.jpg").touch()
    (pets / "dog/twin.png").write_bytes(whole)
    learner = quick_learner()
    with pytest.raises(sril.SrilError) as refusal:
        learner.learn(pets)
    assert all(name in str(refusal.value) for name in ("cut.png", "empty.jpg", "twin", "0-0.png"))
    assert learner.classes == []
    assert len(learner.learn(pets, skip_bad=True).skipped) == 3
    assert learner.info()["photos_per_class"] == {"cat": 11, "dog": 12}
    relabelled = write_photos(tmp_path / "later", {"dog": 12})
    (relabelled / "dog").rename(relabelled / "wolf")
    with pytest.raises(sril.SrilError, match="was taught as 'dog'"):
        learner.learn(relabelled)
