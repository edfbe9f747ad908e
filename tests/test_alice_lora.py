"""ALICE on a ViT: a delta for each task, under the default method's head."""

from pathlib import Path

import numpy as np
import pytest
from support import labelled, reopened, same_tensors, tensors

import sril
from sril.experiments.recipe import load_recipe
from sril.methods.resolver import resolve_settings
from sril.networks.catalogue import DEFAULT_VIT

TRAINS = {"lora_blocks": 2, "epochs": 1, "least_steps": 5, "adapt_below": 100, "lora_lr": 0.01}
PROBES = labelled(dict.fromkeys("abcxyz", 2), draw=9)[0]


def learner_on(vit, method="alice", **settings):
    return sril.Learner(method, vit, image_size=32, device="cpu", precision="float32", **settings)


def teach(learner, names, task, each=15, draw=0, **options):
    return learner.learn(*labelled(dict.fromkeys(names, each), draw), task=task, **options)


def accuracy(learner, names, task):
    return learner.evaluate(*labelled(dict.fromkeys(names, 9), draw=5), task=task).accuracy


def trained(learner):
    return [bool(event["stages"]) for event in learner.info()["history"]]


@pytest.mark.parametrize(
    ("given", "backbone", "classifier"),
    [
        ({}, DEFAULT_VIT, "discriminant"),
        ({"image_size": 160, "lambda_gmc": 1, "task_layers": False}, DEFAULT_VIT, "discriminant"),
        ({"image_size": 64}, "resnet18.a1_in1k", "cnn"),
        ({"lora_rank": 0}, "resnet18.a1_in1k", "cnn"),
        ({"backbone": "resnet50"}, "resnet50", "cnn"),
    ],
)
def test_when_the_discriminant_is_the_default(given, backbone, classifier):
    settings = resolve_settings("alice", given)
    assert (settings.backbone, settings.classifier) == (backbone, classifier)


def test_a_run_takes_the_discriminant_only_when_asked_and_with_a_delta(vit):
    asked = {"backbone": vit, "lora_rank": 2, "lora_blocks": 1, "image_size": 16, "epochs": 1}
    assert load_recipe("digits").resolve("alice", asked)[1].classifier == "cnn"
    asked |= {"classifier": "discriminant", "batch_size": 256, "tasks": 2}
    assert sril.run("digits", "alice", out="run", **asked)["last_accuracy"]["discriminant"] > 90
    with pytest.raises(sril.SrilError, match="needs a LoRA delta"):
        resolve_settings("alice", {"backbone": "resnet50", "classifier": "discriminant"})


def test_a_stored_model_with_a_delta_and_a_trained_head_still_opens(vit):
    learner = learner_on(vit, classifier="cnn", epochs=1, least_steps=0)
    teach(learner, "ab", "first", each=4)
    model = learner._model
    added = ("classifier", "adapt_below")
    released = {key: value for key, value in model.record.settings.items() if key not in added}
    model.record = model.record.model_copy(update={"settings": released})
    learner.save("model")
    loaded = sril.load("model", device="cpu")
    assert loaded.predict(PROBES, task="first") == learner.predict(PROBES, task="first")


def test_easy_and_small_updates_answer_as_the_default_does(vit):
    learner, default = learner_on(vit), learner_on(vit, "discriminant")
    teach(learner, "yz", "other", each=2)
    for draw, counts in enumerate([{"a": 30, "b": 30}, {"c": 12}, {"a": 1, "d": 1}]):
        learner.learn(*labelled(counts, draw), task="shelves")
        default.learn(*labelled(counts, draw))
        pairs = zip(learner.predict(PROBES, task="shelves"), default.predict(PROBES), strict=True)
        for ours, theirs in pairs:
            assert [name for name, _ in ours.top] == [name for name, _ in theirs.top]
    assert not any(trained(learner))


