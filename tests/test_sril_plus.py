"""SRIL+: its statistics, and what it trains."""

import pytest
import torch
from support import labelled, quick_learner, tensors

from sril.experiments.recipe import load_recipe
from sril.networks.catalogue import new_backbone
from sril.networks.random_features import Cells
from sril.parts.closed_form.class_statistics import ClassStatistics
from sril.parts.closed_form.triangle import unpacked


def statistics_of(rows, labels, parts=1):
    statistics = ClassStatistics(rows.shape[1])
    statistics.grow(int(labels.max()) + 1)
    for part in zip(rows.chunk(parts), labels.chunk(parts), strict=True):
        statistics.add(*part)
    return statistics


def blobs(count, classes=4):
    random, labels = torch.manual_seed(0), torch.arange(count) % classes
    centres = 2 * torch.randn(classes, 6, generator=random)
    return 5 + centres[labels] + torch.randn(count, 6, generator=random), labels


def test_statistics_by_hand():
    rows, labels = torch.tensor([[0.0, 0], [2, 2], [5, 1]]), torch.tensor([0, 0, 1])
    statistics = statistics_of(rows, labels, parts=3)
    assert statistics.counts.tolist() == [2, 1]
    assert statistics.means.tolist() == [[1, 1], [5, 1]]
    torch.testing.assert_close(unpacked(statistics.triangle), torch.full((2, 2), 2.0))


def test_at_its_mean_a_class_lies_scale_above_the_average_logit():
    statistics = statistics_of(*blobs(50))
    logits = statistics.discriminant(scale=5).logits(statistics.means)
    assert float(logits.diagonal().mean() - logits.mean()) == pytest.approx(5, rel=1e-4)


@pytest.mark.parametrize("large", [4, 100])
def test_a_small_class_is_not_lost_beside_large_ones(large):
    random = torch.manual_seed(0)
    centres = 0.4 * torch.randn(8, 256, generator=random)

    def photos(counts):
        labels = torch.arange(8).repeat_interleave(torch.tensor(counts))
        return centres[labels] + torch.randn(len(labels), 256, generator=random), labels

    classifier = statistics_of(*photos([large] * 4 + [1] * 4)).discriminant(scale=5)
    rows, labels = photos([100] * 8)
    of_large, of_small = (classifier.labels(rows) == labels).float().view(2, -1).mean(1)
    assert of_large > 0.7 and of_small > 0.7


@pytest.mark.parametrize("parts", [2, 7, 50])
def test_statistics_do_not_depend_on_how_rows_arrive(parts):
    at_once, in_parts = (statistics_of(*blobs(50), count).state_dict() for count in (1, parts))
    torch.testing.assert_close(in_parts, at_once, atol=1e-4, rtol=1e-4)


def test_statistics_follow_a_drift_that_is_seen_on_other_classes_alone(monkeypatch):
    monkeypatch.setattr("sril.parts.closed_form.class_statistics._DRIFT_PENALTY", 1e-5)
    rows, labels = blobs(4000)
    moved = rows @ (torch.eye(6) + 0.3 * torch.randn(6, 6)) - 1 + 0.5 * torch.randn(4000, 6)
    carried, exact, seen = statistics_of(rows, labels), statistics_of(moved, labels), labels >= 2
    carried.carry(zip(rows[seen].chunk(3), moved[seen].chunk(3), strict=True))
    torch.testing.assert_close(carried.means, exact.means, atol=0.2, rtol=0)
    torch.testing.assert_close(carried.triangle / 4000, exact.triangle / 4000, atol=0.08, rtol=0)


def changed_by_a_second_task(method):
    learner = quick_learner(method, backbone="resnet20")
    learner.learn(*labelled({"a": 8, "b": 8}))
    before = tensors(learner)
    learner.learn(*labelled({"c": 8}))
    after = tensors(learner)
    names = (n for n in before if ".backbone." in n and not torch.equal(before[n], after[n]))
    old_means = (state["method.statistics.means"][:2] for state in (before, after))
    return {int(name.split(".")[4]) for name in names}, not torch.equal(*old_means)


def test_later_tasks_train_the_last_stage_and_move_the_old_classes_with_it():
    assert changed_by_a_second_task("sril-plus") == ({6, 7, 8}, True)
    assert changed_by_a_second_task("sril-frozen") == (set(), False)


def test_the_frozen_variant_takes_a_recipes_settings_for_sril_plus():
    plus, frozen = (
        load_recipe("cifar100-quick").resolve(name, {})[1] for name in ("sril-plus", "sril-frozen")
    )
    assert dict(frozen) == dict(plus) and frozen.epochs == 4


def test_forgetting_removes_a_class_from_the_statistics():
    learner = quick_learner("sril-plus")
    learner.learn(*labelled({"a": 8, "b": 8, "c": 8}))
    means = tensors(learner)["method.statistics.means"]
    learner.forget("b")
    assert torch.equal(tensors(learner)["method.statistics.means"], means[[0, 2]])
    assert learner.evaluate(*labelled({"a": 5, "c": 5}, draw=1)).accuracy == 100


@pytest.mark.parametrize(
    "backbone, side", [("convnet3", 8), ("resnet18-podnet", 56), ("resnet8", 32)]
)
def test_maps_of_any_size_give_one_grid(backbone, side):
    network = new_backbone(backbone, None, side).eval()
    images = torch.rand(2, 3, side, side)
    pooled = [torch.nn.functional.adaptive_avg_pool2d(m, 4) for m in network(images).maps[-3:]]
    torch.testing.assert_close(Cells(network)(images), torch.cat(pooled, 1).flatten(1))
