"""`sril-analytic`: one trained task, and closed form from then on."""

import pytest
import torch
from support import labelled, quick_learner, same_tensors, tensors
from test_stages import small_network

from sril.networks.cifar_resnet import CifarResNet
from sril.networks.heads import LinearHead
from sril.parts.turned_classes import TurnedClasses
from sril.training.objective import Batch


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
    one, other = (tensors(each)["method.statistics.scatter"] for each in (at_once, singly))
    torch.testing.assert_close(one, other, atol=1e-3, rtol=1e-3)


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


def test_each_turn_of_a_class_is_a_class_of_its_own():
    network = small_network()
    objective = TurnedClasses(network, LinearHead(network.backbone.width), share=0.75).eval()
    images, labels = torch.rand(4, 3, 16, 16), torch.tensor([0, 1, 0, 1])
    shown = torch.stack([image.rot90(turn, (1, 2)) for turn, image in enumerate(images)])
    output, classes = network(shown), network.head.classes
    logits = torch.cat(
        [output.logits[:, :classes], objective.spare(output.embedding)[:, : 3 * classes]], 1
    )
    expected = torch.nn.functional.cross_entropy(logits, labels + classes * torch.arange(4))
    torch.testing.assert_close(objective(Batch(images, labels))["loss"], expected)
