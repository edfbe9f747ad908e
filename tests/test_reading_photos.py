"""Folders, manifests and data sets as users really have them."""

import unicodedata
from pathlib import Path

import pytest
import torch
from support import quick_learner

import sril
from sril.data import folders, sources


def found(source, split="train", known=()):
    return sorted(
        (p.source.name, p.label) for p in sources.labelled(source, None, split, known).items
    )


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


def test_too_many_photos_are_refused_unread(monkeypatch, pets):
    monkeypatch.setattr(folders, "MOST_PHOTOS", 20)
    with pytest.raises(sril.SrilError, match="more than 20 photos"):
        found(pets)
