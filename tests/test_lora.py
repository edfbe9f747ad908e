from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from support import ON_A_VIT, TRAINED, labelled, quick_learner, reopened, tensors

import sril
from sril.data.images import ImageSet
from sril.experiments.recipe import load_recipe
from sril.methods.resolver import resolve_settings
from sril.networks.catalogue import DEFAULT_VIT, new_backbone
from sril.networks.lora import Delta, add_delta, merge_deltas, sharing_frozen_blocks
from sril.networks.sharing import snapshot
from sril.networks.timm_backbone import TimmBackbone
from sril.parts.closed_form.followed import FollowedEmbeddings

RESNET = "resnet18.a1_in1k"
TRAINS = {"lora_blocks": 3, "epochs": 1, "adapt_below": 100}


def adapted(backbone, blocks=3):
    add_delta(backbone, 4, blocks)
    for layer in backbone.modules():
        if isinstance(layer, Delta):
            layer.up.data.normal_(std=0.1)
    return backbone


def learner_on(vit, method="sril", **settings):
    return sril.Learner(method, vit, image_size=32, device="cpu", precision="float32", **settings)


def scores(learner, images):
    return np.array([[dict(p.top)[c] for c in learner.classes] for p in learner.predict(images, 9)])


@pytest.mark.parametrize(
    "name",
    [
        "test_vit",
        "deit_tiny_distilled_patch16_224",
        "beit_base_patch16_224",
        "eva02_tiny_patch14_224",
        "vit_small_patch14_reg4_dinov2",
    ],
)
def test_every_delta_trains_and_merges_in_each_family(vit, name):
    spec = new_backbone(vit, None, 32).spec.model_copy(update={"architecture": name})
    small = {"img_size": 32, "depth": 2, "embed_dim": 48, "num_heads": 3, "num_classes": 0}
    backbone = adapted(TimmBackbone(spec, timm.create_model(name, **small)), blocks=1)
    images = torch.rand(2, 3, 32, 32)
    embedding = backbone(images).embedding
    embedding[:, 0].sum().backward()
    trained = {n for n, weight in backbone.named_parameters() if weight.grad is not None}
    assert trained == {n for n in backbone.state_dict() if ".blocks.1." in n and ".delta." in n}
    merged = merge_deltas(snapshot(backbone))
    assert not any(".delta." in name for name in merged.state_dict())
    torch.testing.assert_close(merged(images).embedding, embedding)
    side = backbone.allow_side(20)
    assert backbone(torch.rand(2, 3, side, side)).embedding.shape == embedding.shape
    torch.testing.assert_close(backbone(images).embedding, embedding)


def test_a_teacher_shares_the_base_and_its_early_blocks(vit):
    student, images = adapted(new_backbone(vit, None, 32)), torch.rand(2, 3, 32, 32)
    teacher, runs = snapshot(student), []
    assert teacher.model.blocks[5].attn.qkv.weight is student.model.blocks[5].attn.qkv.weight
    student.model.blocks[3].attn.qkv.delta.up.data *= 2
    expected = [each(images).embedding for each in (teacher, student)]
    for each in (teacher, student):
        for index, block in enumerate(each.model.blocks):
            block.attn.register_forward_hook(lambda *_, index=index: runs.append(index))
    shared = {}
    with sharing_frozen_blocks(teacher, shared), sharing_frozen_blocks(student, shared):
        found = [each(images).embedding for each in (teacher, student)]
    assert runs == [0, 1, 2, 3, 4, 5, 3, 4, 5]
    torch.testing.assert_close(found, expected)
    assert not student(1 - images).embedding.allclose(expected[1])


NO_DELTA = {*ON_A_VIT, "memo"}  # MEMO copies a ResNet's last stage.


@pytest.mark.parametrize("method", [*(m for m in TRAINED if m not in NO_DELTA), "sril+cscct"])
def test_any_trained_method_takes_a_delta(vit, method):
    always = {"adapt_below": 100} if method in ("sril", "alice") else {}
    learner = quick_learner(method, vit, image_size=32, lora_rank=2, lora_blocks=3, **always)
    base = {n: t.clone() for n, t in tensors(learner).items() if n.endswith("qkv.weight")}
    learner.learn(*labelled({"a": 4, "b": 4}))
    learner.save("model")
    learner = reopened("model")
    learner.learn(*labelled({"c": 4, "d": 4}))
    learner.save("model")
    after = tensors(learner)
    weights = [t for name, t in after.items() if name.endswith("qkv.weight")]
    assert all(any(map(weight.equal, base.values())) for weight in weights)
    assert any(t.any() for name, t in after.items() if name.endswith("delta.up"))
    assert reopened("model").predict(labelled({"c": 1})[0])[0].label in learner.classes


def test_a_resnet_refuses_a_delta():
    with pytest.raises(sril.SrilError, match="lora_rank needs a ViT backbone, and resnet8 is none"):
        quick_learner("replay", lora_rank=4)


