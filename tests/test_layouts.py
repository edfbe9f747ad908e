"""Folders as users really have them."""

import unicodedata
from pathlib import Path

import pytest
from listings import classes, found, read, touch, write
from support import quick_learner, write_photos

import sril
from sril import SrilError
from sril.data import folders


def grid(*levels):
    """A photo under d/ for every combination of folder names."""
    paths = ["d"]
    for names in levels:
        paths = [f"{path}/{name}" for path in paths for name in names.split(",")]
    touch(*(f"{path}/a.jpg" for path in paths))


def test_wrapping_nesting_splits_and_clutter():
    touch(
        "zip/export/Train/cat/indoors/A.JPG",
        "zip/export/Train/cat/._A.JPG",
        "zip/export/Train/cat/Thumbs.db",
        "zip/export/Train/train/b.png",
        "zip/export/val/cat/d.jpg",
        "zip/export/test/cat/c.heic",
        "zip/__MACOSX/export/x.jpg",
        "zip/.DS_Store",
    )
    Path("zip/export/Train/cat/loop").symlink_to("..")
    assert found("zip") == {
        "zip/export/Train/cat/indoors/A.JPG": "cat",
        "zip/export/Train/train/b.png": "train",
    }
    assert found("zip", "test") == {"zip/export/test/cat/c.heic": "cat"}
    assert read("zip").layout == f"class folders in {Path('zip/export/Train')}"
    assert read("zip").split == "Train; kept out: test, val"


def test_a_lone_folder_is_a_class_if_it_holds_photos_or_is_known():
    touch("one/cat/a.jpg", "nested/cat/day/b.jpg", "nested/cat/night/c.jpg")
    assert found("one") == {"one/cat/a.jpg": "cat"}
    assert classes("nested") == ["day", "night"]
    assert classes("nested", known=["cat"]) == classes("nested", level=1) == ["cat"]
    touch("nested/cat/d.jpg")
    with pytest.raises(SrilError, match="one class or several"):
        found("nested")
    with pytest.raises(SrilError, match="no class folders"):
        found("one/cat")


def test_names_in_any_form_or_script():
    touch(unicodedata.normalize("NFD", "p/crème brûlée/a.jpg"), "p/猫/b.jpg")
    assert classes("p") == ["crème brûlée", "猫"]
    with pytest.raises(SrilError, match="'Crème Brûlée' and 'crème brûlée'"):
        found("p", known=["Crème Brûlée"])


@pytest.mark.parametrize(
    "names",
    [
        "training_set,test_set",
        "seg_train,seg_test,seg_pred",
        "Training Data,Validation Data",
        "train2017,val2017",
        "trainset,testset",
        "TrainImages,TestImages",
        "train,dev",
        "train,test,train_extra,samples",
    ],
)
def test_splits_however_they_are_spelled(names):
    grid(names, "cat,dog")
    for split, name in zip(("train", "test"), names.split(","), strict=False):
        assert found("d", split) == {f"d/{name}/cat/a.jpg": "cat", f"d/{name}/dog/a.jpg": "dog"}


@pytest.mark.parametrize(
    "names", ["car,test,train", "bullet_train,test_tube", "invalid,valid", "test1,test2", "train"]
)
def test_classes_may_be_named_like_splits(names):
    grid(names)
    assert classes("d") == names.split(",")


@pytest.mark.parametrize(
    "batches",
    [
        "2024-01,2024-02",
        "20240115,20240116",
        "15.01.2024,16.01.2024",
        "january,february",
        "Jan 2024,Feb 2024",
        "shoot_2024-01-15,shoot_2024-02-03",
        "2023,2024",
        "2024-Q1,2024-Q2",
        "train_1,train_2",
    ],
)
@pytest.mark.parametrize("batches_first", [True, False])
def test_a_level_of_dates_is_not_the_classes(batches, batches_first):
    grid(*((batches, "cat,dog") if batches_first else ("cat,dog", batches)))
    assert sorted(found("d").values()) == ["cat", "cat", "dog", "dog"]


