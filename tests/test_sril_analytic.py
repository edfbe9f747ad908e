"""`sril-analytic`: one trained task, and closed form from then on."""

import math

import numpy as np
import pytest
import torch
from support import labelled, quick_learner, same_tensors, tensors
from torch.distributions import MultivariateNormal

import sril
from sril.networks.cifar_resnet import CifarResNet
from sril.networks.classifiers import Quadratic
from sril.networks.random_features import RandomFeatures
from sril.parts.closed_form.gaussians import ClassGaussians
from sril.runtime import Classifier


def after_a_first_task(**changes):
    learner = quick_learner("sril-analytic", **changes)
    learner.learn(*labelled({"a": 8, "b": 8}))
    return learner


def network_of(learner):
    return {name: each for name, each in tensors(learner).items() if ".backbone." in name}


def test_later_tasks_train_nothing_and_store_no_images():
    learner = after_a_first_task()
    before = network_of(learner)
    learner.learn(*labelled({"c": 8}))
    assert same_tensors(before, network_of(learner))
    assert not learner.info()["history"][-1]["stages"] and not learner.info()["stored_images"]
    assert learner.evaluate(*labelled(dict.fromkeys("abc", 6), draw=1)).accuracy == 100


def test_the_size_of_later_tasks_does_not_matter():
    at_once, singly = after_a_first_task(), after_a_first_task()
    at_once.learn(*labelled(dict.fromkeys("cde", 8)))
    for name in "cde":
        singly.learn(*labelled({name: 8}))
    one, other = (tensors(each)["method.statistics.triangle"] for each in (at_once, singly))
    torch.testing.assert_close(one, other, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("share", "by_cell"), [(0, 0), (0.875, 56), (1, 64)])
def test_any_share_of_the_features_may_read_cells(share, by_cell):
    learner = after_a_first_task(random_features=64, cell_share=share, cell_threshold=0)
    learner.save("model")
    stored = sril.load("model")
    widths = [tensors(stored)[f"method.features.of_{each}"].shape[1] for each in ("cell", "layout")]
    assert widths == [by_cell, 64 - by_cell]
    assert stored.evaluate(*labelled({"a": 6, "b": 6}, draw=1)).accuracy == 100


def test_a_cell_feature_is_the_mean_excess_over_the_threshold():
    features = RandomFeatures(cell_share=1, cell_threshold=0.25, patch_share=0)
    features.centre, features.spread = torch.zeros(1), torch.ones(1)
    features.of_layout, features.of_cell = torch.zeros(4, 0), torch.ones(1, 1)
    cells = torch.tensor([1.0, -1]).repeat(8).view(1, 1, 4, 4)
    assert features(cells).tolist() == [[2 * 0.75 / 2]]


def test_a_patch_feature_is_the_mean_excess_over_the_nine_patches():
    features = RandomFeatures(cell_share=0, cell_threshold=0.25, patch_share=0.5)
    features.centre, features.spread = torch.zeros(1), torch.ones(1)
    features.of_layout, features.of_cell = torch.eye(4)[:, [0, 0]], torch.zeros(1, 0)
    cells = torch.zeros(1, 1, 4, 4)
    cells[0, 0, 1, 1] = 3  # The first corner of one patch, in the first quadrant.
    assert features(cells)[0].tolist() == pytest.approx([1, 2 * 0.75 / 9])


def test_the_quadratic_logits_are_gaussian_log_likelihoods():
    random = torch.Generator().manual_seed(0)
    means, roots, rows = (
        torch.randn(*size, generator=random) for size in ((3, 4), (3, 4, 9), (5, 4))
    )
    covariances, directions = roots @ roots.mT, torch.nn.functional.normalize(rows)
    expected = MultivariateNormal(means, covariances).log_prob(directions[:, None])
    constant = 4 / 2 * math.log(2 * math.pi)
    torch.testing.assert_close(Quadratic(means, covariances).logits(rows) - constant, expected)


def test_a_small_class_takes_the_covariance_of_all_classes():
    gaussians = ClassGaussians(1)
    gaussians.add(torch.tensor([[-3.0], [3], [7]]), np.array([0, 0, 1]), classes=2)
    shared = 1.01 * 18 / 3
    expected = [(18 + 2 * shared) / 4, 2 * shared / 3]
    assert gaussians.covariances(prior_rows=2).flatten().tolist() == pytest.approx(expected)


def test_half_precision_keeps_fewer_bytes_and_gives_the_same_scores():
    photos, scores, sizes = labelled(dict.fromkeys("abc", 4), draw=1)[0], [], []
    for half in (False, True):
        learner = after_a_first_task(patch_share=0.5, quadratic_share=0.08, half_precision=half)
        learner.learn(*labelled({"a": 3, "c": 8}, draw=2))
        kept = tensors(learner)
        names = ("features.of_cell", "features.of_layout", "gaussians.factors")
        sizes.append(sum(kept[f"method.{name}"].nbytes for name in names))
        scores.append([each.score for each in learner.predict(photos)])
    assert sizes[0] == 2 * sizes[1]
    assert scores[1] == pytest.approx(scores[0], abs=0.005)


@pytest.mark.parametrize("half", [False, True])
def test_patches_and_the_quadratic_term_are_stored_forgotten_and_exported(half):
    learner = after_a_first_task(patch_share=0.5, quadratic_share=0.03, half_precision=half)
    learner.learn(*labelled({"c": 8, "d": 1}))
    learner.save("model")
    stored, (photos, names) = sril.load("model"), labelled(dict.fromkeys("bcd", 4), draw=1)
    stored.forget(["a"])
    assert len(tensors(stored)["method.gaussians.means"]) == 3
    stored.export("model.onnx")
    for model in (stored, Classifier("model.onnx")):
        assert [each.label for each in model.predict(photos)] == list(names)


@pytest.mark.parametrize(("size", "side"), [(None, 12), (10, 10)])
def test_only_training_sees_windows(size, side, monkeypatch):
    seen, features = set(), CifarResNet.features
    monkeypatch.setattr(
        CifarResNet,
        "features",
        lambda self, x: seen.add((self.training, x.shape[-1])) or features(self, x),
    )
    after_a_first_task(crop="window", training_size=size)
    assert seen == {(True, side), (False, 16)}
