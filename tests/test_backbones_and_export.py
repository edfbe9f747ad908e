"""timm backbones from local files, and the ONNX file."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import labelled, python, quick_learner

import sril
from sril.methods.resolver import resolve_settings
from sril.networks.catalogue import new_backbone

DINO = "vit_small_patch14_dinov2"


def weights_file(name, **options):
    torch.manual_seed(0)
    model = timm.create_model(name, **options).eval()
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("gamma"):
            parameter.data.uniform_(0.1, 0.5)
    save_file(model.state_dict(), f"{name}.safetensors")
    return f"{name}.safetensors", model


def test_the_built_in_dinov2_is_timms():
    file, reference = weights_file(DINO, img_size=56)
    backbone, images = new_backbone(file, None, 56), torch.rand(2, 3, 56, 56)
    expected = reference((images - backbone.mean) / backbone.std)
    torch.testing.assert_close(backbone(images).embedding, expected, atol=1e-4, rtol=1e-4)


def test_the_default_backbone_predicts_without_slow_imports(pets):
    learner = sril.Learner(backbone=weights_file(DINO, img_size=56)[0], image_size=56)
    learner.learn(pets)
    learner.save("model")
    code = (
        "import sys, sril; print(sril.load('model').predict('pets/dog/0-0.png')[0].label, "
        "{'timm', 'sklearn', 'scipy', 'torchvision', 'torch._dynamo'} & set(sys.modules))"
    )
    assert python(code).stdout == "dog set()\n"


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_sril_fine_tunes_timm_backbones_with_its_mask(name):
    file = Path(weights_file(name)[0]).rename("weights.safetensors")
    learner = quick_learner("sril", name, weights=file, image_size=32, lr=0.1)
    learner.learn(*labelled({"a": 8, "b": 8}))
    learner.save("model")
    file.unlink()
    learner = sril.load("model")
    learner.learn(*labelled({"c": 8}))
    signals = learner.info()["history"][-1]["stages"][0]["means"]
    assert 0 < signals["mask_on"] < 1 and signals["distillation"] > 0


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("podnet+geodl", "test_vit"),
        ("afc", "test_vit"),
        ("foster", "test_convnext"),
        ("lucir+aanet", "test_resnet"),
    ],
)
def test_the_rivals_on_timm_backbones(method, name):
    learner = quick_learner(method, weights_file(name)[0], image_size=32, crop="none")
    learner.learn(*labelled({"a": 8, "b": 8}))
    learner.save("model")
    learner = sril.load("model")
    learner.learn(*labelled({"c": 8}))
    assert learner.evaluate(*labelled(dict.fromkeys("abc", 9), draw=1)).accuracy > 80


def test_aanet_refuses_other_backbones():
    with pytest.raises(sril.SrilError, match="needs a ResNet"):
        quick_learner("podnet+aanet", weights_file("test_vit")[0], image_size=64)


@pytest.mark.parametrize("method", ["alice", "mas"])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_tasks_on_timm_backbones(method, name):
    short = {"image_size": 32, "first_epochs": 1, "epochs": 6, "crop": "none"}
    learner = quick_learner(method, weights_file(name)[0], **short)
    learner.learn(*labelled({"a": 8, "b": 8}), task="first")
    learner.save("model")
    learner = sril.load("model")
    learner.learn(*labelled({"c": 8, "d": 8}), task="second")
    assert learner.evaluate(*labelled({"c": 9, "d": 9}, draw=1), task="second").accuracy > 80


def test_giving_epochs_or_a_rate_covers_the_first_task_too():
    def first_task(method, **given):
        schedule = resolve_settings(method, given).schedule(first_task=True)
        return schedule.epochs, schedule.lr

    assert first_task("replay") == (8, 0.1)
    assert first_task("sril", epochs=3, lr=0.05) == (3, 0.05)
    assert first_task("der", backbone="resnet32") == (200, 0.1)
    assert first_task("der", backbone="resnet32", epochs=3) == (3, 0.1)


def test_weights_of_another_architecture_are_a_clear_error():
    with pytest.raises(sril.SrilError, match="cannot load test_vit from"):
        sril.Learner(backbone="test_vit", weights=weights_file("test_resnet")[0])


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("discriminant", {}),
        ("sril", {"classifier": "discriminant", "backbone": "convnet3"}),
        ("ewc", {"task_layers": False, "backbone": "convnet3"}),
    ],
)
def test_the_onnx_file_is_the_model(method, settings):
    onnxruntime = pytest.importorskip("onnxruntime")
    learner = quick_learner(method, precision="float32", **settings)
    learner.learn(*labelled({"猫": 30, "dog": 30, "ant": 30}))
    learner.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == learner.classes
    for pixels in (labelled({"dog": 3, "stranger": 4}, draw=1)[0], labelled({"ant": 1})[0]):
        probabilities, unknown, _ = session.run(None, {"pixels": pixels})
        expected = learner.predict(pixels)
        scores = [[dict(p.top)[name] for name in learner.classes] for p in expected]
        np.testing.assert_allclose(probabilities, scores, atol=2e-3)
        assert unknown.tolist() == [p.unknown for p in expected]
    assert sril.__path__[0].encode() not in Path("model.onnx").read_bytes()


def test_the_documented_script_needs_no_torch(pets):
    pytest.importorskip("onnxruntime")
    learner = quick_learner(backbone="convnet3")
    learner.learn(pets)
    learner.export("shop.onnx")
    page = (Path(__file__).parents[1] / "docs/export.md").read_text()
    script = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    result = python(script + "assert 'torch' not in sys.modules", "pets/dog/0-1.png")
    assert result.returncode == 0 and result.stdout.startswith("dog")


def test_the_next_export_removes_what_a_killed_one_left(pets):
    pytest.importorskip("onnxruntime")
    learner = quick_learner(backbone="convnet3")
    learner.learn(pets)
    code = (
        "import os, pathlib, sys; from sril import files; os.fsync = lambda _: os._exit(9); "
        "files.write_bytes(pathlib.Path(sys.argv[1]), b'half')"
    )
    python(code, "being-written.onnx")
    others = set(Path().glob(".*"))
    python(code, "shop.onnx")
    assert len(others) == 1 and len(list(Path().glob(".*"))) == 2
    learner.export("shop.onnx")
    assert set(Path().glob(".*")) == others


def test_a_flawless_class_is_not_listed_among_the_weakest(pets):
    learner = quick_learner()
    learner.learn(pets)
    assert learner.evaluate(pets, report="a.html").accuracy == 100
    assert "weakest" not in Path("a.html").read_text()
    (pets / "cat/0-0.png").rename(pets / "dog/cat.png")
    learner.evaluate(pets, report="a.html")
    weakest, flawless = Path("a.html").read_text().split("weakest")[1].split("no mistake")
    assert "dog" in weakest and "cat" not in weakest and "cat" in flawless


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("dinov2-base", "vit_base_patch14_dinov2"),
        ("facebook/dinov2-small", DINO),
        ("dinov2_vitl14", "vit_large_patch14_dinov2"),
        ("microsoft/resnet-50", "resnet50"),
        ("ViT-B-16", "vit_base_patch16_224"),
        ("resnte18", "resnet18"),
    ],
)
def test_other_names_for_a_backbone_suggest_timms(name, meant):
    with pytest.raises(sril.SrilError, match=f"did you mean '{meant}'"):
        new_backbone(name, None, None)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda state: {"epoch": 3, "state_dict": prefixed("model.", state)},
        lambda state: prefixed("module.backbone._orig_mod.", state) | {"head.bias": torch.ones(2)},
        lambda state: {"model_state_dict": state, "optimizer": {"state": {0: torch.ones(2)}}},
        lambda state: prefixed("model.", state) | prefixed("features.", state),
    ],
)
def test_a_training_scripts_checkpoint_loads(wrapped):
    file, model = weights_file("test_resnet")
    torch.save(wrapped(model.state_dict()), "last.ckpt")
    clean, loaded = (new_backbone("test_resnet", f, 64).state_dict() for f in (file, "last.ckpt"))
    torch.testing.assert_close(loaded, clean, rtol=0, atol=0)


def test_a_checkpoint_that_does_not_fit_gives_the_reason():
    state = weights_file("test_resnet")[1].state_dict()
    doubled = {name: 2 * tensor for name, tensor in state.items()}
    for content, reason in [
        ({"student": state, "teacher": doubled}, "several such networks, under student., teacher."),
        (state | {"bn1.bias": torch.ones(3)}, "size mismatch for bn1.bias"),
        ({"other": torch.ones(3)}, "Missing key.*conv1"),
    ]:
        torch.save(content, "last.ckpt")
        with pytest.raises(sril.SrilError, match=reason):
            new_backbone("test_resnet", "last.ckpt", 64)
