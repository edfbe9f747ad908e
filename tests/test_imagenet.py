"""ImageNet's layouts, and photos that stream from disk."""

import json
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from listings import touch
from PIL import Image
from scipy.io import savemat
from support import pictures, write_photos

import sril
from sril.data import imagenet
from sril.data.benchmarks import class_order, load_benchmark
from sril.data.images import ImageSet, ahead, random_box
from sril.data.streaming import PhotoFiles
from sril.networks.catalogue import new_backbone

SUBSETS = json.loads(Path(imagenet.__file__).with_name("imagenet_subsets.json").read_text())
WNIDS = sorted({*SUBSETS["imagenet100"], *SUBSETS["imagenet100-lucir"]})


def write_imagenet(root):
    """A photo of each class in each split. The validation photos are flat, in reverse order."""
    (root / "val").mkdir(parents=True)
    for number, wnid in enumerate(reversed(WNIDS), start=1):
        (root / "train" / wnid).mkdir(parents=True)
        photo = Image.fromarray(pictures(wnid, 1)[0])
        photo.save(root / f"train/{wnid}/{wnid}_1.JPEG")
        photo.save(root / f"val/ILSVRC2012_val_{number:08}.JPEG")


def with_class_folders():
    write_imagenet(Path("data"))
    for file, wnid in zip(sorted(Path("data/val").iterdir()), reversed(WNIDS), strict=True):
        Path("data/val", wnid).mkdir()
        file.rename(Path("data/val", wnid, file.name))


def as_kaggle_has_it():
    write_imagenet(Path("data/ILSVRC/Data/CLS-LOC"))
    rows = [f"ILSVRC2012_val_{n:08},{w} 1 2 3 4\n" for n, w in enumerate(reversed(WNIDS), start=1)]
    Path("data/LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + "".join(rows))


def with_the_development_kit():
    write_imagenet(Path("data"))
    Path("kit").mkdir()
    synsets = np.array(list(enumerate(WNIDS, start=1)), [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat("kit/meta.mat", {"synsets": synsets})
    truth = "\n".join(map(str, range(len(WNIDS), 0, -1)))
    Path("kit/ILSVRC2012_validation_ground_truth.txt").write_text(truth)
    with tarfile.open("data/ILSVRC2012_devkit_t12.tar.gz", "w:gz") as kit:
        kit.add("kit", "ILSVRC2012_devkit_t12/data")


@pytest.mark.parametrize("layout", [with_class_folders, as_kaggle_has_it, with_the_development_kit])
def test_each_layout_gives_both_subsets(layout):
    layout()
    for name in ("imagenet100", "imagenet100-lucir"):
        benchmark = load_benchmark(name, Path("data"), 8)
        assert benchmark.class_names == SUBSETS[name]
        assert np.array_equal(benchmark.train.read(), benchmark.test.read())
    with pytest.raises(sril.SrilError, match="191 class folders"):
        load_benchmark("imagenet1000", Path("data"), 8)


@pytest.mark.parametrize("place", ["data", "data/train"])
@pytest.mark.parametrize("has_val", [False, True])
def test_the_official_archives_inner_tars_are_named(place, has_val):
    touch(*(f"{place}/{wnid}.tar" for wnid in WNIDS[:3]), *["data/val/a.JPEG"] * has_val)
    with pytest.raises(sril.SrilError, match=f"3 classes still packed.* into train/{WNIDS[0]}/"):
        load_benchmark("imagenet1000", Path("data"), 8)


def test_any_hundred_class_folders_serve_but_are_not_comparable():
    for split in ("train", "test"):
        write_photos(Path("data", split), {f"class {number}": 1 for number in range(100)})
    results = sril.run(
        "imagenet100-b50-5tasks", "ncm", data="data", backbone="resnet8", image_size=8
    )
    assert results["classes_after_task"][-1] == 100
    assert "classes" in results["published"]["departures"]
    write_photos(Path("data/train"), {"one more": 1})
    with pytest.raises(sril.SrilError, match="data=folders"):
        load_benchmark("imagenet100", Path("data"), 8)


def test_the_papers_order_and_network():
    assert class_order("imagenet100", 100, 0)[:4] == [68, 56, 78, 8]
    assert class_order("imagenet1000", 1000, 0)[:4] == [54, 7, 894, 512]
    backbone = new_backbone("resnet18-podnet", None, None)
    backbone.stages[-1][-1].branch[-1].weight.data.fill_(1)
    maps = backbone(torch.rand(2, 3, 32, 32)).maps
    assert [each.shape[1:3] for each in maps] == [(64, 16), (128, 8), (256, 4), (512, 2)]
    assert maps[-1].min() < 0 and backbone.spec.image_size == 224
    assert sum(weight.numel() for weight in backbone.parameters()) == 11_176_512 - 40 * 3 * 64


def test_training_crops_reach_the_whole_photo_and_testing_takes_its_centre():
    photo = np.zeros((64, 256, 3), np.uint8)
    photo[:, :90] = 255
    Image.fromarray(photo).save("wide.png")
    streamed = PhotoFiles.labelled([[Path("wide.png")]], 16)
    stored = ImageSet.of(np.asarray(Image.fromarray(photo).resize((16, 16)))[None], np.zeros(1))
    assert streamed.read().max() == 0
    assert (streamed + stored).read(np.zeros((2, 4))).min() > 200
    for noise in np.random.default_rng(0).random((200, 4)):
        left, top, right, bottom = random_box(50, 40, noise)
        assert 0 <= left < right <= 50 and 0 <= top < bottom <= 40
        assert (right - left) * (bottom - top) >= 0.08 * 50 * 40


def test_batches_are_read_by_another_thread_and_only_a_few_ahead():
    readers = []
    batches = ahead(readers.append(threading.current_thread()) or np.full(1, n) for n in range(99))
    assert [next(batches)[0], next(batches)[0]] == [0, 1]
    batches.close()
    assert 2 < len(readers) < 8 and threading.current_thread() not in readers


def test_folders_stream_through_the_imagenet_recipe_and_a_damaged_photo_is_named():
    write_photos(Path("data/train"), dict.fromkeys("abc", 8))
    write_photos(Path("data/test"), dict.fromkeys("abc", 4), draw=1)
    Path("mine.toml").write_text(
        "extends = 'imagenet100-b50-5tasks'\ndata = 'folders'\nstream = true\nfirst_classes = 2"
    )
    short = {
        "backbone": "resnet8",
        "image_size": 16,
        "epochs": 6,
        "batch_size": 8,
        "finetune_epochs": 1,
    }
    damaged = Path("data/train/c/0-3.png")
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:60])
    with pytest.raises(sril.SrilError, match=r"0-3\.png is damaged"):
        sril.run("mine.toml", data="data", **short)
    damaged.write_bytes(whole)
    assert sril.run("mine.toml", data="data", **short)["last_accuracy"]["nme"] > 70
