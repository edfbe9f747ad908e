"""The preprocessing of the pretrained-ViT recipes, with a small network in the ViT's place."""

from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import write_photos
from torchvision import transforms

import sril
from sril.data.benchmarks import load_benchmark
from sril.data.decode import to_pixels
from sril.data.images import fitting_box
from sril.data.preprocessing import Preprocessing
from sril.runtime import Classifier

AS_PUBLISHED = transforms.Compose(
    [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]
)


@pytest.mark.parametrize("shape", [(32, 32), (375, 500), (1201, 933)])
def test_a_test_image_is_torchvisions(shape):
    file = BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)).save(
        file, "JPEG"
    )
    ours = to_pixels(file.getvalue(), 224, Preprocessing(framing="bicubic-crop")).astype(int)
    differences = abs(ours - np.asarray(AS_PUBLISHED(Image.open(file))))
    assert differences.max() <= 2 and differences.mean() < 0.01


@pytest.mark.parametrize("size", [(32, 32), (500, 200)])
def test_training_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    image, limits = Image.new("L", size), ((0.05, 1), (3 / 4, 4 / 3))
    drawn = (transforms.RandomResizedCrop.get_params(image, *limits) for _ in range(1000))
    theirs = np.array([(x, y, x + across, y + down) for y, x, down, across in drawn]) / (size * 2)
    ours = np.array([fitting_box(*size, noise) for noise in torch.rand(1000, 4).numpy()]) / (
        size * 2
    )
    assert ours.min() == 0 and ours.max() == 1
    assert ours.mean(0) == pytest.approx(theirs.mean(0), abs=0.025)
    assert ours.std(0) == pytest.approx(theirs.std(0), abs=0.025)


def test_arrays_are_cropped_as_files_are():
    small = load_benchmark("digits", None, 8).test[:2]
    cropped = load_benchmark("digits", None, 224, bicubic_crop=True).test[:2]
    expected = np.array([AS_PUBLISHED(Image.fromarray(image)) for image in small.read()], int)
    assert abs(cropped.read() - expected).max() <= 2
    assert not np.array_equal(cropped.read(np.full((2, 4), 0.5)), cropped.read())


def test_the_model_and_its_export_see_what_the_run_saw():
    write_photos(Path("data/train"), dict.fromkeys("abc", 4))
    write_photos(Path("data/test"), dict.fromkeys("abc", 1), draw=1)
    small = {"backbone": "convnet3", "image_size": 14, "first_classes": 2, "precision": "float32"}
    with pytest.raises(sril.SrilError, match="3 classes, but CUB-200 has 200"):
        sril.run("cub200-vit-10tasks", data="data", **small)
    sril.run("cub200-vit-10tasks", data="data", out="run", overrides=small | {"data": "folders"})
    learner, photos = sril.load("run/model"), sorted(Path("data/test").glob("*/*"))
    seen = load_benchmark("folders", Path("data"), 14, bicubic_crop=True).test.read()
    backbone = learner._model.method.backbone.eval()
    unnormalised = backbone.features(torch.from_numpy(seen).permute(0, 3, 1, 2) / 255).embedding
    expected = torch.nn.functional.normalize(unnormalised).numpy()
    assert learner.embed(photos) == pytest.approx(expected, abs=1e-5)
    learner.export("run.onnx")
    exported, own = (
        [p.familiarity for p in m.predict(photos)] for m in (Classifier("run.onnx"), learner)
    )
    assert exported == pytest.approx(own, abs=1e-5)
