"""The methods on a pretrained ViT, on small ViTs with random weights."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from support import ON_A_VIT, labelled, quick_learner, reopened, tensors
from torch.nn import functional as F

import sril
from sril.experiments.recipe import load_recipe
from sril.methods.frozen.fecam import class_metric
from sril.methods.pretrained.coda_prompt import CodaPromptSettings, Components
from sril.methods.pretrained.ease import SubspaceMeans, WeightedCosines
from sril.methods.pretrained.inflora import ProtectedInputs
from sril.methods.pretrained.l2p import L2pSettings, PromptPool
from sril.methods.pretrained.slca import DatedGaussians
from sril.networks.backbone import BackboneSpec
from sril.networks.catalogue import new_backbone
from sril.networks.classifiers import Mahalanobis
from sril.networks.heads import LinearHead
from sril.networks.steering import Steered, Steering
from sril.networks.timm_backbone import TimmBackbone
from sril.parts.pretrained.alignment import NormalisedLogits, head_alone
from sril.parts.pretrained.local import LocalCrossEntropy
from sril.training.objective import Batch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def timm_vit(**options):
    spec = BackboneSpec(architecture="test_vit", image_size=32, mean=(0.5,) * 3, std=(0.3,) * 3)
    return TimmBackbone(spec, timm.create_model("test_vit", num_classes=0, img_size=32, **options))


def head_of(weights):
    head = LinearHead(weights.shape[1])
    head.grow(len(weights))
    head.weight.data[: len(weights)] = weights
    return head


@pytest.mark.parametrize(
    "options",
    [None, {}, {"pre_norm": True, "qkv_bias": False}, {"init_values": 0.3, "reg_tokens": 2}],
)
def test_the_steered_pass_is_the_vits_own(options):
    vit = new_backbone("vit3", None, 32) if options is None else timm_vit(**options)
    images = torch.rand(3, 3, 32, 32)
    assert vit.is_plain_vit
    torch.testing.assert_close(Steered(vit, Steering())(images).embedding, vit(images).embedding)


def test_other_backbones_are_refused():
    assert not timm_vit(qk_norm=True).is_plain_vit
    assert not timm_vit(global_pool="avg").is_plain_vit
    with pytest.raises(sril.SrilError, match=r"needs a plain ViT.*resnet8 is none"):
        quick_learner("l2p", "resnet8")


@pytest.mark.parametrize("method", [*ON_A_VIT, "fecam"])
def test_an_image_scores_the_same_alone_and_in_any_batch(method):
    learner = quick_learner(method, "vit3")
    base = {n: t.clone() for n, t in tensors(learner).items() if n.startswith("method.backbone.")}
    for names in ("ab", "cd"):
        learner.learn(*labelled(dict.fromkeys(names, 4)))
    learner.save("model")
    images = labelled(dict.fromkeys("abcd", 2), draw=1)[0]
    together = reopened("model").predict(images)
    for image, expected in zip(images, together, strict=True):
        assert dict(learner.predict([image])[0].top) == pytest.approx(dict(expected.top), abs=1e-4)
    after = tensors(learner)
    assert all(after[name].equal(weight) for name, weight in base.items()) == (method != "slca")


def test_local_cross_entropy_leaves_the_other_classes_out():
    vit, head = new_backbone("vit3", None, 8), head_of(torch.zeros(3, 32))
    head.bias.data[:3] = torch.tensor([50, 0, math.log(3)])
    task = SimpleNamespace(taught_classes=np.array([1, 2]))
    objective = LocalCrossEntropy(Steered(vit, Steering()), head, task)
    loss = objective(Batch(torch.rand(1, 3, 8, 8), torch.tensor([1])))["loss"]
    assert loss.item() == pytest.approx(math.log(4))


@pytest.mark.parametrize(
    ("method", "earlier"),
    [
        ("coda-prompt", {"steering.prefixes": np.s_[:, :2], "steering.keys": np.s_[:, :2]}),
        ("inflora", {"steering.up": np.s_[..., :10]}),
        ("dualprompt", {"steering.prefixes": 0, "steering.keys": 0}),
        ("slca", {"head.bias": np.s_[:2]}),
    ],
)
def test_a_task_leaves_what_earlier_ones_trained(method, earlier):
    learner = quick_learner(method, weight_decay=0.1)
    learner.learn(*labelled({"a": 4, "b": 4}))
    before = tensors(learner)
    learner.learn(*labelled({"c": 4, "d": 4}))
    after = tensors(learner)
    for name, part in (earlier | {"head.weight": np.s_[:2]}).items():
        old, new = before[f"method.{name}"], after[f"method.{name}"]
        assert old[part].any() and old[part].equal(new[part]) and not old.equal(new)


@pytest.mark.parametrize("method", ["coda-prompt", "inflora"])
def test_a_method_sized_in_advance_refuses_one_task_more(method):
    learner = quick_learner(method, planned_tasks=1)
    learner.learn(*labelled({"a": 2, "b": 2}))
    with pytest.raises(sril.SrilError, match=r"sized in advance for 1 task.*planned_tasks"):
        learner.learn(*labelled({"c": 2, "d": 2}))
    assert learner.classes == ["a", "b"]


def test_a_run_of_too_many_tasks_is_refused_before_it_starts():
    with pytest.raises(sril.SrilError, match="sized in advance for 2 tasks"):
        sril.run("digits", "inflora", out="run", backbone="vit3", planned_tasks=2)
    assert not Path("run/model").exists()


def test_recipes_give_the_papers_schedules_and_the_task_count():
    def schedule(recipe, method):
        chosen = load_recipe(recipe).resolve(method, {})[1]
        return chosen.epochs, chosen.lr, chosen.batch_size, chosen.weight_decay

    assert schedule("cifar100-vit-10tasks", "aper") == (20, 0.01, 48, 5e-4)
    assert schedule("cifar100-vit-10tasks", "l2p") == (5, 0.001875, 16, 0)
    assert schedule("imagenet-r-vit-10tasks", "ease") == (20, 0.05, 16, 5e-3)
    assert load_recipe("cub200-vit-20tasks").resolve("inflora", {})[1].planned_tasks == 20


def test_the_verdict_leaves_out_the_photos_that_adapters_trained_on():
    learner = quick_learner("aper", holdout=2)
    learner.learn(*labelled({"a": 10, "b": 10}))
    learner.learn(*labelled({"c": 10}))
    state = tensors(learner)
    measured = state["taught.labels"][state["taught.predicted"] >= 0]
    assert measured.bincount().tolist() == [2, 2, 10]
    learner.forget("a")
    assert len(tensors(learner)["method.trained_on.keys"]) == 8


def test_l2p_votes_only_in_training():
    pool = PromptPool(L2pSettings(prompts=3, chosen_prompts=1), 4)
    matches = torch.tensor([[0.9, 0, 0], [0, 0, 0.2], [0.1, 0, 0.2]])
    assert pool.train().choose(matches).tolist() == [[2], [2], [2]]
    assert pool.eval().choose(matches).tolist() == [[0], [2], [2]]


def test_new_components_are_orthonormal_to_the_earlier_ones():
    components = Components(CodaPromptSettings(components=6, planned_tasks=3), 8)
    components.start_task()
    components.keys.data[:, :2] += torch.randn(5, 2, 8)
    components.start_task()
    products = components.keys[:, 2:4] @ components.keys.mT
    torch.testing.assert_close(products, torch.eye(6)[2:4].expand(5, 2, 6))


def test_inflora_keeps_clear_of_the_protected_inputs():
    protected = ProtectedInputs(1, 4)
    # Of the squares' 30, three directions reach 95%, and the first task stops one short.
    protected.extend(torch.tensor([4.0, 3, 2, 1]).diag()[None], 0.95)
    torch.testing.assert_close(protected.basis[0].abs(), torch.eye(4)[:, :2])
    later = torch.tensor([9.0, 1, 1, 3]).diag()[None]
    assert protected.free_directions(later)[0][0, :, 0].abs().tolist() == [0, 0, 0, 1]
    protected.extend(later, 0.95)  # It holds 82 of 92, and 91 with one more.
    torch.testing.assert_close(protected.basis[0].abs(), torch.eye(4)[:, [0, 1, 3]])


def test_ease_estimates_old_means_in_a_new_subspace():
    means = SubspaceMeans(2)
    means.add(torch.tensor([[[1.0, 0]]]), torch.tensor([0]), 1)
    means.add(torch.tensor([[[2.0, 0], [0, 1]], [[0, 3], [1, 0]]]), torch.tensor([1, 2]), 3)
    estimate = torch.tensor([1, math.e]) / (1 + math.e)  # The cosines are 1 and 0.
    torch.testing.assert_close(means.completed()[0, 1], estimate)
    scores = WeightedCosines(means, 0.1).logits(torch.tensor([[5.0, 0, 0, 2]]))
    assert scores[0].tolist() == pytest.approx([1 + 0.1 * math.e / math.hypot(1, math.e), 1.1, 0])
    means.forget(np.array([0, -1, -1]), set())
    assert means.completed().tolist() == [[[1, 0], [1, 0]]]


def test_class_gaussians_merge_and_shrink_with_age():
    gaussians, rows = DatedGaussians(3), torch.randn(9, 3) + torch.arange(9)[:, None] / 4
    gaussians.add(rows[:2], np.zeros(2, int), 1)
    gaussians.add(torch.cat([rows[2:], torch.ones(1, 3)]), np.array([0] * 7 + [1]), 2)
    gaussians.tasks = torch.tensor([2, 1])
    many, one = gaussians.draw(20_000)
    torch.testing.assert_close(many.mean(0), rows.mean(0), atol=0.03, rtol=0)
    torch.testing.assert_close(many.T.cov(), rows.T.cov(), atol=0.06, rtol=0)
    assert [one.mean(), one.std()] == pytest.approx([0.95, 0.01], abs=1e-3)


def test_alignment_divides_by_the_mean_of_the_tasks_norms():
    network = head_alone(head_of(torch.eye(3)), new_backbone("vit3", None, 8))
    logits, label = torch.tensor([[3.0, 4, 1]]), torch.tensor([0])
    loss = NormalisedLogits(network, torch.tensor([1, 1, 3]))(Batch(logits, label))["loss"]
    torch.testing.assert_close(loss, F.cross_entropy(logits / 0.3, label))  # Norms 5 and 1.


@pytest.mark.parametrize("photos", [1, 3, 12])
def test_fecam_measures_by_the_shrunk_correlation_matrix(photos):
    rows, probe = torch.randn(photos, 5) * torch.arange(1, 6), torch.randn(1, 5)
    covariance = rows.T.cov() if photos > 1 else torch.eye(5)
    shrunk = covariance + covariance.diag().mean() * torch.eye(5)
    correlation = shrunk / shrunk.diag().outer(shrunk.diag()).sqrt()
    offset = probe - rows.mean(0)
    found = Mahalanobis(*(each[None] for each in class_metric(rows))).logits(probe)
    torch.testing.assert_close(-found, offset @ correlation.inverse() @ offset.T, atol=0, rtol=1e-4)
