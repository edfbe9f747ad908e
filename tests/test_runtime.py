"""`sril.runtime.Classifier` on ONNX files and model folders."""

import io
import json
import re
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import labelled, python, quick_learner

import sril
from sril.errors import TooLargeError
from sril.runtime import Classifier

PHOTOS = labelled({"cat": 3, "dog": 3, "stranger": 3}, draw=1)[0]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A folder that holds `model`, which accepts scores from 0.6, and its export `shop.onnx`."""
    place = tmp_path_factory.mktemp("shop")
    learner = quick_learner(precision="float32")
    learner.learn(*labelled({"cat": 20, "dog": 20}))
    learner.save(place / "model")
    index = json.loads((place / "model/model.json").read_text())
    index["states"][0]["calibration"]["accept_from"] = 0.6
    (place / "model/model.json").write_text(json.dumps(index))
    sril.load(place / "model").export(place / "shop.onnx")
    return place


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def assert_alike(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one.label, one.unknown, one.accepted) == (
            other.label,
            other.unknown,
            other.accepted,
        )
        assert one.score == pytest.approx(other.score, abs=2e-3)


def test_an_export_answers_as_its_model_does(shop):
    learner, classifier = sril.load(shop / "model"), Classifier(shop / "shop.onnx")
    assert_alike(predictions := classifier.predict(PHOTOS), learner.predict(PHOTOS))
    assert [p.accepted for p in predictions] == [not p.unknown for p in predictions]
    assert {p.accepted for p in predictions} == {True, False}
    assert (classifier.classes, classifier.tasks) == (["cat", "dog"], [])
    assert classifier.revision == json.loads((shop / "model/model.json").read_text())["revision"]


def test_every_kind_of_input_gives_one_answer(shop):
    Path("a.png").write_bytes(content := png(PHOTOS[0]))
    inputs = ["a.png", content, io.BytesIO(content), Image.open("a.png"), PHOTOS[0], b"junk"]
    *good, bad = Classifier(shop / "shop.onnx").predict(inputs)
    assert len({(p.label, p.score, p.familiarity) for p in good}) == 1 and good[0].path == "a.png"
    assert bad.error == "image 5 is damaged, or is not a photo" and "accepted" not in bad.as_dict()


def test_threads_decode_and_predict_apart(shop):
    classifier = Classifier(shop / "shop.onnx")
    with ThreadPoolExecutor(4) as pool:
        pixels = list(pool.map(classifier.decode, map(png, PHOTOS)))
        alone = list(pool.map(lambda each: classifier.predict_pixels([each])[0], pixels))
    assert alone == classifier.predict(PHOTOS)
    with pytest.raises(TooLargeError, match=r"the image has more than 0\.01 megapixels"):
        classifier.decode(png(np.zeros((101, 100, 3), np.uint8)), most_pixels=10_000)
    with pytest.raises(sril.SrilError, match="the image is damaged"):
        classifier.decode(b"junk")
    with pytest.raises(sril.SrilError, match="as decode"):
        classifier.predict_pixels([np.zeros((3, 3, 3), np.uint8)])


@pytest.mark.parametrize("name", ["shop.onnx", "model"])
def test_no_torch_is_imported(shop, pets, name):
    code = (
        "import sys; from sril.runtime import Classifier; "
        "print(Classifier(sys.argv[1]).predict('pets/dog/0-0.png')[0].label, "
        "'torch' in sys.modules)"
    )
    assert python(code, shop / name).stdout == "dog False\n"


def test_a_file_from_the_first_release_opens(shop):
    model = onnx.load(shop / "shop.onnx")
    later = ("colours", "centre_share", "accept_from", "revision")
    kept = {entry.key: entry.value for entry in model.metadata_props if entry.key not in later}
    onnx.helper.set_model_props(model, kept)
    onnx.save(model, "old.onnx")
    classifier = Classifier("old.onnx")
    assert classifier.preprocessing.colours == "as-stored" and len(classifier.revision) == 32
    assert classifier.predict(PHOTOS[0])[0].as_dict().keys().isdisjoint({"accepted", "similar"})


def test_mistakes_name_their_cause(shop):
    Path("cut.onnx").write_bytes((shop / "shop.onnx").read_bytes()[:5000])
    model = onnx.load(shop / "shop.onnx")
    onnx.helper.set_model_props(model, {})
    onnx.save(model, "other.onnx")
    for name, message in [
        ("cut.onnx", "is damaged"),
        ("other.onnx", "another program's"),
        ("absent.onnx", "does not exist"),
        ("absent", "does not exist"),
    ]:
        with pytest.raises(sril.SrilError, match=message):
            Classifier(name)
    with pytest.raises(sril.SrilError, match="takes no task"):
        Classifier(shop / "shop.onnx").predict(PHOTOS, task="shelves")


def test_the_command_predicts_from_an_export(shop, pets, command):
    code, output, _ = command("predict", shop / "shop.onnx", "pets/dog/0-0.png", "--json")
    assert code == 0 and json.loads(output)["label"] == "dog"


def test_the_small_install_lists_all_that_it_imports(shop, pets):
    root = Path(__file__).parents[1]
    full, small = (
        set(tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"])
        for folder in (root, root / "runtime")
    )
    assert small < full, "the two lists must ask for the same versions"
    left_out = {re.split(r"[^\w-]", each)[0].replace("-", "_") for each in full - small}
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({left_out | {'sklearn'}})); "
        "import sril.runtime.server.app; from sril.cli import main; main()"
    )
    assert "dog" in python(code, "predict", shop / "shop.onnx", "pets/dog/0-0.png").stdout
    assert "needs PyTorch" in python(code, "predict", shop / "model", "pets/dog/0-0.png").stderr
    assert "needs the full install" in python(code, "learn", "new", "pets").stderr
