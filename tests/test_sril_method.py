"""SRIL's parts against values worked by hand."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from pytest import approx
from support import labelled, pictures, quick_learner, same_tensors, tensors
from torch.nn import functional as F

import sril
from sril.data.images import ImageSet
from sril.methods.rehearsal.sril import SrilSettings, agreement_masks, distillation_loss
from sril.networks.backbone import as_images
from sril.networks.catalogue import new_backbone
from sril.networks.heads import (
    LocalSimilarityHead,
    printed_lsc_losses,
    released_lsc_losses,
)
from sril.parts.imprinting import imprint, k_means_centres
from sril.parts.increment import adaptive_factor
from sril.parts.losses import channel_distances
from sril.parts.memory import herding_order
from sril.training.objective import Batch
from sril.training.task import Task


def second_task(**settings):
    """An objective with classes 0-1 old and 2 new, and a batch of all three."""
    torch.manual_seed(0)
    method = quick_learner("sril", proxies=2, **settings)._model.method
    network = method.network
    for block in network.backbone.blocks:
        block.norm2.weight.data.fill_(0.5)
    network.head.grow(2)
    teacher = deepcopy(network)
    network.head.grow(3)
    pixels, _ = labelled({"a": 3, "b": 3, "c": 4})
    labels = np.repeat([0, 1, 2], [3, 3, 4])
    task = Task(ImageSet.of(pixels[6:], labels[6:]), 2, 3, 1, 0, trainer=None)
    objective = method.increment(task, teacher)
    return objective, Batch(as_images(torch.tensor(pixels)), torch.tensor(labels))


def test_released_lsc_loss():
    logits = torch.tensor([[0.0, 2, 1], [0, 2, 1]])
    assert released_lsc_losses(logits, torch.tensor([0, 1])).tolist() == approx(
        [2.8620, 0.4076], abs=1e-4
    )


def test_printed_lsc_loss_has_a_margin_and_a_hinge():
    logits = torch.tensor([[0.0, 2, 1], [0, 9, 1]])
    expected = [math.log(math.e**2 + math.e) + 0.6, 0]
    assert printed_lsc_losses(logits, torch.tensor([0, 1]), 0.6).tolist() == approx(expected)


def test_local_similarity_weighs_proxies_by_softmax():
    head = LocalSimilarityHead(2, proxies=2, scale=3)
    head.grow(1)
    head.weight.data[0] = torch.tensor([[5.0, 0], [0, 2]])
    logits = head(torch.tensor([[7.0, 0]]))
    assert logits[0, 0].item() == approx(3 * -2 / (1 + math.e**2))
    assert logits.softmax(1)[0, 0] == 1, "padding takes no probability"


def test_the_head_keeps_its_rows_when_its_capacity_doubles():
    head = LocalSimilarityHead(4, proxies=2)
    head.grow(100)
    rows = head.weight[:100].clone()
    head.grow(129)
    assert len(head.weight) == 256 and torch.equal(head.weight[:100], rows)


def test_resnet32_is_the_papers():
    backbone = new_backbone("resnet32", None, None)
    embedding, maps = backbone(torch.rand(2, 3, 32, 32))
    assert [m.shape[1:3] for m in maps] == [(16, 32), (32, 16), (64, 8), (64, 8)]
    assert sum(p.numel() for p in backbone.parameters()) == 463_504
    assert torch.allclose(embedding, maps[-1].mean((2, 3)), atol=1e-6)


def test_herding():
    assert herding_order(torch.tensor([[1, 0], [0, 1], [0.6, 0.8]]), 3).tolist() == [2, 0, 1]
    assert sorted(herding_order(torch.ones(12, 4), 5)) == [0, 1, 2, 3, 4]


def test_gfd_and_sfd():
    new, old = [torch.tensor([0.2, 0.4])], [torch.tensor([0.6, 0.8])]
    assert distillation_loss(new, old, [torch.tensor([1.0, 0])]).item() == approx(0.5)
    assert distillation_loss(new, old, None).item() == approx(1.0)


@pytest.mark.parametrize("kind", ["norm", "squared_activations", "literal"])
def test_distances_are_between_unit_maps(kind):
    torch.manual_seed(0)
    student, teacher = torch.randn(2, 3, 20, 5)
    power = 2 if kind == "squared_activations" else 1
    own, other = (torch.nn.functional.normalize(m**power, dim=1) for m in (student, teacher))
    expected = (own - other).norm(dim=1) ** (2 if kind == "literal" else 1)
    assert torch.allclose(channel_distances(student, teacher, kind), expected, atol=1e-5)


def test_a_student_equal_to_its_teacher_costs_nothing():
    maps = torch.randn(4, 30, 6) * torch.tensor([1, 1, 1, 100, 0.01, 0])
    student = maps.clone().requires_grad_()
    distance = channel_distances(student, maps).sum()
    distance.backward()
    assert distance == 0 and student.grad.isfinite().all()


def test_the_mask_is_on_where_the_gradients_agree():
    feature_map = torch.ones(1, 2, 3, requires_grad=True)
    classification = (feature_map * torch.tensor([1.0, -1, 0])).sum()
    (mask,) = agreement_masks(classification, [feature_map.sum((0, 1))], [feature_map], lambda m: m)
    assert mask.tolist() == [1, 0, 1] and not mask.requires_grad


@pytest.mark.parametrize("order", ["update", "forward"])
def test_the_mask_leaves_gradients_and_batch_norm_alone(order):
    masked, batch = second_task(interpolate_before=order, alpha=1)
    plain, _ = second_task(distillation="none")
    assert 0 < masked(batch)["mask_on"] < 1
    plain(batch)
    assert all(parameter.grad is None for parameter in masked.parameters())
    assert same_tensors(masked.network.state_dict(), plain.network.state_dict())


def test_threshold_and_weight():
    settings = SrilSettings(max_delta=None)
    assert settings.delta(60, 10) == approx(0.16667, abs=1e-5)
    assert settings.delta(51, 1) == approx(0.00196, abs=1e-5)
    ten_of_sixty = Task(ImageSet.of(np.zeros((10, 1, 1, 3)), np.arange(10)), 50, 60, 1, 0, None)
    assert settings.lambda_gfd * adaptive_factor(ten_of_sixty) == approx(4.899, abs=1e-3)
    assert settings.delta(600, 100) > 1 > SrilSettings().delta(600, 100)


@torch.no_grad()
def test_interpolation_pulls_shared_weights_and_no_new_proxies():
    objective, _ = second_task(alpha=0.75)
    for parameter in objective.network.parameters():
        parameter += 1
    proxies = objective.network.head.weight.clone()
    objective.before_update({"interpolated": torch.tensor(1.0)})
    objective.before_update({"interpolated": torch.tensor(0.0)})
    assert objective.network.head.scale.item() == approx(1.75)
    assert torch.allclose(objective.network.backbone.stem[1].bias, torch.tensor(0.75))
    assert torch.equal(objective.network.head.weight[2:], proxies[2:])


def test_interpolation_needs_old_samples():
    objective, batch = second_task(lambda_th=0, distillation="sfd")
    assert objective(batch)["interpolated"] == 1, "the new class takes some old confidence"
    signals = objective(Batch(batch.images[6:], batch.labels[6:]))
    assert signals["interpolated"] == 0 and signals["loss"].isfinite()


def two_tasks(**settings):
    learner = quick_learner("sril", **settings)
    learner.learn(*labelled({"a": 8, "b": 8}))
    first = tensors(learner)
    learner.learn(*labelled({"c": 8}))
    return first, tensors(learner)


def test_alpha_of_one_is_no_interpolation():
    without = two_tasks(interpolation=False)[1]
    assert same_tensors(two_tasks(alpha=1, lambda_th=0)[1], without)
    assert not same_tensors(two_tasks(alpha=0.9, lambda_th=0)[1], without)


def test_old_proxies_move_only_in_balanced_fine_tuning():
    proxies, stem = "method.network.head.weight", "method.network.backbone.stem.0.weight"
    first, unbalanced = two_tasks(finetune_epochs=0)
    assert torch.equal(first[proxies][:2], unbalanced[proxies][:2])
    balanced = two_tasks(finetune_epochs=1)[1]
    assert not torch.equal(first[proxies][:2], balanced[proxies][:2])
    assert torch.equal(balanced[stem], unbalanced[stem])


def test_each_row_of_the_ablation_trains_differently():
    rows = [("none", False), ("sfd", False), ("gfd", False), ("sfd", True), ("gfd", True)]
    stem = "method.network.backbone.stem.0.weight"
    sums = {
        two_tasks(distillation=kind, interpolation=on, lambda_th=0)[1][stem].sum().item()
        for kind, on in rows
    }
    assert len(sums) == len(rows)


def test_k_means_imprints_a_proxy_on_each_cluster_at_the_old_length():
    network = quick_learner("sril", proxies=2)._model.method.network
    network.head.grow(2)
    network.head.weight.data[0] = 3 * torch.eye(2, 64)
    # Lengths do not count: the two clusters are directions.
    embeddings = F.pad(torch.tensor([[4.0, 3], [40, -30], [-6, 8], [-3, 4]]), (0, 62))
    task = Task(ImageSet.of(np.zeros((4, 1, 1, 3)), np.ones(4)), 1, 2, 1, 0, None)
    task.embed = lambda *_: embeddings
    imprint(network, task, k_means_centres)
    proxies = sorted(network.head.weight[1, :, :2].tolist())
    assert proxies == [approx([-1.8, 2.4], abs=1e-5), approx([2.4, 0], abs=1e-5)]
    assert torch.equal(network.head.weight[0], 3 * torch.eye(2, 64))
    repeated = k_means_centres(torch.tensor([[0.0, 2], [0, 5]]), torch.Size([3, 2]))
    assert repeated.flatten().tolist() == approx([0, 1] * 3)


def test_nme_is_the_cosine_to_the_mean_direction_of_exemplars_and_their_mirrors():
    method = quick_learner("sril", classifier="nme")._model.method
    method.memory.store(ImageSet.of(pictures("a", 3), np.array([0, 0, 1])))
    plain, mirrored = [[9.0, 0], [0, 2], [-3, 4]], [[1.0, 0], [5, 0], [-3, -4]]
    views = iter(F.pad(torch.tensor([plain, mirrored]), (0, 62)))
    task = Task(method.memory.images, 0, 2, 0, 0, None)
    task.embed = lambda *_: next(views)
    method.fit_to_exemplars(task)
    logits = method.classifiers()["nme"].logits(7 * torch.eye(2, 64))
    assert logits.flatten().tolist() == approx([3 / 10**0.5, -1, 1 / 10**0.5, 0], abs=1e-5)


def test_sril_beats_replay_with_the_same_head_schedule_and_memory():
    """On digits, with two exemplars a class. Four seeds gave leads of at least 49 and 5 points."""
    shared = {"epochs": 6, "memory": 2, "tasks": 3, "head": "lsc", "decay": "cosine"}
    own, replay = (
        sril.run("digits", method, device="cpu", precision="float32", **shared)["last_accuracy"]
        for method in ("sril", "replay")
    )
    assert own["cnn"] > replay["cnn"] + 20 and own["nme"] > replay["nme"]
