"""MEMO, and LwF and EWC without task identity."""

import math

import pytest
import torch
from pytest import approx
from support import TINY, labelled, quick_learner, tensors
from torch import tensor

import sril
from sril.experiments.experiment import Experiment
from sril.methods.rehearsal.class_ewc import Consolidating
from sril.networks.branching import Branched
from sril.networks.catalogue import new_backbone
from sril.networks.heads import LinearHead, Network
from sril.parts.fisher import Fisher
from sril.training.objective import Batch


@pytest.mark.parametrize("name", ["resnet20", "convnet3"])
def test_one_branch_is_the_resnet_itself(name):
    resnet, images = new_backbone(name, None, 16).eval(), torch.rand(2, 3, 16, 16)
    branched = Branched.of(resnet)
    torch.testing.assert_close(branched.eval()(images), resnet(images))
    doubled = branched.with_branches(2).eval()(images).embedding
    torch.testing.assert_close(doubled, resnet(images).embedding.repeat(1, 2))


def test_memo_trains_its_trunk_and_its_newest_branch_alone():
    learner = quick_learner("memo")
    learner.learn(*labelled({"a": 4, "b": 4}))
    before = tensors(learner)
    learner.learn(*labelled({"c": 4}))
    after = tensors(learner)
    moved = {n for n in before if "backbone" in n and not torch.equal(before[n], after[n])}
    assert moved == {name for name in before if ".trunk." in name}
    assert after["method.network.head.weight"].shape == (128, 2 * 64)


def test_ewcs_penalty_and_how_its_fisher_is_mixed():
    network = Network(new_backbone("convnet3", None, 8), LinearHead(128))
    network.head.grow(3)
    fisher = Fisher(network)
    fisher.follow(network.head)
    for value, kept, classes in ((2.0, 0, 1), (0.0, 0.5, 1), (2.0, 1, 2)):
        fisher.add([torch.full_like(each, value) for each in fisher.diagonals()], kept, classes)
    assert fisher.head.bias[:2].tolist() == [1, 2] and fisher.backbone[0].unique().item() == 1
    network.head.weight.data.zero_()
    objective = Consolidating(network, torch.arange(128) < 2, fisher, strength=2)
    network.head.bias.data[:2] += 1
    batch = Batch(torch.rand(2, 3, 8, 8), tensor([0, 0]))
    loss = objective(batch)["loss"]
    assert loss.item() == approx(math.log(2) + 3)
    gradients = objective.edit_gradients(objective.gradients_of(loss), batch)
    assert gradients["network.head.bias"][:3].tolist() == approx([2 - 0.5, 4 + 0.5, 0])
    assert objective.squares[-1][:2].tolist() == approx([0.25, 0.25])


@pytest.mark.parametrize(
    ("recipe", "changes", "method"),
    [
        ("digits", {}, "lwf"),
        ("digits", {"task_identity": False}, "class-lwf"),
        ("cifar100-b0-5tasks", {}, "class-lwf"),
        ("cifar100-b0-5tasks", {"task_identity": True}, "lwf"),
    ],
)
def test_a_stated_task_identity_chooses_the_version(recipe, changes, method):
    run = Experiment.of(recipe, "lwf", None, 1, changes)
    assert (run.method, run.protocol.task_identity) == (method, method == "lwf")


def test_learn_takes_task_identity_too(command, pets):
    options = "--method", "ewc", "--set", "task_identity=false", "--set", "epochs=1", *TINY
    assert [command("learn", "model", pets, *options)[0] for _ in range(2)] == [0, 0]
    assert sril.load("model").info()["method"] == "class-ewc"
    with pytest.raises(sril.SrilError, match="always told the task"):
        sril.Learner("si", task_identity=False)