@pytest.mark.parametrize("task_layers", [True, False])
def test_training_one_task_leaves_the_others_exactly_as_they_were(vit, task_layers):
    learner = learner_on(vit, **TRAINS, task_layers=task_layers)
    teach(learner, "abc", "first")
    before = learner.predict(PROBES, task="first")
    learner.save("model")
    loaded = sril.load("model", device="cpu")
    for each in (learner, loaded):
        verdict = teach(each, "cde", "second", max_drop=0)
    assert same_tensors(tensors(learner), tensors(loaded))
    assert trained(loaded) == [True, True] and loaded.predict(PROBES, task="first") == before
    assert not np.allclose(*(loaded.embed(PROBES, task=task) for task in loaded.tasks), atol=1e-3)
    assert accuracy(loaded, "cde", "second") > 90 and verdict.other_tasks == 0
    assert 0 < verdict.measured_photos <= 9, "only held-out photos may measure a trained task"
    assert (loaded.info()["stored_images"], loaded.info()["stored_embeddings"]) == (0, 90)
    loaded.undo()
    assert loaded.tasks == ["first"] and loaded.predict(PROBES, task="first") == before


def test_a_delta_that_harms_the_held_out_photos_is_not_kept(vit):
    learner = learner_on(vit, epochs=1, least_steps=5, lora_lr=3.0)
    default = learner_on(vit, "discriminant")
    images = labelled({"a": 30, "b": 15, "c": 15})[0]
    labels = ["left", "right"] * 15 + ["b"] * 15 + ["c"] * 15
    verdict = learner.learn(images, labels, task="shelves")
    assert trained(learner) == [True] and verdict.measured_photos > 12
    np.testing.assert_allclose(learner.embed(PROBES, task="shelves"), default.embed(PROBES))


def test_a_task_trains_again_only_when_every_class_doubles(vit):
    learner = learner_on(vit, **TRAINS)
    teach(learner, "ab", "first")
    teach(learner, "xy", "second")
    verdict = teach(learner, "c", "first", max_drop=20)
    assert verdict.old_accuracy_before > 80 and verdict.new_accuracy > 80
    teach(learner, "abc", "first", draw=1)
    assert trained(learner) == [True, True, False, True]
    assert accuracy(learner, "abc", "first") > 90


def test_forgetting_refits_and_recalibrates_only_the_tasks_that_lost_photos(vit):
    learner, unaware = learner_on(vit), learner_on(vit)
    for names, task in (("pq", "first"), ("abc", "second"), ("xy", "third")):
        teach(learner, names, task, each=10)
    teach(unaware, "ac", "second", each=10)
    before = learner.predict(PROBES, task="third")
    learner.forget(task="first")
    learner.forget("b")
    learner.save("model")
    learner = sril.load("model", device="cpu")
    assert learner.predict(PROBES, task="third") == before
    ours, theirs = (each.info()["tasks"][0]["calibration"] for each in (learner, unaware))
    for key in ("photos", "temperature", "unknown_below"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-3)
    assert learner.info()["stored_embeddings"] == 40 and accuracy(learner, "ac", "second") > 90
    assert teach(learner, "z", "third").old_accuracy_before > 80


def test_the_export_holds_its_own_tasks_delta(vit):
    onnxruntime = pytest.importorskip("onnxruntime")
    learner = learner_on(vit, **TRAINS)
    teach(learner, "ab", "shelves")
    teach(learner, "xy", "second")
    learner.save("model")
    reopened("model").export("model.onnx")
    assert b".delta." not in Path("model.onnx").read_bytes()
    pixels = PROBES.repeat(2, 1).repeat(2, 2)
    exported = onnxruntime.InferenceSession("model.onnx").run(None, {"pixels": pixels})[0]
    scores = [[dict(p.top)[c] for c in "ab"] for p in learner.predict(pixels, task="shelves")]
    np.testing.assert_allclose(exported, scores, atol=2e-3)


def test_more_photos_are_asked_for_though_none_are_held_out(vit):
    learner = learner_on(vit, classifier="discriminant", lora_rank=2, holdout=0)
    assert "add more photos" in str(teach(learner, "ab", "first", each=1))
