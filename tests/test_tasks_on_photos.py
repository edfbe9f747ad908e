"""Descriptors: teaching, predicting and upkeep by task."""

import json
from pathlib import Path

import pytest
from support import (
    BY_TASK,
    labelled,
    pictures,
    quick_learner,
    same_tensors,
    tensors,
    write_photos,
)

import sril

DAY, NIGHT = "shelves by day", "Shelves at night"
ALICE = ["--method", "alice", "--backbone", "convnet3", "--set", "image_size=16"]


def two_tasks(method="alice", **settings):
    """The same photos and names in both, but the night swaps which is which."""
    learner = quick_learner(method, "convnet3", epochs=8, **settings)
    images, names = labelled({"cat": 16, "dog": 16})
    learner.learn(images, names, task=DAY)
    learner.learn(images, names[::-1], task=NIGHT)
    return learner


def label(learner, task):
    return learner.predict(pictures("cat", 1, draw=1), task=task)[0].label


@pytest.mark.parametrize("method", ["alice", "frozen", "task-joint"])
def test_tasks_share_names_and_photos_yet_keep_their_meanings(method):
    two_tasks(method).save("model")
    learner = sril.load("model")
    assert (learner.tasks, learner.classes) == ([DAY, NIGHT], ["cat", "dog"])
    assert [label(learner, task) for task in (DAY, " shelves  ATnight", DAY)] == [
        "cat",
        "dog",
        "cat",
    ]
    assert learner.info()["stored_images"] == 0 or method == "task-joint"


@pytest.mark.parametrize("task_layers", [True, False])
@pytest.mark.parametrize("method", BY_TASK)
def test_saving_between_tasks_changes_nothing(method, task_layers):
    straight = quick_learner(method, "convnet3", task_layers=task_layers)
    for names in ("ab", "cd"):
        straight.learn(*labelled(dict.fromkeys(names, 6)), task=names)
    straight.save("model")
    reloaded = sril.load("model", device="cpu")
    for learner in (straight, reloaded):
        learner.learn(*labelled({"a": 6, "e": 6}), task="ae")
    assert same_tensors(tensors(straight), tensors(reloaded))


def test_a_missing_or_unknown_descriptor_lists_the_known_ones():
    two_tasks().save("model")
    learner, photos = sril.load("model"), labelled({"cat": 2})
    for verb in (
        lambda **task: learner.predict(photos[0], **task),
        lambda **task: learner.evaluate(*photos, **task),
        lambda **task: learner.export("model.onnx", **task),
    ):
        with pytest.raises(sril.SrilError, match=f"--task.*'{DAY}', '{NIGHT}'"):
            verb()
        with pytest.raises(sril.SrilError, match=f"did you mean '{NIGHT}'"):
            verb(task="shelf at nite")
    with pytest.raises(sril.SrilError, match="works by task"):
        learner.learn(*photos)
    with pytest.raises(sril.SrilError, match="descriptor needs 1 to 500"):
        learner.learn(*photos, task=" ")
    with pytest.raises(sril.SrilError, match=r"takes no task.*alice"):
        quick_learner("ncm").learn(*photos, task=DAY)


def test_a_few_more_photos_continue_a_task_and_touch_no_other():
    learner, probes = two_tasks(least_steps=60), pictures("dog", 4, draw=1)
    before = learner.predict(probes, task=NIGHT)
    verdict = learner.learn(*labelled({"ant": 8}), task=DAY.upper())
    assert (verdict.task, verdict.added_classes, learner.tasks) == (DAY, ["ant"], [DAY, NIGHT])
    result = learner.evaluate(*labelled({"ant": 9, "cat": 9, "dog": 9}, draw=1), task=DAY)
    assert result.per_class["ant"] > 50 and min(map(result.per_class.get, ["cat", "dog"])) > 85
    assert learner.predict(probes, task=NIGHT) == before


def test_the_verdict_and_max_drop_admit_that_other_tasks_are_unmeasured():
    learner, photos = two_tasks(), labelled(dict.fromkeys("abcdefghijkl", 30))
    with pytest.raises(sril.SrilError, match="other tasks cannot be measured"):
        learner.learn(*photos, task="third", max_drop=50)
    assert learner.tasks == [DAY, NIGHT]
    verdict = learner.learn(*photos, task="third")
    assert verdict.new_accuracy > 40 and set(verdict.unmeasured_classes) < set("abcdefghijkl")
    assert "Not measured: 2 other tasks" in str(verdict)
    calibrated = [task["calibration"]["photos"] for task in learner.info()["tasks"]]
    assert calibrated == [0, 0, verdict.measured_photos]


def test_forget_rename_and_undo_by_task():
    learner = two_tasks()
    learner.rename("dog", "wolf", task=NIGHT)
    assert (label(learner, NIGHT), learner.classes_of(DAY)) == ("wolf", ["cat", "dog"])
    learner.undo()
    learner.rename("cat", "lynx")
    assert learner.classes == ["lynx", "dog"]
    before = learner.predict(pictures("cat", 3), task=NIGHT)
    learner.forget("dog", task=DAY)
    assert learner.classes_of(DAY) == ["lynx"]
    learner.forget(task=DAY)
    learner.save("model")
    learner = sril.load("model", device="cpu")
    assert learner.tasks == [NIGHT] and learner.predict(pictures("cat", 3), task=NIGHT) == before
    with pytest.raises(sril.SrilError, match="leave no class"):
        learner.forget(task=NIGHT)


def test_an_empty_list_to_forget_leaves_the_task():
    learner = two_tasks()
    for classes, options in (([[]], {}), ([], {"photos": []})):
        with pytest.raises(sril.SrilError, match="name a class or a photo"):
            learner.forget(*classes, **options, task=DAY)
    assert learner.tasks == [DAY, NIGHT]


def test_the_commands_take_a_task(command, pets, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    birds = write_photos(tmp_path / "birds", {"owl": 12, "jay": 12, "cat": 12})
    assert command("learn", "model", pets, *ALICE, "--task", DAY)[0] == 0
    assert f"for '{NIGHT}'" in command("learn", "model", birds, "--task", NIGHT)[1]
    assert "Nothing new" in command("learn", "model", birds, "--task", NIGHT.lower())[1]
    _, table, _ = command(
        "predict", "model", "pets/dog/0-0.png", "--task", DAY, "--csv", "--top", 5
    )
    heading, row = (line.split(",") for line in table.splitlines())
    assert len(heading) == len(row) == 7 and row[1] == "dog"
    result = json.loads(command("evaluate", "model", birds, "--task", NIGHT, "--json")[1])
    assert result["accuracy"] > 90
    assert NIGHT in command("info", "model")[1]
    code, _, error = command("export", "model", "night.onnx")
    assert code == 1 and error.count("\n") == 1 and not Path("night.onnx").exists()
    assert command("export", "model", "night.onnx", "--task", NIGHT)[0] == 0
    about = onnxruntime.InferenceSession("night.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(about["classes"]) == ["cat", "jay", "owl"]
    assert json.loads(about["task"]) == NIGHT
