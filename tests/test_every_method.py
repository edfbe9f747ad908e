"""Faults that users of continual-learning libraries have met, checked over the whole registry."""

import shutil

import numpy as np
import pytest
import torch
from support import (
    BY_TASK,
    FROZEN,
    TRAINED,
    labelled,
    pictures,
    quick_learner,
    reopened,
    same_tensors,
    tensors,
    write_photos,
)

import sril
from sril.data.images import ImageSet
from sril.methods.registry import METHODS
from sril.networks.cifar_resnet import CifarResNet
from sril.training.execution import Execution
from sril.training.loop import Trainer

every_method = pytest.mark.parametrize("method", METHODS)
REMEMBERING = [name for name in METHODS if name != "finetune"]


def learn_as_they_are(learner, method, images, names):
    descriptor = "another task" if method in BY_TASK else None
    learner._model.learn(images, names, Trainer(Execution.choose("cpu")), descriptor)


def all_finite(learner):
    return all(tensor.isfinite().all() for tensor in tensors(learner).values())


@pytest.mark.parametrize("method", REMEMBERING)
def test_old_classes_survive_new_ones(method, tmp_path):
    learner = quick_learner(method, **({"epochs": 12} if method in TRAINED else {}))
    learner.learn(write_photos(tmp_path / "first", {"cat": 16, "dog": 16}))
    learner.save("model")
    shutil.rmtree("first")
    learner = reopened(shutil.move("model", "moved"))
    learner.learn(*labelled({"ant": 16}))
    assert learner.classes == ["cat", "dog", "ant"]
    result = learner.evaluate(*labelled({"ant": 10, "cat": 10, "dog": 10}, draw=1))
    assert min(result.per_class.values()) >= 70


@every_method
@pytest.mark.parametrize("tasks", [["ab", "c", "d"], ["a", "b"]])
def test_tasks_of_a_single_class(method, tasks):
    learner = quick_learner(method)
    for names in tasks:
        learner.learn(*labelled(dict.fromkeys(names, 6)))
        (prediction,) = learner.predict(pictures("a", 1), top=5)
        assert len(prediction.top) == len(learner.classes)
        assert sum(score for _, score in prediction.top) == pytest.approx(1, abs=1e-5)
    assert all_finite(learner)


@every_method
def test_tiny_and_identical_classes(method):
    learner = quick_learner(method)
    learner.learn(*labelled({"a": 1, "b": 1}))
    copies = ImageSet.of(pictures("same", 1).repeat(12, 0), np.zeros(12))
    learn_as_they_are(learner, method, copies, ["same"])
    assert all_finite(learner)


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
    assert all_finite(learner)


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


@every_method
@pytest.mark.parametrize("counts", [{"a": 9, "b": 8}, {"a": 2, "b": 1}])
def test_counts_that_do_not_fill_a_batch(method, counts):
    learner = quick_learner(method)
    learner.learn(*labelled(counts))
    assert learner.evaluate(*labelled(counts, draw=1)).photos == sum(counts.values())


@every_method
def test_the_type_of_the_labels_does_not_matter(method):
    images, labels = labelled({"a": 4, "b": 4})[0], np.repeat([10, 2], 4)
    states = []
    for typed in (*map(labels.astype, ("int32", "uint8", str)), torch.tensor(labels)):
        learner = quick_learner(method)
        learner.learn(images, typed)
        states.append(tensors(learner))
    assert all(same_tensors(states[0], state) for state in states[1:])


@pytest.mark.parametrize("method", REMEMBERING)
def test_more_photos_improve_a_known_class(method):
    learner = quick_learner(method, **({"epochs": 12} if method in TRAINED else {}))
    learner.learn(*labelled({"cat": 8, "dog": 8}))
    unseen = pictures("dog-like cat", 10, draw=1), ["cat"] * 10
    more, _ = labelled({"dog-like cat": 16, "ant": 8})
    learner.learn(more, ["cat"] * 16 + ["ant"] * 8)
    assert learner.info()["photos_per_class"] == {"cat": 24, "dog": 8, "ant": 8}
    assert learner.evaluate(*unseen).accuracy >= 80


@every_method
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


@every_method
def test_the_seed_decides_the_weights_and_spares_the_callers_generator(method):
    states = []
    for seed in (1, 1, 2):
        torch.manual_seed(len(states))
        before = torch.get_rng_state()
        learner = quick_learner(method, seed=seed)
        learner.learn(*labelled({"a": 5, "b": 5}))
        assert torch.equal(before, torch.get_rng_state())
        states.append(tensors(learner))
    assert same_tensors(states[0], states[1]) and not same_tensors(states[0], states[2])


@every_method
def test_no_old_image_is_read_outside_the_memory(method):
    class Expiring:
        pixels = labelled({"a": 25, "b": 25})[0]

        def __getitem__(self, rows):
            return self.pixels[rows]

    source, learner = Expiring(), quick_learner(method)
    images = ImageSet.of(source.pixels, np.repeat([0, 1], 25))
    images = ImageSet(source, images.side, images.rows, images.labels, images.keys)
    learn_as_they_are(learner, method, images, ["a", "b"])
    source.pixels = None
    assert learner.learn(*labelled({"c": 6})).added_classes == ["c"]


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
