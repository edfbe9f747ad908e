"""The verdict, `max_drop`, and the calibration of scores and of `unknown`."""

import numpy as np
import pytest
import torch
from support import FROZEN, labelled, pictures, quick_learner, same_tensors, tensors

import sril
from sril.learner.calibration import calibrate, calibration_error
from sril.learner.judging import Measure, interval, judge
from sril.learner.verdict import ClassLoss, WeakClass
from sril.parts.near_duplicates import (
    ALWAYS_FITTED,
    assign_folds,
    similar_groups,
    typical_distance,
)
from sril.parts.validation import Validation


def judged(labels, before, after, first_new):
    labels, before, after = map(np.array, (labels, before, after))
    names = {label: "abcdefghijklmnopqrstuvwxyz"[label] for label in range(labels.max() + 1)}
    return judge(labels, before, after, np.arange(len(labels)), names, first_new, "a test")


def test_the_verdict_compares_the_same_photos_before_and_after():
    labels = [0, 0, 0, 0, 1, 1, 0, 2, 2, 3]
    before = [0, 0, 0, 1, 1, 1, -1, -1, -1, -1]
    after = [0, 2, 2, 1, 1, 1, 0, 2, 0, -1]
    verdict = judged(labels, before, after, first_new=2)
    assert (verdict.old_accuracy_before, verdict.old_accuracy) == (87.5, 62.5)
    assert (verdict.drop, verdict.new_accuracy) == (25, 50)
    assert verdict.losses == [ClassLoss("a", 75, 25, "c")]
    assert verdict.unmeasured_classes == ["d"]


def test_a_large_class_does_not_hide_a_small_one():
    labels = [0] * 96 + [1, 1] + [2, 2] + [3]
    verdict = judged(labels, [-1] * 101, [0] * 98 + [2, 2] + [-1], first_new=0)
    assert verdict.new_accuracy == pytest.approx(200 / 3)
    assert verdict.weak_classes == [WeakClass("b", 0, 2, "a")]
    assert (verdict.small_classes, verdict.unmeasured_classes) == (["c"], ["d"])
    assert "\n".join(verdict.findings()).count("add more photos") == 3


def test_the_interval_is_wilsons_and_widens_for_unmeasured_classes():
    assert interval([Measure(80, 10)], 1) == pytest.approx((49.0, 94.3), abs=0.05)
    assert interval([Measure(80, 10)], 2) == pytest.approx((24.5, 97.2), abs=0.05)


def test_the_interval_covers_the_true_accuracy():
    random, covered = np.random.default_rng(0), 0
    for _ in range(300):
        truth, sizes = random.uniform(0.5, 1, 8), random.integers(2, 30, 8)
        found = 100 * random.binomial(sizes, truth) / sizes
        low, high = interval(list(map(Measure, found, sizes, strict=True)), 8)
        covered += low <= 100 * truth.mean() <= high
    assert covered >= 280


@pytest.mark.parametrize(("lost", "refused"), [(9, True), (2, False)])
def test_max_drop_refuses_one_clear_collapse_that_the_mean_hides(lost, refused):
    labels = np.arange(25).repeat(20)
    after = labels.copy()
    after[:lost] = 24
    verdict = judged(labels, np.where(labels < 24, labels, -1), after, first_new=24)
    assert verdict.drop < 2
    if refused:
        with pytest.raises(sril.SrilError, match="'a' would collapse from 100% to 55%"):
            verdict.require_drop_at_most(2)
    else:
        verdict.require_drop_at_most(2)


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
    labels, groups = np.repeat([0, 1], [6, 20]), np.zeros(26, np.int64)
    for rows in (np.arange(6), np.arange(6, 26)):
        for number, group in enumerate(
            similar_groups(embeddings[rows], typical_distance(embeddings), 5)
        ):
            groups[rows[group]] = number
    folds = assign_folds(groups, labels, np.zeros((26, 16), np.uint8))
    assert set(folds[:6]) == {ALWAYS_FITTED} and set(folds[6:]) == set(range(5))


