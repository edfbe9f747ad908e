"""The engine that runs DINOv2 without torch, its cache, and int8 exports."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file
from support import labelled, python, quick_learner

import sril
from sril.cli import engines
from sril.networks import encoders
from sril.networks.backbone import BackboneSpec, as_images
from sril.networks.lora import add_delta
from sril.networks.portable import portable
from sril.networks.vit import DINOV2_SHAPES, DinoV2
from sril.runtime import Classifier, graph_cache
from sril.runtime.dinov2.graph import encoder_graph
from sril.runtime.dinov2.network import open_network
from sril.runtime.model_folder import open_folder, read_info

DINO, SIDE = "vit_small_patch14_dinov2", 56
TAUGHT = labelled({"cat": 12, "dog": 12, "ant": 12})
ASKED = labelled({"cat": 3, "dog": 3, "stranger": 3}, draw=1)[0]


def random_dinov2(side=SIDE):
    torch.manual_seed(0)
    colours = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    backbone = DinoV2(BackboneSpec(architecture=DINO, image_size=side, **colours))
    for name, weight in backbone.named_parameters():
        if weight.ndim != 2 and "patch_embed" not in name:
            weight.data.add_(0.1 * torch.randn_like(weight))
    return backbone.eval()


@pytest.fixture
def small_dinov2(monkeypatch):
    monkeypatch.setitem(DINOV2_SHAPES, DINO, (128, 6, 2))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    state = random_dinov2().state_dict()
    del state["mean"], state["std"]
    save_file(state, file := tmp_path_factory.mktemp("weights") / f"{DINO}.safetensors")
    return file


@pytest.fixture(scope="module")
def shop(tmp_path_factory, weights):
    learner = sril.Learner(backbone=weights, image_size=SIDE, device="cpu")
    learner.learn(*TAUGHT)
    learner.save(folder := tmp_path_factory.mktemp("engine") / "shop")
    return folder


def assert_alike(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        assert (one.label, one.unknown) == (other.label, other.unknown)
        assert dict(one.top) == pytest.approx(dict(other.top), abs=tolerance)
        assert one.familiarity == pytest.approx(other.familiarity, rel=tolerance)


@pytest.mark.parametrize(
    "kind", ["FinalEmbedding", "UnitEmbedding", "PooledLayers", "PooledLayersThenEmbedding"]
)
def test_the_graph_computes_what_torch_does(small_dinov2, kind):
    backbone = random_dinov2(side=75)  # Five patches across, and some pixels to spare.
    add_delta(backbone, rank=2, blocks=2)
    backbone.blocks[-1].attn.qkv.delta.up.data.normal_()
    encoder = getattr(encoders, kind)(backbone)
    pixels = torch.randint(256, (3, 75, 75, 3), dtype=torch.uint8)
    described = portable(encoder, may_quantise=False)
    found = open_network(described.encoder, described.weights).embed(pixels.numpy())
    np.testing.assert_allclose(found, encoder(as_images(pixels)).detach(), atol=1e-4)
    assert not described.encoder.pretrained_only, "so that its graph is never cached"


def test_a_backbone_that_a_method_has_changed_is_left_to_torch(small_dinov2):
    hooked, wrapped = random_dinov2(), random_dinov2()
    hooked.blocks[0].register_forward_hook(lambda *_: None)
    wrapped.blocks[0] = torch.nn.Sequential(wrapped.blocks[0])
    assert [portable(encoders.PooledLayers(b), True) for b in (hooked, wrapped)] == [None, None]


def test_int8_products_cannot_saturate_without_vnni(small_dinov2):
    described = portable(encoders.PooledLayers(random_dinov2()), may_quantise=False)
    graph = encoder_graph(described.encoder.model_copy(update={"int8": True}), described.weights())
    graph = onnx.load_from_string(graph).graph
    factors = {node.input[1] for node in graph.node if node.op_type == "DynamicQuantizeMatMul"}
    weights = [onnx.numpy_helper.to_array(c) for c in graph.initializer if c.name in factors]
    peaks = [np.abs(each.astype(int)).max() for each in weights]
    assert len(peaks) == 4 * 5 and 2 * 255 * max(peaks) < 2**15


def test_int8_is_unharmed_by_a_huge_channel(small_dinov2):
    backbone = random_dinov2()
    backbone.pos_embed.data[..., 5] += 30
    pixels = labelled({"cat": 2, "dog": 2})[0][:, :1, :1].repeat(SIDE, 1).repeat(SIDE, 2)
    described = portable(encoders.PooledLayers(backbone), may_quantise=False)
    exact, rounded = (
        open_network(described.encoder.model_copy(update={"int8": int8}), described.weights).embed(
            pixels
        )
        for int8 in (False, True)
    )
    assert 0 < np.linalg.norm(rounded - exact) < 0.01 * np.linalg.norm(exact)


def test_a_folder_answers_as_its_learner_whatever_the_batch(shop):
    classifier, learner = Classifier(shop), sril.load(shop, device="cpu")
    assert_alike(together := classifier.predict(ASKED), learner.predict(ASKED), 1e-3)
    assert together == [classifier.predict(photo)[0] for photo in ASKED]
    assert classifier.revision == learner.revision
    assert read_info(shop) == json.loads(json.dumps(learner.info()))


def test_a_model_taught_in_int8_stays_right_in_float32(shop):
    in_int8, in_float32 = (sril.load(shop, device="cpu", precision=p) for p in (None, "float32"))
    assert 0 < np.abs(in_int8.embed(ASKED) - in_float32.embed(ASKED)).max() < 0.05
    assert [p.label for p in in_float32.predict(ASKED[:6])] == 3 * ["cat"] + 3 * ["dog"]


@pytest.mark.parametrize(("method", "settings"), [("ncm", {}), ("ranpac", {"random_features": 64})])
def test_the_other_frozen_methods_need_no_torch(weights, method, settings):
    learner = sril.Learner(method, weights, image_size=SIDE, precision="float32", **settings)
    learner.learn(*labelled({"cat": 6, "dog": 6}))
    learner.save("model")
    assert_alike(
        Classifier(open_folder(Path("model"))).predict(ASKED), learner.predict(ASKED), 2e-3
    )


@pytest.mark.parametrize(
    "arguments", [["predict", "pets/dog/0-0.png", "--device", "cpu"], ["info"]]
)
def test_the_commands_import_no_torch(shop, pets, arguments):
    code = (
        "import atexit, sys; from sril.cli import main; "
        "atexit.register(lambda: print({'torch', 'onnx', 'loky'} & set(sys.modules))); main()"
    )
    result = python(code, arguments[0], shop, *arguments[1:])
    assert result.returncode == 0 and "dog" in result.stdout and result.stdout.endswith("set()\n")


def test_a_machine_with_a_gpu_goes_to_torch(shop, monkeypatch):
    monkeypatch.setattr(engines, "_may_have_gpu", lambda: True)
    devices = []
    monkeypatch.setattr(
        "sril.learner.opening.open_in_torch", lambda p, d: devices.append(d) or open_folder(p)
    )
    for device in (None, "cpu", "cuda:1"):
        engines.open_classifier(shop, device)
    assert devices == [None, "cuda:1"]


def test_damage_is_noticed_and_leftovers_are_deleted(shop):
    folder = Path(shutil.copytree(shop, "model", copy_function=os.link))
    (leftover := folder / f"sril-{32 * '0'}.safetensors").touch()
    assert read_info(folder) and not leftover.exists()
    index = json.loads((folder / "model.json").read_text())
    file = next(f for f in folder.glob("sril-*") if b"classifier.axes" in f.read_bytes()[:999])
    content = file.read_bytes()
    file.unlink()
    with pytest.raises(sril.SrilError, match=r"is damaged: sril-\w+\.safetensors is missing"):
        Classifier(folder)
    for rotten in (content[:-1] + bytes([content[-1] ^ 1]), b""):
        file.write_bytes(rotten)
        with pytest.raises(sril.SrilError, match="fails its checksum"):
            Classifier(folder)
    index["states"][0]["classes"].pop()
    (folder / "model.json").unlink()
    (folder / "model.json").write_text(json.dumps(index))
    assert open_folder(folder) is None, "an edited index is left for the full check"


def test_the_cache_is_bounded_checked_and_optional(monkeypatch, tmp_path):
    monkeypatch.setenv("SRIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(graph_cache, "MOST_BYTES", 10)
    assert graph_cache.cached_graph("a", lambda: b"first") == b"first"
    assert graph_cache.cached_graph("a", lambda: b"again") == b"first"
    (file := next(Path("cache/graphs").iterdir())).write_bytes(b"rot")
    assert graph_cache.cached_graph("a", lambda: b"first") == file.read_bytes() == b"first"
    os.utime(file, (0, 0))
    graph_cache.cached_graph("b", lambda: b"second")
    assert [path.name[0] for path in Path("cache/graphs").iterdir()] == ["b"]
    Path("no folder").touch()
    monkeypatch.setenv("SRIL_CACHE", "no folder")
    assert graph_cache.cached_graph("c", lambda: b"third") == b"third"


def test_the_default_network_exports_in_int8_as_it_predicts(shop, command):
    code, output, _ = command("export", shop, "small.onnx", "--int8")
    assert code == 0 and "of 32 answers, on made-up pictures" in output
    assert Path("small.onnx").stat().st_size < 30e6
    assert_alike(Classifier("small.onnx").predict(ASKED), Classifier(shop).predict(ASKED), 1e-3)
    session = Classifier("small.onnx")._model.predictor(None)._session
    pixels = np.stack([*map(Classifier(shop).decode, ASKED)])
    together, alone = (session.run(None, {"pixels": batch})[2] for batch in (pixels, pixels[:1]))
    assert together[0] == pytest.approx(alone[0], rel=1e-4)


def test_any_backbone_exports_in_int8(pets):
    learner = quick_learner()
    learner.learn(pets)
    changes = learner.export("small.onnx", int8=True)
    assert (changes.changed, changes.photos) == (0, 24) and "taught photos" in str(changes)
    weights = onnx.load("small.onnx").graph.initializer
    assert any(each.data_type == onnx.TensorProto.INT8 for each in weights)
    with pytest.raises(sril.SrilError, match="add --int8"):
        learner.export("other.onnx", photos=pets)