def test_dates_splits_and_classes_nest_in_any_order():
    grid("2023,2024", "jan,feb", "train,test", "cat,dog")
    assert len(found("d")) == 8 and classes("d") == ["cat", "dog"]
    assert all("/test/" in path for path in found("d", "test"))


def test_splits_inside_each_class_are_kept_apart():
    grid("cat,dog", "train,test")
    assert found("d") == {"d/cat/train/a.jpg": "cat", "d/dog/train/a.jpg": "dog"}
    assert found("d", "test") == {"d/cat/test/a.jpg": "cat", "d/dog/test/a.jpg": "dog"}
    assert len(found("d", level=1)) == 4


def test_two_levels_that_could_be_the_classes_are_refused_until_one_is_chosen_or_known():
    grid("export", "train,test", "north,south", "cat,dog")
    with pytest.raises(SrilError, match=r"\(north, south\) or \(cat, dog\).*level 3.*level 4"):
        found("d")
    assert classes("d", level=3) == classes("d", known=["north"]) == ["north", "south"]
    assert classes("d", level=4) == classes("d", known=["cat"]) == ["cat", "dog"]
    assert all("/train/" in path for path in found("d", level=4))
    assert classes("d", level=2) == ["test", "train"]
    for level in (0, 5, 6):
        with pytest.raises(SrilError, match=r"level|no class folders"):
            found("d", level=level)


def test_a_run_chooses_the_level_as_learn_does(command):
    for draw, place in enumerate(("train/north", "train/south", "test/north", "test/south")):
        write_photos(Path("d", place), {"cat": 1, "dog": 1}, draw)
    write("mine.toml", "data = 'folders'", "first_classes = 2", "increment = 1", "method = 'ncm'")
    small = "--set", "backbone=resnet8", "--set", "image_size=8"
    run = "run", "mine.toml", "--data", "d", "--out", "run", *small
    assert "choose --class-level 2" in command(*run)[2]
    assert command(*run, "--class-level", 3)[0] == 0
    assert sril.load("run/model").classes == ["cat", "dog"]
    assert "other images" in command(*run, "--class-level", 2)[2]
    write("grid.toml", "recipes = ['mine.toml']")
    plan = command("sweep", "grid.toml", "--data", "d", "--class-level", 3, "--plan", *small)
    assert plan[0] == 0 and "1 run" in plan[1]


def test_subfolders_that_differ_from_class_to_class_belong_to_their_class():
    touch("d/fruit/apple/a.jpg", "d/fruit/other/a.jpg", "d/nut/pecan/a.jpg", "d/nut/other/a.jpg")
    assert classes("d") == ["fruit", "nut"]
    touch("e/2024-01/cat/a.jpg", "e/2024-02/dog/a.jpg")
    with pytest.raises(SrilError, match="--class-level 2"):
        found("e")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("images/a.jpg labels/a.txt", "detection"),
        ("train/images/a.jpg train/labels/a.txt val/images/a.jpg", "detection"),
        ("images/train/a.jpg images/val/a.jpg labels/train/a.txt", "detection"),
        ("JPEGImages/a.jpg Annotations/a.xml SegmentationClass/a.png", "detection"),
        ("images/a.jpg masks/a.png", "segmentation"),
        ("images/a.jpg README.txt", "no class folders or label file"),
        ("train/a.jpg test/a.jpg", "no class folders or label file"),
        ("train/a.jpg train/_annotations.csv valid/a.jpg", "no class folders or label file"),
        ("val/cat/a.jpg test/cat/a.jpg", "no training split"),
        ("train1/cat/a.jpg train2/cat/a.jpg test/cat/a.jpg", "both train1 and train2"),
        ("train.zip test.zip", "unpack test.zip, train.zip"),
    ],
)
def test_folders_without_class_labels_are_refused(files, message):
    touch(*(f"d/{file}" for file in files.split()))
    with pytest.raises(SrilError, match=message):
        found("d")


