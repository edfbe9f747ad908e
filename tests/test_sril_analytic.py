"""`sril-analytic`: one trained task, and closed form from then on."""

import pytest
import torch
from support import labelled, quick_learner, same_tensors, tensors

import sril
from sril.networks.cifar_resnet import CifarResNet
from sril.networks.random_features import RandomFeatures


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
    features = RandomFeatures(cell_share=1, cell_threshold=0.25)
    features.centre, features.spread = torch.zeros(1), torch.ones(1)
    features.of_layout, features.of_cell = torch.zeros(4, 0), torch.ones(1, 1)
    cells = torch.tensor([1.0, -1]).repeat(8).view(1, 1, 4, 4)
    assert features(cells).tolist() == [[2 * 0.75 / 2]]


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
