"""ALICE and its rivals, against values worked by hand."""

import math
from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import torch
from support import labelled, pictures, quick_learner, tensors
from torch import nn

from sril.data.images import ImageSet
from sril.methods.by_task import lwf, si
from sril.methods.by_task.alice import Gauge, GradientModulated
from sril.methods.by_task.ewc import log_likelihood
from sril.methods.by_task.mas import squared_output
from sril.networks.catalogue import new_backbone
from sril.networks.heads import Output
from sril.networks.junctions import JunctionNetwork, describe, inhibit
from sril.parts.by_task.axes import Axes, as_block, like_weight
from sril.parts.by_task.consolidation import Importance, Tether
from sril.training.execution import Execution
from sril.training.sensitivity import mean_sensitivity

T = torch.tensor


def tether(omega, strength):
    importance = Importance(omega, rotatable=False)
    importance.omega = omega
    return Tether(torch.zeros_like(omega), importance, strength)


def penalty(omega, strength, change):
    """Read back from the pull: for a small rate it is lr times the penalty's gradient."""
    weight, lr = change.double().clone(), T(1e-9, dtype=torch.float64)
    tether(omega.double(), strength).pull(weight, lr)
    return float((change.double() - weight) / lr @ change.double() / 2)


def test_running_importance():
    gauge = Gauge(Importance(torch.zeros(1), rotatable=True))
    for gradient in (2.0, -4.0):
        gauge.observe(T([gradient]), T(0.9))
    assert float(gauge.running) == pytest.approx(0.58)


def test_the_penalties_and_their_closed_form():
    assert penalty(T([1.0, 2]) ** 2, 1, T([0.1, -0.2])) == pytest.approx(0.17, rel=1e-4)
    assert penalty(T([1.0, 2]), 2 / 2, T([1.0, 1])) == pytest.approx(3, rel=1e-4)
    assert penalty(T([5.0, 7]), 1, T([0.1, -0.2])) == pytest.approx(0.33, rel=1e-4)
    for strength, expected in ((5, 0.5), (1e30, 0), (0, 1)):
        weight = T([1.0])
        tether(T([1.0]), strength).pull(weight, T(0.1))
        assert float(weight) == pytest.approx(expected)


def test_inhibition_starts_at_one_and_ignores_a_constant():
    excitation = torch.randn(3, 8, generator=torch.manual_seed(0))
    torch.testing.assert_close(inhibit(excitation + 5), inhibit(excitation))
    assert ((inhibit(excitation) > 1).any(1) & (inhibit(excitation) < 1).any(1)).all()
    network = JunctionNetwork(new_backbone("convnet3", None, 32), True, True)
    z, (gains,) = network.features(torch.rand(2, 3, 32, 32))
    assert z.shape == (2, 170) and (gains == 1).all()


def test_like_descriptors_start_alike():
    night = describe("shelves at night")
    assert night @ describe("Shelves by night") > 0.6 > night @ describe("birds in fog")


def test_rotated_axes_hold_the_one_direction_that_matters():
    torch.manual_seed(0)
    weight = torch.zeros(6, 5, 3, 3)
    steep = like_weight(torch.einsum("o,k,i->oki", *map(torch.randn, (6, 9, 5))), weight)
    importance = Importance(weight, rotatable=True)
    gauge = Gauge(importance)
    gauge.survey(steep)
    gauge.rotate(importance, tasks=0)
    gauge.observe(steep, T(0.9))
    importance.omega, importance.axes = gauge.omega(), gauge.axes
    flat = torch.randn_like(weight)
    flat -= steep * (flat * steep).sum() / steep.square().sum()
    moved = flat + steep
    Tether(weight, importance, strength=1).pull(moved, T(1.0))
    torch.testing.assert_close(moved, flat, atol=1e-3, rtol=0)


def test_carrying_omega_gives_the_diagonal_of_the_same_quadratic_form():
    torch.manual_seed(0)
    old, new = (
        Axes({d: torch.linalg.qr(torch.randn(n, n)).Q for d, n in enumerate((3, 4))}) for _ in "ab"
    )
    omega = torch.rand(3, 4)
    units = torch.eye(12).view(12, 3, 4)
    expected = [(omega * old.coordinates(new.block(unit)) ** 2).sum() for unit in units]
    torch.testing.assert_close(old.carry(omega, new).flatten(), torch.stack(expected))
    kernel = torch.randn(2, 3, 4, 5)
    assert torch.equal(like_weight(as_block(kernel), kernel), kernel)