def test_class_folders_beside_their_annotations_are_read():
    touch("d/Images/pug/a.jpg", "d/Images/husky/a.jpg", "d/Annotations/pug/a.xml")
    assert classes("d") == ["husky", "pug"]


def test_cvats_unlabelled_folder_is_skipped_unless_it_is_a_class(capsys):
    grid("cat,dog,no_label")
    assert classes("d") == ["cat", "dog"]
    assert "no_label" in capsys.readouterr().err
    assert classes("d", level=1) == classes("d", known=["no_label"]) == ["cat", "dog", "no_label"]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("_classes.csv", ["filename, cat, set, Unlabeled", "a.jpg, 1, 0, 0", "b.jpg, 0, 1, 0"]),
        ("metadata.csv", ["file_name,label", "a.jpg,cat", "b.jpg,set"]),
        (
            "metadata.jsonl",
            ['{"file_name": "a.jpg", "label": "cat"}', '{"label": ["set"], "file_name": "b.jpg"}'],
        ),
        ("labels.txt", ["a.jpg cat", "b.jpg set"]),
    ],
)
def test_a_label_file_in_each_flat_split(name, lines):
    for split in ("train", "valid", "test"):
        touch(f"d/{split}/a.jpg", f"d/{split}/b.jpg", f"d/{split}/README.txt")
        write(f"d/{split}/{name}", *lines)
    for split in ("train", "test"):
        assert found("d", split) == {f"d/{split}/a.jpg": "cat", f"d/{split}/b.jpg": "set"}
    assert read("d").layout == f"labels in {Path('d/train', name)}"
    assert read("d").split == "train; kept out: test, valid"
    assert classes("d/valid") == ["cat", "set"]


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": "id,kind\n0,cat\n1,dog", "test.csv": "id,kind\n0,dog"},
        {"train_list.txt": "0.jpg cat\n1.jpg dog", "test_list.txt": "0.jpg dog"},
        {"labels.csv": "train/0.jpg,cat\ntrain/1.jpg,dog\ntest/0.jpg,dog"},
        {"all.csv": "file,class,set\n0.jpg,cat,train\n1.jpg,dog,train\n0.jpg,dog,test"},
    ],
)
def test_label_files_beside_flat_splits(files):
    touch("d/train/0.jpg", "d/train/1.jpg", "d/test/0.jpg")
    write("d/sample_submission.csv", "file,label", "0.jpg,cat")
    for name, text in files.items():
        write(f"d/{name}", text)
    assert found("d") == {"d/train/0.jpg": "cat", "d/train/1.jpg": "dog"}
    assert found("d", "test") == {"d/test/0.jpg": "dog"}


@pytest.mark.parametrize("name", ["train.csv", "labels.csv"])
def test_a_competitions_training_photos_are_never_scored_as_its_test(name):
    touch("d/train/0.jpg", "d/train/1.jpg", "d/test/0.jpg")
    write(f"d/{name}", "id,breed", "0,cat", "1,dog")
    assert found("d") == {"d/train/0.jpg": "cat", "d/train/1.jpg": "dog"}
    with pytest.raises(SrilError, match=r"no class folders or label file|no photos of the test"):
        found("d", "test")


@pytest.mark.parametrize("folder", ["d", "d/images", "d/train", "d/flowers"])
def test_a_label_file_with_one_folder_of_photos(folder):
    touch(f"{folder}/a.jpg", f"{folder}/b.jpg")
    write("d/labels.csv", "a.jpg,cat", "b.jpg,dog")
    assert found("d") == {f"{folder}/a.jpg": "cat", f"{folder}/b.jpg": "dog"}


def test_captions_and_rival_label_files_are_refused():
    touch("d/a.jpg")
    write("d/metadata.jsonl", '{"file_name": "a.jpg", "text": "a cat on a mat"}')
    with pytest.raises(SrilError, match=r"metadata\.jsonl: no label column"):
        found("d")
    write("d/labels.csv", "a.jpg,cat")
    write("d/labels_v2.csv", "a.jpg,dog")
    with pytest.raises(SrilError, match="several label files"):
        found("d")