def test_one_shot_and_a_stray_do_not_measure_a_class_but_the_stray_is_audited():
    photos = np.arange(13) // 12, np.zeros(13, int), np.zeros((13, 16), np.uint8)
    assert set(assign_folds(*photos)) == {ALWAYS_FITTED}
    audited = assign_folds(*photos, every_photo=True) != ALWAYS_FITTED
    assert audited.tolist() == [False] * 12 + [True]


def test_small_classes_are_measured_however_many_photos_there_are():
    labels = np.concatenate([np.arange(10).repeat(2000), np.arange(10, 20).repeat(2)])
    keys = np.random.default_rng(0).integers(0, 256, (len(labels), 16), np.uint8)
    measured = assign_folds(np.arange(len(labels)), labels, keys) != ALWAYS_FITTED
    assert measured[-20:].all() and 3500 < measured.sum() < 4500


def test_held_out_photos_are_never_trained_on():
    learner = quick_learner("joint")
    verdict = learner.learn(*labelled({"a": 20, "b": 20}))
    state = tensors(learner)
    trained, held = (state[f"method.{part}.keys"] for part in ("memory", "held_out"))
    assert 0 < len(held) == verdict.measured_photos
    assert len(torch.cat([trained, held]).unique(dim=0)) == len(trained) + len(held) == 40


@pytest.mark.parametrize(
    ("method", "would_help"), [("finetune", False), ("sril-analytic", False), ("replay", True)]
)
def test_more_photos_are_asked_for_only_if_they_would_be_measured(method, would_help):
    verdict = quick_learner(method).learn(*labelled({"a": 2, "b": 2}))
    assert verdict.unmeasured_classes == ["a", "b"]
    assert ("add more photos" in str(verdict)) == would_help


@pytest.mark.parametrize(("method", "task"), [("l2p", None), ("task-finetune", "fruit")])
@pytest.mark.parametrize("holdout", [0, 3])
def test_more_photos_are_not_asked_for_when_none_are_held_out(method, task, holdout):
    verdict = quick_learner(method, holdout=holdout).learn(*labelled({"a": 2, "b": 2}), task=task)
    assert ("add more photos" in str(verdict)) == bool(holdout)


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


def sampled_validation(wrong_labels=0.0, photos=4000, classes=20, spread=2.0):
    """Labels drawn from the softmax of the logits, which are then scaled by 300."""
    torch.manual_seed(0)
    logits = spread * torch.randn(photos, classes)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    labels = torch.where(
        torch.rand(photos) < wrong_labels, torch.randint(classes, (photos,)), labels
    )
    ordered, order = (300 * logits).sort(descending=True)
    return Validation(None, labels, order[:, 0], ordered, torch.arange(float(photos)), None)


def test_calibration_recovers_a_known_temperature_and_false_alarm_rate():
    calibration = calibrate(sampled_validation(), rough_temperature=1)
    assert calibration.temperature == pytest.approx(300, rel=0.1)
    # The 5% point is 200, and a standard error is 14.
    assert calibration.unknown_below == pytest.approx(186, abs=5)
    on_held_out = calibrate(sampled_validation(), rough_temperature=1, held_out=True)
    assert on_held_out.unknown_below == pytest.approx(200, abs=5)


def test_wrong_labels_do_not_lower_the_scores():
    calibration = calibrate(sampled_validation(0.05, spread=12), rough_temperature=1)
    assert calibration.temperature == pytest.approx(300, rel=0.15)


def test_a_few_easy_photos_do_not_lower_the_scores_but_mistakes_do():
    def temperature(mistakes):
        labels = torch.arange(20) % 2
        predicted = torch.where(torch.arange(20) < mistakes, 1 - labels, labels)
        logits, familiarity = torch.tensor([[0.4, 0]]).expand(20, 2), torch.zeros(20)
        validation = Validation(None, labels, predicted, logits, familiarity, None)
        return calibrate(validation, 0.1, most_doubt=0.04).temperature

    assert temperature(mistakes=0) == pytest.approx(0.04, rel=0.1)
    assert temperature(mistakes=8) > 0.5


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


def test_sril_is_suggested_only_where_a_frozen_network_makes_mistakes():
    images, labels = labelled({"a": 60, "b": 60})
    assert "--method sril" not in str(quick_learner().learn(images, labels))
    assert "--method sril" in str(quick_learner().learn(images, ["left", "right"] * 60))
