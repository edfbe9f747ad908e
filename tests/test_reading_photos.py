"""Files, folders, manifests and arrays as users really have them."""

import unicodedata
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import pictures, quick_learner, write_photos

import sril
from sril.data import decode, folders, images, sources
from sril.data.loading import load_all

PICTURE = pictures("any", 1)[0]
GREY = PICTURE[..., 0]


def decoded(source):
    with decode.decoders():
        return decode.to_pixels(decode.identify(source)[1], 16).astype(int)


def saved(image, name, **options):
    image.save(name, **options)
    return Path(name)


def found(source, split="train", known=()):
    return sorted(
        (p.source.name, p.label) for p in sources.labelled(source, None, split, known).items
    )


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


def test_too_many_pixels_or_photos_are_refused_unread(monkeypatch, pets):
    content = BytesIO()
    Image.new("1", (24_000, 24_000)).save(content, "PNG")
    Path("huge.png").write_bytes(content.getvalue()[:1000])
    with pytest.raises(sril.SrilError, match="260 megapixels"):
        decoded(Path("huge.png"))
    monkeypatch.setattr(folders, "MOST_PHOTOS", 20)
    with pytest.raises(sril.SrilError, match="more than 20 photos"):
        found(pets)


def test_images_spill_to_disk_unchanged(monkeypatch, pets):
    in_memory = load_all(sources.labelled(pets, None, "train", ()), 16).images.read()
    monkeypatch.setattr(images, "_SPOOL_BYTES_IN_MEMORY", 2000)
    spilled = load_all(sources.labelled(pets, None, "train", ()), 16).images
    assert np.array_equal(spilled[::-1].read(), in_memory[::-1])


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def test_wrapping_nesting_splits_and_clutter():
    touch(
        "zip/export/Train/cat/indoors/A.JPG",
        "zip/export/Train/cat/._A.JPG",
        "zip/export/Train/cat/Thumbs.db",
        "zip/export/Train/train/b.png",
        "zip/export/test/cat/c.heic",
        "zip/__MACOSX/export/x.jpg",
        "zip/.DS_Store",
    )
    Path("zip/export/Train/cat/loop").symlink_to("..")
    assert found("zip") == [("A.JPG", "cat"), ("b.png", "train")]
    assert found("zip", "test") == [("c.heic", "cat")]


def test_a_lone_folder_is_a_class_if_it_holds_photos_or_is_known():
    touch("one/cat/a.jpg", "nested/cat/day/b.jpg", "nested/cat/night/c.jpg")
    assert found("one") == [("a.jpg", "cat")]
    assert found("nested", known=["cat"]) == [("b.jpg", "cat"), ("c.jpg", "cat")]
    touch("nested/cat/d.jpg")
    with pytest.raises(sril.SrilError, match="one class or several"):
        found("nested")
    with pytest.raises(sril.SrilError, match="no class folders"):
        found("one/cat")


def test_names_in_any_form_or_script():
    touch(unicodedata.normalize("NFD", "p/crème brûlée/a.jpg"), "p/猫/b.jpg")
    assert found("p") == [("a.jpg", "crème brûlée"), ("b.jpg", "猫")]
    with pytest.raises(sril.SrilError, match="'Crème Brûlée' and 'crème brûlée'"):
        found("p", known=["Crème Brûlée"])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,label\np/a.jpg,café\np/b.jpg,dog\n", "utf-8"),
        ("p/a.jpg,café\np/b.jpg,dog", "utf-8-sig"),
        ("sep=;\r\nClass;File Name;\r\ncafé;p\\a.jpg;\r\n;;\r\ndog;p\\b.jpg;\r\n", "cp1252"),
        ("Our stock\n\nid\tPhoto\tLabel\n1\tp/a.jpg\tcafé \n2\tp/b.jpg\tdog\n", "utf-16"),
        ('path, label\r"p/a.jpg", "café"\rp/b.jpg, dog\r', "utf-8"),
        ("path,label,split\np/a.jpg,café,train\np/b.jpg,dog,Train\np/c.jpg,dog,test", "utf-8"),
    ],
)
def test_manifests_as_people_save_them(text, encoding):
    touch("data/p/a.jpg", "data/p/b.jpg")
    Path("data/list.csv").write_bytes(text.encode(encoding))
    assert found("data/list.csv") == [("a.jpg", "café"), ("b.jpg", "dog")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.jpg,cat\nb.jpg,", "line 3: the label is missing"),
        ("path,label\na.jpg,milk, whole", "line 2: more cells"),
        ('path,label\na.jpg,"cat\nb.jpg,dog\n', "never closed"),
        ("a.jpg,cat,indoors", "cannot tell which column"),
        ("a.jpg\nb.jpg", "no label column"),
        ("", "lists no photos"),
    ],
)
def test_ambiguous_manifests_name_the_cause(text, message):
    Path("list.csv").write_text(text)
    with pytest.raises(sril.SrilError, match=message):
        found("list.csv")


def test_a_torch_dataset_brings_its_class_names(pets):
    from torchvision import datasets, transforms

    dataset = datasets.ImageFolder(pets, transforms.ToTensor())
    learner = quick_learner()
    learner.learn(torch.utils.data.Subset(dataset, range(6, 24)))
    assert learner.info()["photos_per_class"] == {"cat": 6, "dog": 12}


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