def test_class_folders_win_over_a_file_that_agrees_and_are_refused_if_it_differs():
    touch("d/cat/a.jpg", "d/cat/b.jpg", "d/dog/c.jpg")
    write("d/results.csv", "path,label", "cat/a.jpg,dog", "cat/b.jpg,cat")
    write("d/metadata.csv", "file_name,author", "cat/a.jpg,Ann", "cat/b.jpg,Bo")
    write("d/labels.csv", "cat/a.jpg,0,train", "cat/b.jpg,0,test", "dog/c.jpg,1,train")
    assert found("d") == {"d/cat/a.jpg": "cat", "d/dog/c.jpg": "dog"}
    write("d/labels.csv", "cat/a.jpg,young", "cat/b.jpg,old", "dog/c.jpg,old")
    with pytest.raises(SrilError, match=r"labels\.csv differ.*--class-level 1"):
        found("d")
    assert classes("d", level=1) == ["cat", "dog"]


def test_tiny_imagenet_is_scored_on_its_labelled_split():
    grid("train", "n01,n02", "images")
    touch("d/val/images/val_0.JPEG", "d/test/images/test_0.JPEG", "d/train/n01/n01_boxes.txt")
    write("d/val/val_annotations.txt", "val_0.JPEG\tn02\t0\t0\t31\t31")
    assert classes("d") == ["n01", "n02"]
    assert found("d", "test") == {"d/val/images/val_0.JPEG": "n02"}


@pytest.mark.parametrize(
    "files",
    [
        {
            "images.txt": "1 cat/a.jpg\n2 cat/b.jpg\n3 dog/b.jpg",
            "train_test_split.txt": "1 1\n2 0\n3 1",
        },
        {"Images.TXT": "1 cat/b.jpg\r", "Train_Test_Split.TXT": "1 0\r"},
        {"meta/train.txt": "cat/a\ndog/b", "meta/test.txt": "cat/b"},
        {"TrainImages.txt": "cat/a.jpg\ndog/b.jpg", "TestImages.txt": "cat/b.jpg"},
    ],
)
@pytest.mark.parametrize("level", [None, 2])
def test_lists_divide_class_folders_into_splits(files, level):
    touch("d/images/cat/a.jpg", "d/images/cat/b.jpg", "d/images/dog/b.jpg")
    for name, text in files.items():
        write(f"d/{name}", text)
    assert found("d", level=level) == {"d/images/cat/a.jpg": "cat", "d/images/dog/b.jpg": "dog"}
    assert found("d", "test", level=level) == {"d/images/cat/b.jpg": "cat"}


@pytest.mark.parametrize("paths", [None, "", "1 cat/a.jpg"])
def test_a_split_list_that_cannot_be_followed_is_refused(paths):
    touch("d/images/cat/a.jpg", "d/images/dog/b.jpg")
    write("d/train_test_split.txt", "1 1", "2 0")
    if paths is not None:
        write("d/images.txt", paths)
    with pytest.raises(SrilError, match=r"needs images\.txt"):
        found("d")


def test_a_faulty_label_file_beside_class_folders_is_named(capsys):
    grid("cat,dog")
    write("d/labels.csv", "path,label,split", "cat/a.jpg,cat,train", "dog/a.jpg,dog,tset")
    assert classes("d") == ["cat", "dog"]
    assert "labels.csv, line 3" in capsys.readouterr().err


def test_a_link_to_itself_is_skipped(pets):
    for name in ("cat/self.jpg", "dog/self", "self"):
        (pets / name).symlink_to(pets / name)
    learner = quick_learner()
    (skipped,) = learner.learn(pets, skip_bad=True).skipped
    assert "self.jpg" in skipped and learner.classes == ["cat", "dog"]


def test_too_many_photos_are_refused_unread(monkeypatch, pets):
    monkeypatch.setattr(folders, "MOST_PHOTOS", 20)
    with pytest.raises(SrilError, match="more than 20 photos"):
        found(pets)
