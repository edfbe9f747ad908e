"""Runs with task identity, and tuning."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from support import same_tensors, tensors

import sril
from sril.data.benchmarks import load_benchmark
from sril.data.conditions import Condition, under
from sril.experiments import runner
from sril.experiments.recipe import Protocol, load_recipe
from sril.experiments.tasks import Tasks
from sril.experiments.tuning import search
from sril.parts.base import Search
from sril.training import loop

SMALL = {"backbone": "convnet3", "epochs": 2, "reuse_first_task": False}


def test_results_and_report_by_task(command, drawn_charts):
    code, table, _ = command(
        "run", "digits", "--method", "alice", "--out", "run", "--set", "epochs=3"
    )
    results = json.loads(Path("run/results.json").read_text())
    assert code == 0 and "Backward transfer" in table and "task 2: 4, 5" in table
    matrix = results["accuracy_matrix"]["cnn"]
    assert results["task_identity"] and results["last_accuracy"]["cnn"] > 80
    assert results["last_accuracy"]["cnn"] == pytest.approx(np.mean(matrix[-1]))
    first, second, *_ = results["parameters"]["per_task"]
    assert first - second == 2 * 171
    assert np.shape(results["channel_gains"]) == (4, 64)
    assert "The channels that each task uses" in Path("run/report.html").read_text()
    assert sril.load("run/model").tasks == results["descriptors"]


def test_identity_gives_finetune_a_head_a_task_and_narrows_other_methods():
    assert (
        sril.run("digits", "finetune", task_identity=True, **SMALL, tasks=1)["method"]
        == "task-finetune"
    )
    told, untold = (sril.run("digits", "ncm", task_identity=flag) for flag in (True, False))
    assert told["last_accuracy"]["ncm"] > untold["last_accuracy"]["ncm"]


@pytest.mark.parametrize("method", ["alice", "si", "lwf"])
def test_an_interrupted_run_reaches_the_same_weights(method, monkeypatch):
    # Most images are held out, only so that there are few steps.
    options = {"device": "cpu", "tasks": 3, "validation": 0.75, **SMALL}
    sril.run("digits", method, out="whole", **options)
    write = loop.write_checkpoint

    def stopping(path, step, position):
        write(path, step, position)
        if position.steps == 3:
            stops.append(path.name)
            raise KeyboardInterrupt

    stops = []
    monkeypatch.setattr(loop.Trainer, "is_late", lambda *_: True)
    monkeypatch.setattr(loop, "write_checkpoint", stopping)
    while not Path("resumed/results.json").exists():
        with suppress(KeyboardInterrupt):
            sril.run("digits", method, out="resumed", **options)
    assert {name[0] for name in stops} == {"0", "1", "2"} and len(stops) == len(set(stops))
    assert same_tensors(*(tensors(sril.load(f"{out}/model")) for out in ("whole", "resumed")))


def test_each_condition_has_every_class_and_images_of_its_own():
    digits = load_benchmark("digits", None, 16)
    protocol = Protocol.parse({"data": "digits", "conditions": get_args(Condition)})
    tasks = Tasks.of(digits, protocol, 0).data
    assert len({task.descriptor for task in tasks}) == 6
    assert all(set(task.train.labels) == set(task.test.labels) == {*range(10)} for task in tasks)
    sources = np.concatenate([task.train.pixels.source.rows for task in tasks])
    assert sorted(sources) == sorted(digits.train.rows)
    altered = [under(condition, digits.train[:5]) for condition in get_args(Condition)]
    assert len({images.read().tobytes() for images in altered}) == 6
    assert len({images.fingerprint() for images in altered}) == 6
    assert all(np.array_equal(images[3:].read(), images.read()[3:]) for images in altered)


@pytest.mark.parametrize("method", ["alice", "ncm"])
def test_a_run_over_conditions(method):
    Path("mine.toml").write_text(
        "data = 'digits'\nconditions = ['clear', 'fog']\ntask_identity = true\n"
        "[settings]\nbackbone = 'convnet3'\nimage_size = 16\nepochs = 4\nflip = false"
    )
    results = sril.run("mine.toml", method)
    assert results["classes_after_task"] == [10, 10]
    assert min(results["last_accuracy"].values()) > 30


def test_the_search_spends_its_budget_and_climbs():
    seen = []

    def score(point):
        seen.append(point)
        return -abs(math.log(point["weight"] / 30)) - abs(point["beta"] - 0.975)

    best = search(
        {"weight": 1.0, "beta": 0.9},
        {"weight": Search(), "beta": Search(origin=1)},
        score,
        trials=20,
    )
    assert len(seen) == 20 and all(seen.count(point) == 1 for point in seen)
    assert best == {"weight": 32, "beta": 0.975}
    assert all(0 <= point["beta"] < 1 for point in seen)


@pytest.mark.parametrize("method", ["alice", "ewc"])
def test_tuning_reads_no_test_image_and_writes_a_recipe(command, method, monkeypatch):
    def without_test_pixels(*arguments):
        benchmark = load_benchmark(*arguments)
        return replace(benchmark, test=replace(benchmark.test, pixels=None))

    monkeypatch.setattr(runner, "load_benchmark", without_test_pixels)
    options = ["--trials", 3, "--tasks", 2, "--set", "epochs=1", "--set", "backbone=convnet3"]
    code, table, _ = command("tune", "digits", "--method", method, "--out", "tuning", *options)
    assert code == 0 and table.count("best") == 2
    trials = [json.loads(file.read_text()) for file in sorted(Path().glob("tuning/*/results.json"))]
    assert [(t["scored_on"], t["classes_after_task"]) for t in trials] == [
        ("validation", [4, 6])
    ] * 3
    recipe = load_recipe("tuning/tuned.toml")
    protocol, settings = recipe.resolve(recipe.method, {})
    assert (
        settings.model_dump(mode="json")
        == max(trials, key=lambda t: t["last_accuracy"]["cnn"])["settings"]
    )
    assert (protocol.validation, protocol.tasks) == (0, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "frozen"], "no loss weights"),
        (["--method", "alice", "--tasks", "1"], "two tasks or more"),
        (["--method", "alice", "--set", "lambda_gmc=0"], "start at 0"),
        (["--method", "alice", "--out", "mine"], "holds no tuning"),
    ],
)
def test_tuning_mistakes(command, arguments, message):
    Path("mine").mkdir()
    Path("mine/tuned.toml").write_text("precious")
    code, _, error = command("tune", "digits", *arguments)
    assert code == 1 and message in error and not Path("runs").exists()
