"""The default head and the ridge solver, on made-up embeddings whose truth is known."""

import numpy as np
import pytest
import torch
from support import labelled, quick_learner, tensors

import sril
from sril.methods.frozen import discriminant as default_head
from sril.networks.classifiers import NearestMean
from sril.parts.closed_form.covariance import FactoredScatter, Moments
from sril.parts.closed_form.discriminant import fit_discriminant
from sril.parts.closed_form.ridge import Ridge
from sril.parts.closed_form.samples import Samples

UNEVEN = [15, 15, 15, 15, 15, 3, 2, 1] * 3


class World:
    """Gaussian classes in many dimensions, with a few directions of strong shared noise."""

    def __init__(self, classes, width=400):
        torch.manual_seed(0)
        self.means, self.nuisance = 0.5 * torch.randn(classes, width), torch.randn(8, width)

    def draw(self, sizes):
        labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        noise = torch.randn(len(labels), self.means.shape[1])
        return self.means[labels] + noise + 0.4 * torch.randn(
            len(labels), 8
        ) @ self.nuisance, labels

    def samples(self, sizes):
        return Samples.of(*self.draw(sizes), len(sizes))


def by_class(flags, labels):
    return (
        torch.zeros(int(labels.max()) + 1).index_add_(0, labels, flags.float()) / labels.bincount()
    )


@pytest.mark.parametrize("width", [150, 600], ids=["many photos", "few photos"])
def test_no_class_is_lost_for_being_small(width):
    world, one_photo = World(len(UNEVEN), width), torch.tensor(UNEVEN) == 1
    samples, (new, labels) = world.samples(UNEVEN), world.draw([40] * len(UNEVEN))
    ours, nearest_mean = (
        by_class(head.labels(new) == labels, labels)
        for head in (fit_discriminant(samples), NearestMean(samples.class_means()))
    )
    assert ours.mean() > nearest_mean.mean() and ours[one_photo].mean() > 0.45
    assert ours[one_photo].mean() > nearest_mean[one_photo].mean()


def test_with_one_photo_a_class_the_final_embedding_outweighs_noisy_early_layers():
    world, one_each = World(10), [1] * 10
    world.means[:, :-40], world.nuisance = 0, 0 * world.nuisance
    world.means[:, -40:] *= 2
    (features, taught), (new, labels) = world.draw(one_each), world.draw([40] * 10)
    plain, informed = (
        (fit_discriminant(Samples.of(features, taught, 10, width)).labels(new) == labels).float()
        for width in (0, 40)
    )
    assert informed.mean() > plain.mean() + 0.2


def test_a_class_between_two_others_is_found():
    """Such as a ripe fruit, between green and rotten. A plain cosine from the centre loses it."""
    world = World(3, width=50)
    world.means = torch.tensor([[-1.0], [0], [1]]) * torch.ones(50)
    head, (new, labels) = fit_discriminant(world.samples([60] * 3)), world.draw([100] * 3)
    assert by_class(head.labels(new) == labels, labels).min() > 0.85


def test_small_classes_seem_no_less_familiar_than_a_large_one():
    sizes = [560] + [6] * 19
    world = World(len(sizes))
    head, (new, labels) = fit_discriminant(world.samples(sizes)), world.draw([100] * len(sizes))
    familiarity = head(new)[1]
    alarms = by_class(familiarity < familiarity.quantile(0.05), labels)
    assert alarms[0] < 0.2 and alarms[1:].mean() < 0.06


@pytest.mark.parametrize("left_out", [5, 60], ids=["by Woodbury", "by refactoring"])
def test_leaving_photos_out_equals_fitting_without_them(left_out):
    features, labels = World(4, width=40).draw([50] * 4)
    held = torch.zeros(200, dtype=torch.bool).index_fill_(0, torch.randperm(200)[:left_out], True)
    moments, rows = Moments.empty(4, 40).added(features, labels)
    expected, kept_rows = Moments.empty(4, 40).added(features[~held], labels[~held])
    remaining, lost_rows = moments.added(features[held], labels[held], sign=-1)
    torch.testing.assert_close(remaining.means, expected.means)
    factored = FactoredScatter.of(rows.T @ rows, moments.freedom, None)
    covariance = (kept_rows.T @ kept_rows + factored.penalty * torch.eye(40)) / factored.unit
    solved = factored.whitening(without=lost_rows).solve(expected.means)
    torch.testing.assert_close(solved @ covariance, expected.means, atol=2e-3, rtol=0)


def test_running_totals_give_the_head_of_one_fit(monkeypatch):
    monkeypatch.setattr(default_head, "_MOST_PHOTOS_UNSUMMED", 20)
    batches = [({"a": 30, "b": 30}, 0), ({"a": 5, "c": 3}, 1), ({"b": 20}, 2), ({"c": 4}, 3)]
    stepwise, at_once = (quick_learner(features="final") for _ in range(2))
    for counts, draw in batches:
        stepwise.learn(*labelled(counts, draw))
        stepwise.save("model")
        stepwise = sril.load("model")
    images, names = zip(*(labelled(*batch) for batch in batches), strict=True)
    at_once.learn(np.concatenate(images), [name for each in names for name in each])
    assert tensors(stepwise)["method.archive.totals.counts"].sum() == 88
    new = labelled({"a": 5, "b": 5, "c": 5}, draw=9)[0]
    for first, second in zip(stepwise.predict(new), at_once.predict(new), strict=True):
        assert first.label == second.label
        assert first.familiarity == pytest.approx(second.familiarity, rel=1e-2)


@pytest.mark.parametrize("count", [9, 30])
def test_ridge_through_either_gram_matrix_is_the_plain_solution(count):
    torch.manual_seed(0)
    rows, labels = torch.randn(count, 12).double(), torch.arange(count) % 3
    held = np.arange(count) < 2
    kept, targets = rows[~held], torch.nn.functional.one_hot(labels[~held]).double()
    expected = torch.linalg.solve(kept.T @ kept + 0.5 * torch.eye(12), kept.T @ targets)
    torch.testing.assert_close(Ridge(rows.__getitem__, labels, 3, 12).without(held)(0.5), expected)