class TwoWeights(nn.Module):
    """z = w . x, where x is a pixel's red and green, minus 1."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, images):
        z = (255 * images[:, :2, 0, 0] - 1) @ self.w
        return Output(torch.stack([z, 0 * z], 1), z, [])


@pytest.mark.parametrize(
    ("score", "power", "expected"),
    [
        (squared_output, 1, [5, 7]),
        (
            log_likelihood,
            2,
            (np.array([4, 1]) / (1 + math.e) ** 2 + np.array([1, 4]) / (1 + math.e**3) ** 2) / 2,
        ),
    ],
)
def test_importance_is_taken_image_by_image(score, power, expected):
    images = ImageSet.of(np.uint8([[3, 0, 0], [2, 3, 0]]).reshape(2, 1, 1, 3), np.zeros(2))
    cpu = Execution.choose("cpu")
    (found,) = mean_sensitivity(TwoWeights(), ["w"], T([0, 1]), images, score, power, cpu, 8)
    assert found.tolist() == pytest.approx(list(expected), rel=1e-4)


def test_synaptic_intelligence_after_one_step():
    path = si.PathIntegral(T([0.0]))
    path.follow(T([-0.2]), gradient=T([2.0]))
    assert float(path.omega(T([-0.2]))) == pytest.approx(2.857, abs=1e-3)


def test_distillation_ignores_a_constant_and_other_classes():
    teacher = T([[1.0, -2, 7]])
    student = (teacher + T([3.0, 3, -50])).requires_grad_()
    lwf.soft_cross_entropy(student, teacher, T([True, True, False])).backward()
    torch.testing.assert_close(student.grad, torch.zeros(1, 3))


@cache
def drift(method, **settings):
    """How far learning a second task moves the first one's logits."""
    learner = quick_learner(
        method, "convnet3", epochs=6, holdout=0, precision="float32", **settings
    )
    probes, logits = torch.from_numpy(pictures("a", 8, 1)).permute(0, 3, 1, 2) / 255, []
    for task, names in (("first", "abcd"), ("second", "efgh")):
        learner.learn(*labelled(dict.fromkeys(names, 12)), task=task)
        view = learner._model.view(0)
        logits.append(view.classifiers["cnn"].logits(deepcopy(view.encoder).eval()(probes)))
    return float((logits[0] - logits[1]).detach().abs().mean())


@pytest.mark.parametrize("task_layers", [True, False])
def test_with_shared_weights_frozen_no_earlier_output_changes(task_layers):
    assert drift("frozen", task_layers=task_layers) == 0


@pytest.mark.parametrize(
    ("method", "weight"),
    [
        ("alice", {"lambda_gmc": 10}),
        ("alice", {"lambda_gmc": 100, "rotate": False}),
        ("ewc", {"lambda_ewc": 1e9}),
        ("si", {"lambda_si": 1e6}),
        ("mas", {"lambda_mas": 100}),
        ("lwf", {"lambda_kd": 3}),
    ],
)
def test_each_penalty_holds_the_first_task(method, weight):
    assert drift(method, **weight) < 0.5 * drift("task-finetune")


@pytest.mark.parametrize(("literal", "expected"), [(False, 0.875), (True, 1.5)])
def test_only_the_literal_reading_lets_drift_add_up(literal, expected):
    method = quick_learner("alice", "convnet3", lambda_gmc=5, literal=literal)._model.method
    for importance in method.importances:
        importance.omega += 1
    objective, weight = GradientModulated(method, 0), method.network.semantic.weight
    gradients = {name: torch.zeros_like(shared) for name, shared in objective.each()}
    with torch.no_grad():
        for _ in range(3):
            objective.before_update({})
            weight += 1
            objective.after_update(gradients, T(0.1))
    assert weight.unique().tolist() == pytest.approx([expected])


@pytest.mark.parametrize(
    ("backbone", "without"), [("resnet32", "inhibition"), ("resnet18-cifar", "contextual")]
)
def test_ablations_on_the_deep_backbones(backbone, without):
    learner = quick_learner(
        "alice", backbone, epochs=1, holdout=0, rotate=False, **{without: False}
    )
    learner.learn(*labelled({"a": 4, "b": 4}))
    state = tensors(learner)
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert any(".gate." in name for name in state) == (without != "inhibition")
    assert any(".contextual." in name for name in state) == (without != "contextual")


@pytest.mark.parametrize("method", ["alice", "lwf"])
def test_bfloat16_follows_float32(method):
    scores = []
    for precision in ("bfloat16", "float32"):
        learner = quick_learner(method, "convnet3", precision=precision, holdout=0, lr=0.005)
        for task, names in (("first", "ab"), ("second", "cd"), ("first", "e")):
            learner.learn(*labelled(dict.fromkeys(names, 8)), task=task)
        scores.append(dict(learner.predict(pictures("a", 1, draw=1), task="first")[0].top))
    assert scores[0] == pytest.approx(scores[1], abs=0.1)
