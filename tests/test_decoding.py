"""Photo files and arrays as users really have them."""

import os
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import pictures, python, quick_learner, write_photos

import sril
from sril.data import decode, images, sources
from sril.data.loading import decoding_pool, load_all

PICTURE = pictures("any", 1)[0]


def decoded(source, preprocessing=None):
    return decode.to_pixels(decode.identify(source)[1], 16, preprocessing).astype(int)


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


def test_many_unusable_photos_give_each_cause_and_a_few_examples(pets, capsys):
    (pets / "empty.png").touch()
    paths = [*pets.glob("*/*.png"), *(f"gone/{n}.jpg" for n in range(500)), pets / "empty.png"]
    labels = [path.parent.name for path in paths[:24]] + ["cat"] * 501
    learner = quick_learner()
    with pytest.raises(sril.SrilError) as refusal:
        learner.learn(paths, labels)
    assert len(refusal.value.details) == 501
    assert refusal.value.lines[1:] == [
        *(f"  gone/{n}.jpg does not exist" for n in range(3)),
        "  ... and 497 more for the same reason",
        f"  {paths[-1]} is damaged, or is not a photo",
    ]
    for call in (learner.learn, learner.evaluate):
        capsys.readouterr()
        assert len(call(paths, labels, skip_bad=True).skipped) == 501
        assert capsys.readouterr().err.count("skipped:") == 5


def test_bytes_open_files_and_archive_members_are_the_photo(pets):
    learner = quick_learner()
    learner.learn(pets)
    path = saved(Image.fromarray(PICTURE), "a.jpg")
    just_written = BytesIO()
    just_written.write(path.read_bytes())
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(path)
    (expected,) = learner.predict(path)
    with path.open("rb") as file, zipfile.ZipFile("a.zip") as archive:
        for source in (path.read_bytes(), just_written, file, [zipfile.Path(archive, "a.jpg")]):
            assert [each.top for each in learner.predict(source)] == [expected.top]
        assert decode.identify(file)[0] == decode.identify(path)[0]
    assert "closed file" in learner.predict([file])[0].error
    with path.open() as text:
        assert "open it with 'rb'" in learner.predict([text])[0].error


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.avif"])
@pytest.mark.parametrize("start", [b"XX\0*\0\0\0\x08", b"MM\0*\xff\xff\xff\xff"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_malformed_exif_is_read_upright(name, start):
    exif = Image.Exif()
    exif[0x010E] = "a description"
    clean = saved(Image.fromarray(PICTURE), name, exif=exif).read_bytes()
    assert b"MM\0*\0\0\0\x08" in clean
    if name == "a.png":  # Its chunks have checksums.
        broken = saved(Image.fromarray(PICTURE), name, exif=start + b"junk").read_bytes()
    else:
        broken = clean.replace(b"MM\0*\0\0\0\x08", start)
    assert np.array_equal(decoded(broken), decoded(clean))


def test_threads_share_a_photo_and_leave_pillows_limit_alone(monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    path = saved(Image.fromarray(noise), "a.png")
    expected, unread = decoded(path), [Image.open(path) for _ in range(10)]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(4) as pool:
        shared = [source for image in unread for source in (image, image, path, path)]
        assert all(np.array_equal(pixels, expected) for pixels in pool.map(decoded, shared))
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize(("ranks", "threads"), [("1", 12), ("4", 3), ("16", 1)])
def test_local_ranks_share_the_cores(monkeypatch, ranks, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert decoding_pool()._max_workers == threads


def test_a_huge_transparent_photo_is_flattened_in_strips(monkeypatch):
    with_alpha = np.dstack([PICTURE, PICTURE[::-1, :, 0]])
    path = saved(Image.fromarray(with_alpha).resize((800, 1000)), "a.png")
    whole = decoded(path)
    monkeypatch.setattr(decode, "_HUGE_PIXELS", 1000)
    assert np.abs(decoded(path) - whole).max() <= 1


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_huge_transparent_photo_is_held_once_or_names_memory_as_the_cause():
    Image.new("RGBA", (4000, 4000), (0, 0, 0, 128)).save("a.png", compress_level=1)
    code = """
import resource, sril
from sril.data import decode
decode._HUGE_PIXELS = 10**7
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for spare in (0.5, 1.5):
    resource.setrlimit(resource.RLIMIT_AS, (used + int(spare * 4 * 4000**2), -1))
    try:
        print(decode.to_pixels(open("a.png", "rb").read(), 16).mean())
    except sril.SrilError as error:
        print(error)
"""
    assert python(code).stdout == "needs more memory to decode than is free; shrink it\n127.0\n"
