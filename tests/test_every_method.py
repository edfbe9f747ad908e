"""Faults that users of continual-learning libraries have met, checked over the whole registry."""

import numpy as np
import pytest
import torch
from support import FROZEN, labelled, quick_learner, reopened, same_tensors, tensors

import sril
from sril.conformance.checks import CHECKS
from sril.conformance.subject import Subject
from sril.methods.registry import METHODS
from sril.networks.cifar_resnet import CifarResNet

JOINED = {
    "podnet+aanet+cscct+geodl": {"mixing_lr": 0.01},
    "lucir+cwi+dde+mnemonics": {},
}


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("method", [*METHODS, *JOINED])
def test_conformance(method, check, tmp_path):
    subject = Subject(method, tmp_path, JOINED.get(method, {}))
    check(subject)
    assert subject.skipped in ("", "it has no quota")


@pytest.mark.parametrize("method", ["sril", "replay"])
def test_a_total_memory_shrinks_to_prefixes_and_has_a_minimum(method):
    learner = quick_learner(method, memory_total=4)
    learner.learn(*labelled({"a": 5, "b": 5}))
    first = tensors(learner)["method.memory.keys"]
    with pytest.raises(sril.SrilError, match="minimum is 6"):
        learner.learn(*labelled(dict.fromkeys("cdef", 2)))
    learner.learn(*labelled({"c": 5, "d": 5}))
    assert torch.equal(tensors(learner)["method.memory.keys"][:2], first[[0, 2]])
    assert learner.info()["stored_images"] == 4


def test_the_type_of_the_labels_does_not_matter():
    images, labels = labelled({"a": 4, "b": 4})[0], np.repeat([10, 2], 4)
    states = []
    for typed in (*map(labels.astype, ("int32", "uint8", str)), torch.tensor(labels)):
        learner = quick_learner()
        learner.learn(images, typed)
        states.append(tensors(learner))
    assert all(same_tensors(states[0], state) for state in states[1:])


@pytest.mark.parametrize("method", ["sril", "replay"])
def test_small_classes_are_stored_whole_and_once(method):
    learner = quick_learner(method)
    learner.learn(*labelled({"x": 4, "y": 4}))
    learner.learn(*labelled({"a": 1, "b": 3, "c": 30}))
    state = tensors(learner)
    keys, labels = (
        torch.cat([state[f"method.memory.{name}"], state[f"method.held_out.{name}"]])
        for name in ("keys", "labels")
    )
    assert labels.bincount().tolist() == [4, 4, 1, 3, 20]
    assert len(keys.unique(dim=0)) == learner.info()["stored_images"] == 32
    assert all(tensor.isfinite().all() for tensor in state.values())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("counts", [{"a": 9, "b": 8}, {"a": 2, "b": 1}])
def test_counts_that_do_not_fill_a_batch(method, counts):
    learner = quick_learner(method)
    learner.learn(*labelled(counts))
    assert learner.evaluate(*labelled(counts, draw=1)).photos == sum(counts.values())


@pytest.mark.parametrize("method", METHODS)
def test_stopping_evaluating_and_repeating_change_nothing(method):
    first, second = labelled({"a": 10, "b": 10}), labelled({"c": 10})
    straight, interrupted = quick_learner(method), quick_learner(method)
    straight.learn(*first)
    straight.learn(*second)
    interrupted.learn(*first)
    interrupted.evaluate(*labelled({"a": 3}, draw=1))
    assert interrupted.learn(*first).photos == 0
    interrupted.save("model")
    interrupted = reopened("model")
    interrupted.learn(*second)
    assert same_tensors(tensors(straight), tensors(interrupted))


@pytest.mark.parametrize("method", ["sril", "discriminant"])
def test_a_large_class_passes_through_in_bounded_batches(method, monkeypatch):
    sizes, features = [], CifarResNet.features
    monkeypatch.setattr(
        CifarResNet, "features", lambda self, x: sizes.append(len(x)) or features(self, x)
    )
    learner = quick_learner(method, **({"epochs": 1, "batch_size": 32} if method == "sril" else {}))
    learner.learn(*labelled({"a": 4, "b": 4}))
    assert learner.learn(*labelled({"large": 2000})).new_accuracy > 50
    assert max(sizes) <= 512


def test_a_task_embeds_no_more_than_its_own_images_and_the_memory(monkeypatch):
    embedded, features = [], CifarResNet.features
    monkeypatch.setattr(
        CifarResNet, "features", lambda self, x: embedded.append(len(x)) or features(self, x)
    )
    learner = quick_learner("ncm")
    for task in range(300):
        learner.learn(*labelled({f"class {task}": 1}))
    assert len(learner.classes) == sum(embedded) == 300


@pytest.mark.parametrize("method", FROZEN)
def test_the_order_of_arrival_does_not_matter(method):
    images, names = labelled({"a": 12, "b": 12, "c": 12})
    at_once, piecemeal = quick_learner(method), quick_learner(method)
    at_once.learn(images, names)
    for rows in np.array_split(np.random.default_rng(0).permutation(36), 12):
        piecemeal.learn(images[rows], [names[row] for row in rows])
    probes = labelled({"a": 3, "c": 3, "stranger": 3}, draw=1)[0]
    for one, other in zip(at_once.predict(probes), piecemeal.predict(probes), strict=True):
        assert dict(one.top) == pytest.approx(dict(other.top), abs=1e-3)
        assert (one.label, one.unknown) == (other.label, other.unknown)


@pytest.mark.parametrize("classifier", ["nme", "discriminant"])
def test_classifiers_fitted_on_exemplars_follow_learning_and_forgetting(classifier):
    learner = quick_learner("sril", classifier=classifier, epochs=6)
    learner.learn(*labelled({"cat": 12, "dog": 12}))
    learner.learn(*labelled({"ant": 12}))
    learner.forget("cat")
    learner.save("model")
    assert sril.load("model").evaluate(*labelled({"ant": 9, "dog": 9}, draw=1)).accuracy > 80
    with pytest.raises(sril.SrilError, match="needs stored images"):
        quick_learner("replay", classifier=classifier, memory=0).learn(*labelled({"a": 2}))
