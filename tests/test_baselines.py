"""The rival methods' and the plug-ins' parts against values worked by hand."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from pytest import approx
from support import labelled, quick_learner, same_tensors, tensors
from torch import tensor

from sril.data.images import ImageSet
from sril.methods.plugins import cscct, dde, geodl, mnemonics
from sril.methods.rehearsal import afc, bic, foster, icarl, lucir, podnet
from sril.networks.aggregation import Aggregated
from sril.networks.backbone import as_images
from sril.networks.catalogue import new_backbone
from sril.networks.expansion import expanded
from sril.networks.heads import CosineHead, LinearHead, Network, Output, SigmoidHead
from sril.parts.auxiliary import WithAuxiliaryHead, auxiliary_targets
from sril.parts.heads import align_weights
from sril.parts.increment import Seen
from sril.parts.losses import soft_cross_entropy
from sril.training.objective import Batch
from sril.training.task import Task

STEM = "stem.0.weight"


def task_of(old, new):
    images = ImageSet.of(np.zeros((new, 1, 1, 3), np.uint8), np.arange(old, old + new))
    return Task(images, old, old + new, 1, 0, trainer=None)


def network_with(head, classes):
    torch.manual_seed(0)
    head.grow(classes)
    return Network(new_backbone("resnet8", None, 16), head)


def two_tasks(method, **settings):
    learner = quick_learner(method, **settings)
    learner.learn(*labelled({"a": 8, "b": 8}))
    first = tensors(learner)
    learner.learn(*labelled({"c": 8}))
    return first, tensors(learner), learner.info()["history"][-1]["stages"]


def test_icarl_distils_old_outputs_through_its_targets():
    network = network_with(SigmoidHead(64), 3)
    assert network.head.losses(torch.zeros(2, 128), tensor([0, 2])).tolist() == approx(
        [math.log(2)] * 2
    )
    logits = torch.randn(2, 128, requires_grad=True)
    seen = Seen(
        tensor([0, 2]), Output(logits, None, []), Output(logits.detach(), None, []), None, None
    )
    icarl.SoftTargets(network, deepcopy(network), task_of(2, 1)).losses(seen).sum().backward()
    assert logits.grad[:, :2].abs().max() < 1e-7 < logits.grad[:, 2].abs().min()


def test_distillation_ignores_a_constant_and_the_new_classes():
    teacher = torch.randn(4, 5)
    student = (teacher + tensor([3.0, 3, 3, -7, 9])).requires_grad_()
    soft_cross_entropy(student, teacher, torch.arange(5) < 3).backward()
    assert student.grad.abs().max() < 1e-7


def test_bic_corrects_the_newest_logits_alone():
    network = network_with(LinearHead(64), 3)
    network.head.weight.data[:3, 0], network.head.bias.data[:3] = (
        tensor([2.0, 1, 3]),
        tensor([0, 0, 1.0]),
    )
    correction = bic.BiasCorrection(network, known_classes=2)
    correction.scale.data, correction.shift.data = tensor(0.5), tensor(-1.0)
    assert correction.corrected_head()(torch.eye(64)[:1])[0, :3].tolist() == [2, 1, 1]


def test_bics_second_stage_changes_nothing_else():
    _, slow, stages = two_tasks("bic", correction_lr=1e-3)
    _, fast, _ = two_tasks("bic", correction_lr=0.1)
    changed = {name for name in slow if not torch.equal(slow[name], fast[name])}
    assert changed - {"taught.predicted"} == {"method.corrected.weight", "method.corrected.bias"}
    assert torch.equal(fast["method.corrected.weight"][:2], fast["method.network.head.weight"][:2])
    assert stages[0]["steps"] == 2 * 2, "21 images, less two of each class"


def test_weight_aligning():
    head = LinearHead(2)
    head.grow(3)
    head.weight.data[:3] = tensor([[3.0, 4], [0, 1], [6, 8]])
    align_weights(head, known_classes=2)
    assert head.weight[:3].flatten().tolist() == approx([3, 4, 0, 1, 1.8, 2.4])


def test_lucirs_weight_and_margin():
    method = quick_learner("lucir")._model.method
    method.network.head.grow(60)
    objective = method.increment(task_of(50, 10), method.teacher())
    assert objective.weights.embedding.item() == approx(11.180, abs=1e-3)
    cosines, labels = tensor([[0.6, 0.5, 0.3, 0.0]]), tensor([0])
    assert lucir.ranking_losses(cosines, labels, torch.arange(4) > 0).item() == approx(0.3)
    assert lucir.ranking_losses(cosines, labels, torch.arange(4) == 1).item() == approx(0.4)


@pytest.mark.parametrize("method", ["lucir", "podnet", "afc"])
def test_old_classes_are_frozen_in_the_main_stage(method):
    first, second, _ = two_tasks(method, finetune_epochs=0)
    assert torch.equal(*(state["method.network.head.weight"][:2] for state in (first, second)))


def test_pod_sees_rows_and_columns_only():
    def distance(first, second):
        own = tensor(first, dtype=torch.float32).view(1, 4, 1).requires_grad_()
        found = podnet.pooled_distances(own, tensor(second).view(1, 4, 1))
        assert torch.autograd.grad(found, own)[0].isfinite().all()
        return found.item()

    assert distance([[1, 0], [0, 0]], [[0, 1], [0, 0]]) == approx(1)
    assert distance([[1, 0], [0, 1]], [[0, 1], [1, 0]]) == 0


def test_afc_weighs_channels_by_importance():
    student, teacher = tensor([[[1.0, 1], [0, 2]]]), tensor([[[0.0, 1], [1, 2]]])
    assert afc.weighted_distance([student], [teacher], tensor([1.5, 0.5])).item() == approx(
        1.0607, abs=1e-4
    )
    for state in two_tasks("afc")[:2]:
        stages = state["method.importance"].split([16, 32, 64])
        assert [stage.mean().item() for stage in stages] == approx([1, 1, 1])
        assert stages[0].std() > 0.01


def test_ders_auxiliary_head_and_frozen_backbones():
    targets, labels = auxiliary_targets(task_of(3, 2)), tensor([0, 2, 3, 4])
    assert targets[labels].tolist() == [0, 0, 1, 2]
    objective = WithAuxiliaryHead(expanded(network_with(LinearHead(64), 3), 5), targets)
    objective.network.head.weight.data.zero_(), objective.auxiliary.weight.data.zero_()
    assert objective(Batch(torch.rand(4, 3, 16, 16), labels))["loss"].item() == approx(
        2.7081, abs=1e-4
    )
    first, second, _ = two_tasks("der")
    for name in (STEM, "stem.1.running_mean"):
        frozen, newest = (second[f"method.network.backbone.members.{n}.{name}"] for n in (0, 1))
        assert torch.equal(frozen, first[f"method.network.backbone.{name}"])
        assert not torch.equal(frozen, newest)


def test_fosters_weights_and_losses():
    weights = foster.class_weights(tensor([1, 2]), 0.5, capacity=128)
    assert weights[:3].tolist() == approx([1.2, 0.8, 1])
    start = network_with(LinearHead(64), 1)
    boosted = expanded(start, 2)
    boosted.head.weight.data.zero_()
    boosted.head.bias.data[:2] = tensor([1.2, 0.8])
    signals = foster.Boosting(boosted, start.head, weights)(
        Batch(torch.rand(2, 3, 16, 16), tensor([0, 1]))
    )
    assert signals["classification"].item() == approx(math.log(2))
    loss = foster.compression_loss(tensor([[2 * math.log(3), 0]]), torch.zeros(1, 2), weights[:2])
    assert loss.item() == approx(0.7271, abs=1e-4)


def test_foster_ends_with_one_backbone():
    first, second, stages = two_tasks("foster")
    assert first.keys() == second.keys() and [s["name"] for s in stages] == ["main", "compression"]


def test_the_geodesic_kernel():
    kernel = geodl.geodesic_kernel(
        tensor([[1.0], [0]]).double(), tensor([[1.0], [1]]).double() / 2**0.5
    )
    assert kernel.flatten().tolist() == approx([0.8183, 0.3183, 0.3183, 0.1817], abs=1e-4)
    torch.manual_seed(0)
    start, end = torch.linalg.qr(torch.randn(2, 9, 7).double()).Q
    kernel = geodl.geodesic_kernel(start, end)
    assert kernel.trace().item() == approx(7) and torch.linalg.eigvalsh(kernel).min() > -1e-9
    torch.testing.assert_close(
        geodl.geodesic_kernel(start, start), start @ start.T, atol=1e-5, rtol=0
    )


def test_ddes_colliding_effect():
    own, theirs = tensor([[0.8, 0.2]]).log(), tensor([[[0.3, 0.7], [0.5, 0.5]]]).log()
    assert dde.colliding_losses(own, theirs, tensor([0])).item() == approx(0.5108, abs=1e-4)
    angles = tensor([0.0, 0.1, 0.3, 1.0])
    points, is_new = torch.stack([angles.cos(), angles.sin()], 1), tensor([False, True, True, True])
    assert dde.nearest_new(points, is_new, 2).tolist() == [[1, 2], [2, 3], [1, 3], [2, 1]]


def test_dde_removes_the_drift():
    head = CosineHead(2, scale=4)
    head.grow(2)
    head.weight.data[:2] = torch.eye(2)
    classifier = dde.WithoutDrift(head, tensor([[0.0, 0], [3, 0]]), alpha=0.5, beta=1)
    assert classifier.logits(torch.eye(2)).flatten().tolist() == approx([2, 0, 0, 4])


def test_aanet_starts_as_the_single_network():
    single, images = network_with(LinearHead(64), 2).backbone.eval(), torch.rand(2, 3, 16, 16)
    both = Aggregated(deepcopy(single))
    both.stable_shares.data = tensor([0.1, 0.5, 1])
    torch.testing.assert_close(both(images), single(images))


def test_aanets_stable_kernels_never_change_and_its_shares_stay_in_range():
    first, second, _ = two_tasks("lucir+aanet", mixing_lr=50)
    name = "method.network.backbone.{}".format
    assert torch.equal(second[name("stable.stem.0.frozen.weight")], first[name(f"plastic.{STEM}")])
    assert (second[name("stable.stem.0.scales")] != 1).all()
    shares = second[name("stable_shares")]
    assert (shares != 0.5).all() and torch.equal(shares, shares.clamp(0, 1))


def test_cscct():
    assert cscct.clustering_loss(torch.eye(2), torch.eye(2), tensor([0, 1])).item() == approx(-0.5)
    student, is_new = tensor([[1.0, 0], [1, 0], [0, 1]]), tensor([True, False, False])
    assert cscct.transfer_loss(student, student, is_new) == 0
    teacher = tensor([[0.0, 1], [1, 0], [0, 1]])
    assert cscct.transfer_loss(student, teacher, is_new).item() == approx(math.tanh(0.25), abs=1e-5)
    for one_group in (is_new | True, is_new & False):
        assert cscct.transfer_loss(student, teacher, one_group) == 0


def test_mnemonics_changes_the_pixels_alone_and_only_at_a_rate():
    learners = [quick_learner("replay+mnemonics", pixel_lr=rate) for rate in (0, 1)]
    learners.append(quick_learner("replay"))
    for learner in learners:
        learner.learn(*labelled({"a": 8, "b": 8}))
    still, moved, plain = map(tensors, learners)
    assert same_tensors(
        still, plain | {"method.memory.pixels": plain["method.memory.pixels"].float()}
    )
    changed = {name for name in still if not torch.equal(still[name], moved[name])}
    assert changed == {"method.memory.pixels", "method.nearest_mean.prototypes"}


@pytest.mark.parametrize("loss", ["unrolled", "prototypes"])
def test_a_small_step_on_the_pixels_lowers_the_outer_loss(loss):
    network = network_with(LinearHead(64), 2).eval().requires_grad_(False)
    exemplars = ImageSet.of(labelled({"a": 2, "b": 2})[0], np.repeat([0, 1], 2))
    embeddings = network(as_images(tensor(exemplars.read()))).embedding
    settings = quick_learner("replay+mnemonics", pixel_loss=loss)._model.method.settings
    objective = mnemonics.PixelTraining(network, exemplars, embeddings, np.ones(4, bool), settings)
    real = Batch(as_images(tensor(labelled({"a": 4, "b": 4}, draw=1)[0])), torch.arange(8) // 4)
    before = objective(real)["loss"]
    (gradient,) = torch.autograd.grad(before, objective.shifts)
    objective.shifts.data -= gradient
    assert objective(real)["loss"] < before


def test_cwi_pulls_any_hosts_weights_back():
    stem = f"method.network.backbone.{STEM}"
    first, free, _ = two_tasks("wa")
    _, held, stages = two_tasks("wa+cwi", alpha=0.5, lambda_th=0)
    assert stages[0]["means"]["interpolated"] > 0.5
    assert (held[stem] - first[stem]).norm() < 0.7 * (free[stem] - first[stem]).norm()