@pytest.mark.parametrize(
    ("method", "given", "backbone", "rank"),
    [
        ("sril", {}, DEFAULT_VIT, 16),
        ("sril", {"image_size": 160, "epochs": 2, "memory": 5}, DEFAULT_VIT, 16),
        ("sril", {"backbone": "deit_tiny_patch16_224"}, "deit_tiny_patch16_224", 16),
        ("sril", {"backbone": "deit_tiny_patch16_224", "lr": 0.1}, "deit_tiny_patch16_224", 0),
        ("sril", {"backbone": "resnet50"}, "resnet50", 0),
        ("sril", {"image_size": 64}, RESNET, 0),
        ("sril", {"weights": "mine.pth"}, RESNET, 0),
        ("sril", {"lr": 0.05}, RESNET, 0),
        ("sril", {"lora_rank": 0}, RESNET, 0),
        ("sril+aanet", {}, RESNET, 0),
        ("replay", {}, RESNET, 0),
    ],
)
def test_when_a_delta_is_the_default(method, given, backbone, rank):
    settings = resolve_settings(method, given)
    assert (settings.backbone, settings.lora_rank) == (backbone, rank)


@pytest.mark.parametrize("method", ["sril", "alice"])
def test_a_delta_trains_on_unmirrored_crops_so_that_writing_keeps_its_meaning(method):
    settings = resolve_settings(method, {})
    assert (settings.crop, settings.flip, settings.training_size) == ("affine", False, 112)


def test_a_run_takes_a_delta_only_when_asked_and_then_trains_every_task(vit):
    assert load_recipe("digits").resolve("sril", {"backbone": vit})[1].lora_rank == 0
    settings = load_recipe("digits").resolve("sril", {"backbone": vit, "lora_rank": 4})[1]
    assert (settings.lora_rank, settings.adapt_below) == (4, 100)


def test_a_run_reports_each_classifier_of_a_delta(vit):
    quick = {"lora_rank": 2, "lora_blocks": 1, "image_size": 16, "batch_size": 256, "epochs": 1}
    results = sril.run("digits", method="sril", backbone=vit, out="run", **quick)
    assert results["last_accuracy"].keys() == {"discriminant", "cnn", "nme"}
    assert results["last_accuracy"]["discriminant"] > 90


@pytest.mark.parametrize("path", [{"compile": True}, {"precision": "bfloat16"}])
def test_the_fast_paths_train_a_delta_alike(vit, path, monkeypatch):
    """The step is traced, but not handed to the compiler, which takes minutes."""
    monkeypatch.setattr("sril.training.execution._has_compiler", lambda _: True)
    monkeypatch.setattr("sril.training.fast._programs_by_structure", programs := {})
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    losses = []
    for how in ({}, path):
        how = {"precision": "float32", "compile": False, **TRAINS, "lora_blocks": 1, **how}
        learner = sril.Learner("sril", vit, image_size=32, training_size=16, device="cpu", **how)
        for names in ("ab", "cd"):
            learner.learn(*labelled(dict.fromkeys(names, 8)))
        losses.append(learner.info()["history"][-1]["stages"][0]["means"]["classification"])
    assert all(programs.values())
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


def test_sril_trains_with_its_mask_and_stores_the_base_once(vit):
    learner = learner_on(vit, **TRAINS, lambda_th=0, training_size=16)
    learner.learn(*labelled({"a": 16, "b": 16}))
    first = scores(learner, probes := labelled({"a": 2, "b": 2}, draw=1)[0])
    learner.save("model")
    learner = sril.load("model", precision="float32")
    verdict = learner.learn(*labelled({"c": 16, "d": 16}))
    (stage,) = learner.info()["history"][-1]["stages"]
    assert 0 < stage["means"]["mask_on"] < 1 and stage["means"]["distillation"] > 0
    assert stage["means"]["interpolated"] > 0
    assert verdict.old_accuracy > 80
    assert learner.evaluate(*labelled(dict.fromkeys("abcd", 9), draw=1)).accuracy > 90
    learner.save("model")
    holders = [f for f in Path("model").glob("*.safetensors") if b"pos_embed" in f.read_bytes()]
    assert len(holders) == 1
    learner.undo()
    np.testing.assert_allclose(scores(learner, probes), first, atol=1e-6)


def test_replay_is_bounded_by_the_new_photos(vit):
    learner = learner_on(vit, **TRAINS, holdout=0, batch_size=4, replay_ratio=0.5)
    learner.learn(*labelled({"a": 20, "b": 20}))
    learner.learn(*labelled({"c": 8}))
    assert learner.info()["history"][-1]["stages"][0]["steps"] == (8 + 4) / 4


@pytest.mark.parametrize(("new_photos", "exemplars"), [(1, 2 * 3), (2, 2 * 5), (8, 2 * 17)])
def test_the_exemplars_embedded_again_follow_the_new_photos(
    vit, new_photos, exemplars, monkeypatch
):
    learner, anchors = learner_on(vit, **TRAINS), []
    learner.learn(*labelled({"a": 24, "b": 24}))
    monkeypatch.setattr(FollowedEmbeddings, "follow", lambda _, images, __: anchors.append(images))
    learner.learn(*labelled({"c": new_photos}))
    held = learner._model.method.held_out.images.keys
    assert (anchors[0].labels < 2).sum() == pytest.approx(exemplars, abs=2)
    assert not (anchors[0].keys[:, None] == held).all(2).any()


