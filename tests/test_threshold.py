"""`accepted` answers are right as often as was asked."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import TINY, labelled, pictures, quick_learner, write_photos

import sril
from sril.learner.acceptance import NOTHING_ACCEPTED, Evidence, least_accepted_score


def test_the_precision_holds_with_95_per_cent_confidence():
    """Scores are uniform on 0.5 to 1 and calibrated, so those above s average (1 + s) / 2."""
    random, least_scores = np.random.default_rng(0), []
    for _ in range(200):
        scores = random.uniform(0.5, 1, 1500)
        evidence = Evidence(scores, random.random(1500) < scores, np.ones(1500))
        least_scores.append(least_accepted_score(evidence, 0.85)[0])
    assert np.mean(np.array(least_scores) < 0.7) <= 0.05
    assert np.median(least_scores) < 0.78


@pytest.mark.parametrize(("photos", "weight", "reached"), [(120, 1, True), (120, 1 / 3, False)])
def test_flawless_photos_show_only_so_much(photos, weight, reached):
    evidence = Evidence(np.linspace(0.6, 1, photos), np.ones(photos, bool), np.full(photos, weight))
    least_score, best = least_accepted_score(evidence, 0.95)
    assert best == pytest.approx(100 * (0.05 / 3) ** (1 / (0.8 * photos * weight)), abs=0.05)
    assert least_score == pytest.approx(0.6 if reached else NOTHING_ACCEPTED)


def test_a_threshold_is_set_refused_undone_and_removed(command):
    command("learn", "shop", write_photos(Path("photos"), {"cat": 40, "dog": 40}), *TINY)
    new = write_photos(Path("new"), {"cat": 40, "dog": 40, "ant": 3}, draw=1)

    def accepted(name):
        return json.loads(command("predict", "shop", new / name / "1-0.png", "--json")[1]).get(
            "accepted"
        )

    code, _, err = command("threshold", "shop", "--precision", "90")
    assert code == 1 and "out of reach" in err and accepted("cat") is None
    assert "per cent" in command("threshold", "shop", "--precision", "0.9")[2]
    assert "not taught" in command("threshold", "shop", "--precision", "90", "photos")[2]
    assert "from 80 new photos" in command("threshold", "shop", "--precision", "90", new)[1]
    assert (accepted("cat"), accepted("ant")) == (True, False)
    assert command("predict", "shop", new / "cat/1-0.png", "--csv")[1].endswith(",true\n")
    assert "Threshold: 90% precision" in command("info", "shop")[1]
    command("threshold", "shop", "--precision", "0")
    assert accepted("cat") is None and not sril.load("shop").info()["threshold_photos"]
    command("undo", "shop")
    assert accepted("cat")


@pytest.mark.parametrize("method", ["discriminant", "replay"])
def test_it_is_refitted_at_each_update(method):
    learner = quick_learner(method)
    learner.learn(*labelled({"cat": 20, "dog": 20}))
    assert learner.threshold(88, write_photos(Path("new"), {"cat": 40, "dog": 40}, 1)).accepted > 70
    learner.save("model")
    learner = sril.load("model")
    if method == "discriminant":
        shutil.rmtree("new")
    verdict = learner.learn(pictures("cat", 40, draw=2), ["kitten"] * 40)
    assert verdict.threshold["new_photos"] == 80 and verdict.threshold["accepted"] < 60
    assert "Threshold" in str(verdict)
    assert sum(each.accepted for each in learner.predict(pictures("cat", 20, draw=3))) < 5
    learner.merge("kitten", "cat")
    assert learner.info()["threshold"]["accepted"] > 70
    learner.forget("dog")
    assert learner.info()["threshold_photos"] == 40


def test_it_travels_in_the_export_and_paths_do_not():
    from sril.runtime import Classifier

    learner = quick_learner()
    learner.learn(write_photos(Path("private-place"), {"cat": 40, "dog": 40}))
    learner.threshold(80)
    learner.export("shop.onnx")
    photos = labelled({"cat": 3, "ant": 3}, draw=1)[0]
    expected = [each.accepted for each in learner.predict(photos)]
    assert [each.accepted for each in Classifier("shop.onnx").predict(photos)] == expected
    assert set(expected) == {True, False} and b"private-place" not in Path("shop.onnx").read_bytes()
