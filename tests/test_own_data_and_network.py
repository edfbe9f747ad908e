"""Runs on data sets and networks that are handed over in Python."""

import numpy as np
import pytest
import torch
from torch import nn

import sril
from sril.conformance.subject import pictures
from sril.networks import own_backbone


class Numbered(torch.utils.data.Dataset):
    def __init__(self, each, draw=0, labels=(10, 9, 2)):
        self.items = [(p, n) for n in labels for p in pictures(str(n), each, draw)]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def maker(activation=nn.ReLU):
    return lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), activation())


def run(method="ncm", data=None, **options):
    data = data or (Numbered(6), Numbered(2, draw=1))
    small = {"backbone": maker(), "first_classes": 2, "precision": "float32"}
    return sril.run("digits", method, data=data, **small | options)


def test_a_trained_run_leaves_a_model_that_opens_with_the_function(monkeypatch):
    network = maker()()
    before = network[0].weight.clone()
    results = run("sril", backbone=lambda: network, out="run", epochs=1, finetune_epochs=1)
    assert results["class_names"] == ["2", "9", "10"] and results["protocol"]["data"] == "folders"
    assert torch.equal(network[0].weight, before)
    monkeypatch.setattr(own_backbone, "_MAKERS", {})  # As in a new process.
    with pytest.raises(sril.SrilError, match="backbone=make_network"):
        sril.load("run/model")
    learner = sril.load("run/model", backbone=maker())
    found = learner.predict([image for image, _ in Numbered(2, 1, (2, 9, 10)).items])
    saved = np.load("run/predictions/2.npz")["cnn"][:, 0]
    assert [each.label for each in found] == [results["class_names"][best] for best in saved]


def test_other_code_weights_or_images_are_another_run():
    weights = torch.ones(8, 3, 3, 3)

    def from_a_file():
        network = maker()()
        network[0].weight.data = torch.load("weights.pt")
        return network

    results = run(out="run")
    assert run(out="run") == results
    with pytest.raises(sril.SrilError, match="backbone = 'own:"):
        run(out="run", backbone=maker(nn.GELU))
    with pytest.raises(sril.SrilError, match="other images"):
        run(out="run", data=(Numbered(6, draw=2), Numbered(2, draw=1)))
    torch.save(weights, "weights.pt")
    run(out="loaded", backbone=from_a_file)
    torch.save(-weights, "weights.pt")
    with pytest.raises(sril.SrilError, match="other pretrained weights"):
        run(out="loaded", backbone=from_a_file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": nn.Identity()}, "not the network itself"),
        ({"backbone": lambda: nn.Flatten(2)}, "must return"),
        ({"backbone": lambda: nn.Conv2d(1, 4, 3)}, r"fails on a batch \(2, 3, 8, 8\)"),
        ({"image_size": None}, "needs an image_size"),
        ({"data": Numbered(2)}, "or a pair"),
        ({"data": (Numbered(2), Numbered(1, labels=[2, 9]))}, "'10' is in only one"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(sril.SrilError, match=message):
        run(**options)