def test_easy_and_small_updates_leave_sril_the_same_as_the_default(vit):
    learner, default = learner_on(vit, memory=5), learner_on(vit, "discriminant")
    for draw, counts in enumerate([{"a": 30, "b": 30}, {"c": 40}, {"a": 1}, {"d": 1}]):
        for each in (learner, default):
            each.learn(*labelled(counts, draw))
        probes = labelled(dict.fromkeys("abcdxyz", 5), draw=9)[0]
        ranked = [[[c for c, _ in p.top] for p in m.predict(probes)] for m in (learner, default)]
        assert ranked[0] == ranked[1]
    assert not any(event["stages"] for event in learner.info()["history"])


def test_classes_that_are_confused_make_sril_train(vit):
    learner = learner_on(vit, epochs=1)
    learner.learn(labelled({"a": 40})[0], ["left", "right"] * 20)
    assert learner.info()["history"][-1]["stages"]


@pytest.mark.parametrize("loss_after", [0.5, 2])
def test_a_first_delta_stays_only_if_held_out_photos_gain(vit, loss_after, monkeypatch):
    losses = iter([1, loss_after])
    monkeypatch.setattr(FollowedEmbeddings, "loss_on", lambda *_: next(losses))
    learner, default = learner_on(vit, epochs=1), learner_on(vit, "discriminant")
    for each in (learner, default):
        each.learn(labelled({"a": 40})[0], ["left", "right"] * 20)
    probes = labelled({"a": 4}, draw=1)[0]
    unchanged = np.allclose(learner.embed(probes), default.embed(probes), atol=1e-5)
    assert unchanged == (loss_after > 1)


def test_forgetting_removes_embeddings_and_survives_a_class_of_held_out_photos(vit):
    learner = learner_on(vit, **TRAINS)
    images, labels = labelled({"a": 16, "b": 16, "c": 16})
    learner.learn(images, labels)
    held = learner._model.method.held_out.images.keys
    keys = learner._model.taught.keys.numpy()[:16]
    trained_on = [
        image
        for image, key in zip(images[:16], keys, strict=True)
        if not (held == key).all(1).any()
    ]
    learner.forget("b", photos=trained_on)
    assert 16 < learner.info()["stored_embeddings"] == 32 - len(trained_on)
    learner.learn(*labelled({"d": 16}))
    assert learner.evaluate(*labelled(dict.fromkeys("acd", 9), draw=1)).accuracy > 90


@pytest.mark.parametrize("into", ["a", "both"])
def test_curation_reaches_photos_that_are_no_longer_held(vit, into):
    learner = learner_on(vit, **TRAINS, memory=5)
    learner.learn(*labelled(dict.fromkeys("abc", 12)))
    learner.merge("a", "b", into=into)
    assert learner.info()["stored_embeddings"] == len(learner.audit()) == 36
    found = learner.predict(labelled(dict.fromkeys("abc", 1), draw=1)[0], explain=True)
    assert [each.label for each in found] == [into, into, "c"]
    assert all(each.similar for each in found)
    learner.learn(*labelled({"b": 12}), relabel=True)
    assert learner.predict(labelled({"b": 1}, draw=1)[0])[0].label == "b"
    assert learner.info()["stored_embeddings"] == 36


def test_embeddings_follow_a_linear_drift():
    random = torch.Generator().manual_seed(0)
    before = torch.randn(300, 8, generator=random)
    after = before + before @ torch.randn(8, 8, generator=random) / 4 + 1
    images = ImageSet.of(np.arange(900).reshape(300, 1, 1, 3), np.zeros(300))
    followed = FollowedEmbeddings(final_width=0)
    followed.add(images, before)
    followed.follow(images[:100], after[:100])
    torch.testing.assert_close(followed.embeddings.float(), after, atol=0.05, rtol=0.01)


def test_a_class_follows_the_shift_of_its_own_anchors():
    before, labels = torch.zeros(40, 2), np.arange(40) % 2
    after = before + torch.tensor([[1.0, 0], [0, 1]])[labels]
    images = ImageSet.of(np.arange(120).reshape(40, 1, 1, 3), labels)
    followed = FollowedEmbeddings(final_width=0)
    followed.add(images, before)
    followed.follow(images[:20], after[:20])
    torch.testing.assert_close(followed.embeddings.float(), after, atol=0.05, rtol=0)


def test_the_export_has_no_delta_and_predicts_alike(vit):
    onnxruntime = pytest.importorskip("onnxruntime")
    learner = learner_on(vit, **TRAINS, lora_lr=0.01, training_size=16)
    learner.learn(*labelled({"a": 8, "b": 8}))
    learner.export("model.onnx")
    assert b".delta." not in Path("model.onnx").read_bytes()
    pixels = labelled({"a": 2, "z": 2}, draw=1)[0].repeat(2, 1).repeat(2, 2)
    probabilities = onnxruntime.InferenceSession("model.onnx").run(None, {"pixels": pixels})[0]
    np.testing.assert_allclose(probabilities, scores(learner, pixels), atol=2e-3)
