"""The upkeep verbs, saved precisions, and learners that threads share."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from threading import Event

import pytest
import torch
from support import FROZEN, labelled, pictures, quick_learner, same_tensors, tensors

import sril
from sril.learner.model import Model
from sril.training import execution

KINDS = ["discriminant", "sril"]


@pytest.mark.parametrize("method", KINDS)
def test_undo_steps_back_through_saved_updates(method):
    learner = quick_learner(method)
    learner.learn(*labelled({"a": 8, "b": 8}))
    first = tensors(learner)
    learner.learn(*labelled({"c": 8}))
    learner.rename("a", "A")
    learner.save("model")
    learner = sril.load("model")
    assert learner.classes == ["A", "b", "c"]
    learner.undo()
    assert learner.classes == ["a", "b", "c"]
    learner.undo()
    assert learner.classes == ["a", "b"] and same_tensors(first, tensors(learner))
    with pytest.raises(sril.SrilError, match="nothing to undo"):
        learner.undo()


def test_rename_refuses_clashes():
    learner = quick_learner()
    learner.learn(*labelled({"cat": 2, "dog": 2}))
    for old, new, message in [
        ("cat", "dog", "already"),
        ("cat", "Dog", "case"),
        ("cta", "x", "'cat'"),
    ]:
        with pytest.raises(sril.SrilError, match=message):
            learner.rename(old, new)


@pytest.mark.parametrize("method", FROZEN)
def test_forgetting_is_as_if_never_taught(method):
    learner, innocent = quick_learner(method), quick_learner(method)
    mislabelled = pictures("a", 1, draw=1)
    learner.learn(*labelled({"a": 10, "b": 10, "c": 10}))
    learner.learn(mislabelled, ["c"])
    assert "Nothing computed" in learner.forget("b", photos=mislabelled)
    innocent.learn(*labelled({"a": 10, "c": 10}))
    assert same_tensors(tensors(learner), tensors(innocent))


@pytest.mark.parametrize("method", KINDS)
def test_nothing_forgotten_stays_in_the_folder(method):
    learner = quick_learner(method, **({"epochs": 10} if method == "sril" else {}))
    learner.learn(*labelled({"a": 10, "secret": 10, "z": 10}))
    learner.learn(*labelled({"c": 10}))
    learner.save("model")
    state = tensors(learner)
    part = "method.memory." if method == "sril" else "method."
    kept = "memory.pixels" if method == "sril" else "embeddings"
    stored = torch.cat([tensor for name, tensor in state.items() if kept in name])
    traces = [row.numpy().tobytes() for row in stored[state[part + "labels"] == 1]] + [b"secret"]

    def on_disk():
        content = b"".join(file.read_bytes() for file in Path("model").iterdir())
        return [trace in content for trace in traces]

    assert all(on_disk())
    assert ("still carry a trace" in learner.forget("secret")) == (method == "sril")
    learner.save("model")
    assert not any(on_disk())
    assert sril.load("model").evaluate(*labelled({"a": 9, "z": 9}, draw=1)).accuracy > 70


def test_forget_refuses_strangers_and_the_last_class():
    learner = quick_learner()
    learner.learn(*labelled({"a": 1, "b": 2}))
    with pytest.raises(sril.SrilError, match="never taught"):
        learner.forget(photos=pictures("z", 1))
    with pytest.raises(sril.SrilError, match="no class"):
        learner.forget("a", "b")
    learner.forget(photos=pictures("a", 1))
    assert learner.classes == ["b"]


def test_a_forgotten_tasks_text_leaves_the_folder():
    learner = quick_learner("frozen", "convnet3")
    for task in ("the shelves", "a secret client"):
        learner.learn(*labelled({"a": 2, "b": 2}), task=task)
    learner.forget(task="a secret client")
    learner.save("model")
    index = Path("model/model.json").read_text()
    assert "secret" not in index and "the shelves" in index


@pytest.mark.parametrize("native", [True, False], ids=["bfloat16 CPU", "float32 CPU"])
@pytest.mark.parametrize("chosen", ["bfloat16", "float32", None])
@pytest.mark.parametrize("method", KINDS)
def test_a_chosen_precision_outlasts_saving_on_either_cpu(method, chosen, native, monkeypatch):
    monkeypatch.setattr(execution, "_has_bfloat16", lambda _: native)
    quick = {"epochs": 1, "finetune_epochs": 1, "batch_size": 8} if method == "sril" else {}
    straight = sril.Learner(method, "resnet8", image_size=16, precision=chosen, **quick)
    straight.learn(*labelled({"a": 4, "b": 4}))
    straight.save("model")
    reloaded = sril.load("model")
    assert reloaded._execution.precision == (chosen or ("bfloat16" if native else "float32"))
    for learner in (straight, reloaded):
        learner.learn(*labelled({"c": 4}))
    assert same_tensors(tensors(straight), tensors(reloaded))
    assert straight.predict(pictures("a", 3, 1)) == reloaded.predict(pictures("a", 3, 1))


def test_a_precision_given_to_load_replaces_the_saved_one_and_outlasts_undo():
    learner = quick_learner()
    for name in "ab":
        learner.learn(*labelled({name: 2}))
    learner.save("model")
    learner = sril.load("model", precision="bfloat16")
    learner.undo()
    learner.save("model")
    assert sril.load("model").info()["precision"] == "bfloat16"
    assert sril.load("model", precision="auto").info()["precision"] is None


@pytest.mark.parametrize("verb", ["learn", "forget"])
def test_predictions_go_on_during_an_update_and_follow_it(verb, monkeypatch):
    learner, photos = quick_learner(), labelled({"a": 1, "b": 1, "c": 1}, draw=1)[0]
    learner.learn(*labelled({"a": 9, "b": 9} if verb == "learn" else {"a": 9, "b": 9, "c": 9}))
    before, halfway, go_on = learner.predict(photos), Event(), Event()
    finish = Model._take_validation

    def paused(*arguments):
        halfway.set()
        assert go_on.wait(60)
        return finish(*arguments)

    monkeypatch.setattr(Model, "_take_validation", paused)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(
            getattr(learner, verb), *labelled({"c": 9}) if verb == "learn" else "a"
        )
        assert halfway.wait(60)
        during = learner.predict(photos)
        go_on.set()
        update.result()
    assert during == before
    assert [prediction.label for prediction in learner.predict(photos[1:])] == ["b", "c"]


def test_threads_that_learn_and_predict_at_once_all_count():
    learner = quick_learner()
    learner.learn(*labelled({"a": 8}))

    def teach_and_ask(name):
        learner.learn(*labelled({name: 8}))
        return learner.predict(pictures(name, 1))[0].label

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(teach_and_ask, "bcde")) == list("bcde")
    assert learner.info()["photos_per_class"] == dict.fromkeys("abcde", 8)


@pytest.mark.parametrize("copy", [deepcopy, lambda learner: pickle.loads(pickle.dumps(learner))])
def test_a_copy_of_a_loaded_learner_goes_its_own_way(copy):
    learner = quick_learner()
    learner.learn(*labelled({"a": 3, "b": 3}))
    learner.save("model")
    learner = sril.load("model")
    twin = copy(learner)
    twin.learn(*labelled({"c": 3}))
    assert (learner.classes, twin.classes) == (["a", "b"], ["a", "b", "c"])
