"""Faults that users of continual-learning libraries have met, checked over the whole registry."""

import numpy as np
import pytest
import torch
from support import FROZEN, labelled, quick_learner, same_tensors, tensors

import sril
from sril.conformance import checks
from sril.conformance.subject import Subject
from sril.methods.registry import METHODS
from sril.networks.cifar_resnet import CifarResNet

JOINED = {
    "podnet+aanet+cscct+geodl": {"mixing_lr": 0.01},
    "lucir+cwi+dde+mnemonics": {},
}


# Slow checks are left out where another method runs the same code in them.
EXPORTED = ["sril", "sril-plus", "icarl", "der", "memo", "discriminant", "ranpac", "alice", *JOINED]
EXPORTED += ["l2p"]
LIKE_ANOTHER_ON_A_VIT = {"ranpac-adapter", "dualprompt", "coda-prompt"}
LEFT_OUT = {
    checks.takes_tiny_and_identical_classes: LIKE_ANOTHER_ON_A_VIT,
    checks.keeps_its_memory_within_bounds: LIKE_ANOTHER_ON_A_VIT,
    checks.keeps_padding_out_of_its_loss: LIKE_ANOTHER_ON_A_VIT | {"inflora"},
    checks.depends_on_the_seed_and_not_on_label_types: LIKE_ANOTHER_ON_A_VIT,
    checks.reads_in_bounded_batches_and_never_old_images: LIKE_ANOTHER_ON_A_VIT | {"l2p"},
    # These predict through the same modules as one of those exported.
    checks.exports: METHODS.keys() - EXPORTED,
    # These add to a known task as `alice` does, by training the head alone.
    checks.improves_a_known_class: {"frozen", "lwf", "ewc", "si", "mas", "task-finetune"},
}


@pytest.mark.parametrize(
    ("method", "check"),
    [
        pytest.param(method, check, id=f"{method}-{check.__name__}")
        for method in (*METHODS, *JOINED)
        for check in checks.CHECKS
        if method not in LEFT_OUT.get(check, ())
    ],
)
def test_conformance(method, check, tmp_path):
    subject = Subject(method, tmp_path, JOINED.get(method, {}))
    check(subject)
    assert not subject.skipped


def test_a_total_memory_shrinks_to_prefixes_and_has_a_minimum():
    learner = quick_learner("sril", memory_total=4)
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


def test_small_classes_are_stored_whole_and_once():
    learner = quick_learner("sril", epochs=1)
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


@pytest.mark.parametrize("method", ["sril", "discriminant", "alice"])
def test_teaching_the_same_photos_again_changes_nothing(method):
    learner, photos = quick_learner(method), labelled({"a": 9, "b": 8})
    learner.learn(*photos)
    before = tensors(learner)
    assert learner.learn(*photos).photos == 0 and same_tensors(before, tensors(learner))


@pytest.fixture
def passes(monkeypatch):
    """The size of each batch that a backbone is given."""
    sizes, features = [], CifarResNet.features
    monkeypatch.setattr(
        CifarResNet, "features", lambda self, x: sizes.append(len(x)) or features(self, x)
    )
    return sizes


@pytest.mark.parametrize("method", ["sril", "sril-plus", "ewc"])
def test_no_pass_is_larger_than_batch_size(method, passes):
    learner, (images, names) = quick_learner(method, epochs=1), labelled({"a": 12, "b": 12})
    learner.learn(images, names)
    learner.predict(images)
    assert max(passes) == 8


@pytest.mark.parametrize(("method", "in_a_step"), [("sril-frozen", 1), ("sril-plus", 2)])
def test_sril_plus_embeds_a_task_once_under_each_network(method, in_a_step, passes):
    learner = quick_learner(method, epochs=1, holdout=0, flip=False)
    learner.learn(*labelled({"a": 4, "b": 4}))
    passes.clear()
    learner.learn(*labelled({"c": 8}))
    # The 8 new images and the 8 stored: before, in training, and after if the network moved.
    before, herding, after = 16, 8, 16 * (in_a_step - 1)
    assert sum(passes) == before + 16 * in_a_step + after + herding


def test_a_task_embeds_no_more_than_its_own_images_and_the_memory(passes):
    learner = quick_learner("ncm")
    for task in range(40):
        learner.learn(*labelled({f"class {task}": 1}))
    assert len(learner.classes) == sum(passes) == 40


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
