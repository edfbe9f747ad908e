"""The verdict, calibration, and the upkeep verbs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import FROZEN, labelled, pictures, quick_learner, same_tensors, tensors

import sril
from sril.learner.calibration import calibrate, calibration_error
from sril.learner.verdict import ClassLoss, judge
from sril.methods.near_duplicates import ALWAYS_FITTED, assign_folds
from sril.methods.ridge import Gram
from sril.methods.validation import Validation

KINDS = ["discriminant", "sril"]


def test_the_verdict_compares_the_same_photos_before_and_after():
    labels = np.array([0, 0, 0, 0, 1, 1, 0, 2, 2, 3])
    before = np.array([0, 0, 0, 1, 1, 1, -1, -1, -1, -1])
    after = np.array([0, 2, 2, 1, 1, 1, 0, 2, 0, -1])
    verdict = judge(labels, before, after, dict(enumerate("abcd")), 2, "a test")
    assert (verdict.old_accuracy, verdict.new_accuracy) == (50, 50)
    assert verdict.drop == pytest.approx(100 / 3)
    assert verdict.losses == [ClassLoss("a", 75, 25, "c")]
    assert verdict.unmeasured_classes == ["d"]


@pytest.mark.parametrize("method", FROZEN)
def test_the_verdict_is_not_flattered_by_near_duplicates(method):
    """The labels are arbitrary, so only a leak between twins could beat chance by much."""
    twins = pictures("a", 60).repeat(3, 0)
    twins[:, 0, 0, 0] += np.tile(np.arange(3, dtype=np.uint8), 60)
    verdict = quick_learner(method).learn(twins, np.arange(180) // 3 % 4)
    assert verdict.measured_photos == 180 and verdict.new_accuracy < 50


def test_a_class_of_one_shot_is_not_measured():
    torch.manual_seed(0)
    embeddings = torch.cat([torch.randn(1, 8) + 1e-3 * torch.randn(6, 8), torch.randn(20, 8)])
    folds = assign_folds(embeddings, np.repeat([0, 1], [6, 20]), np.zeros((26, 16), np.uint8))
    assert set(folds[:6]) == {ALWAYS_FITTED} and set(folds[6:]) == set(range(5))


def test_held_out_photos_are_never_trained_on():
    learner = quick_learner("joint")
    verdict = learner.learn(*labelled({"a": 20, "b": 20}))
    state = tensors(learner)
    trained, held = (state[f"method.{part}.keys"] for part in ("memory", "held_out"))
    assert 0 < len(held) == verdict.measured_photos
    assert len(torch.cat([trained, held]).unique(dim=0)) == len(trained) + len(held) == 40


def test_what_cannot_be_measured_is_said_and_does_not_pass_a_guard():
    learner = quick_learner("finetune")
    assert "not measured" in str(learner.learn(*labelled({"a": 10, "b": 10})))
    with pytest.raises(sril.SrilError, match="cannot be measured"):
        learner.learn(*labelled({"c": 10}), max_drop=50)


def test_max_drop_refuses_a_harmful_update():
    learner = quick_learner()
    learner.learn(*labelled({"cat": 20, "dog": 20}))
    before = tensors(learner)
    with pytest.raises(sril.SrilError, match=r"(?s)refused.*cat: .* mostly to kitten"):
        learner.learn(pictures("cat", 40, draw=1), ["kitten"] * 40, max_drop=5)
    assert same_tensors(before, tensors(learner)) and learner.info()["undo_steps"] == 0
    assert learner.learn(*labelled({"ant": 20}), max_drop=5).added_classes == ["ant"]


def test_calibration_recovers_a_known_temperature_and_false_alarm_rate():
    torch.manual_seed(0)
    logits = (2 * torch.randn(4000, 5)).sort(descending=True).values
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    validation = Validation(None, labels, torch.zeros(4000), 300 * logits, torch.arange(4000.0))
    calibration = calibrate(validation, rough_temperature=1)
    assert calibration.temperature == pytest.approx(300, rel=0.1)
    assert calibration.unknown_below == 199


def test_calibration_error():
    scores, correct = torch.tensor([0.9, 0.9, 0.5, 0.5]), torch.tensor([1, 0, 1, 0])
    assert calibration_error(scores, correct) == pytest.approx(20)


def test_things_never_taught_are_unknown_until_they_are():
    learner = quick_learner()
    learner.learn(*labelled({"cat": 40, "dog": 40}))
    result = learner.evaluate(*labelled({"cat": 50, "dog": 50, "ant": 50}, draw=1))
    assert (result.photos, result.unknown_classes) == (100, ["ant"])
    assert result.unknown_auroc > 90 and result.unknown_detection_rate > 80
    assert result.false_alarm_rate < 15
    learner.learn(*labelled({"ant": 40}))
    assert sum(p.unknown for p in learner.predict(pictures("ant", 50, draw=1))) < 10


@pytest.mark.parametrize("count", [5, 30])
def test_ridge_through_either_gram_matrix_is_the_plain_solution(count):
    torch.manual_seed(0)
    rows, labels = torch.randn(count, 12).double(), torch.arange(count) % 3
    right_side = rows.T @ torch.nn.functional.one_hot(labels).double()
    expected = torch.linalg.solve(rows.T @ rows + 0.5 * torch.eye(12), right_side)
    gram = Gram(rows.__getitem__, count, 12)
    torch.testing.assert_close(gram.regress(0.5, labels, 3), expected)
    torch.testing.assert_close(gram.solve(0.5, right_side), expected)


@pytest.mark.parametrize("method", KINDS)
def test_undo_steps_back_through_saved_updates(method):
    learner = quick_learner(method)
    learner.learn(*labelled({"a": 8, "b": 8}))
    first = tensors(learner)
    learner.learn(*labelled({"c": 8}))
    learner.rename("a", "A")
    learner.save("model")
    learner = sril.load("model")
    assert learner.classes == ["A", "b", "c"]
    learner.undo()
    assert learner.classes == ["a", "b", "c"]
    learner.undo()
    assert learner.classes == ["a", "b"] and same_tensors(first, tensors(learner))
    with pytest.raises(sril.SrilError, match="nothing to undo"):
        learner.undo()


def test_rename_refuses_clashes():
    learner = quick_learner()
    learner.learn(*labelled({"cat": 2, "dog": 2}))
    for old, new, message in [
        ("cat", "dog", "already"),
        ("cat", "Dog", "case"),
        ("cta", "x", "'cat'"),
    ]:
        with pytest.raises(sril.SrilError, match=message):
            learner.rename(old, new)


@pytest.mark.parametrize("method", FROZEN)
def test_forgetting_is_as_if_never_taught(method):
    learner, innocent = quick_learner(method), quick_learner(method)
    mislabelled = pictures("a", 1, draw=1)
    learner.learn(*labelled({"a": 10, "b": 10, "c": 10}))
    learner.learn(mislabelled, ["c"])
    assert "Nothing computed" in learner.forget("b", photos=mislabelled)
    innocent.learn(*labelled({"a": 10, "c": 10}))
    assert same_tensors(tensors(learner), tensors(innocent))


@pytest.mark.parametrize("method", KINDS)
def test_nothing_forgotten_stays_in_the_folder(method):
    learner = quick_learner(method, **({"epochs": 10} if method == "sril" else {}))
    learner.learn(*labelled({"a": 10, "secret": 10, "z": 10}))
    learner.learn(*labelled({"c": 10}))
    learner.save("model")
    state = tensors(learner)
    part = "method.memory." if method == "sril" else "method."
    stored = state[part + ("pixels" if method == "sril" else "embeddings")]
    traces = [row.numpy().tobytes() for row in stored[state[part + "labels"] == 1]] + [b"secret"]

    def on_disk():
        content = b"".join(file.read_bytes() for file in Path("model").iterdir())
        return [trace in content for trace in traces]

    assert all(on_disk())
    assert ("still carry a trace" in learner.forget("secret")) == (method == "sril")
    learner.save("model")
    assert not any(on_disk())
    assert sril.load("model").evaluate(*labelled({"a": 9, "z": 9}, draw=1)).accuracy > 70


def test_forget_refuses_strangers_and_the_last_class():
    learner = quick_learner()
    learner.learn(*labelled({"a": 1, "b": 2}))
    with pytest.raises(sril.SrilError, match="never taught"):
        learner.forget(photos=pictures("z", 1))
    with pytest.raises(sril.SrilError, match="no class"):
        learner.forget("a", "b")
    learner.forget(photos=pictures("a", 1))
    assert learner.classes == ["b"]
