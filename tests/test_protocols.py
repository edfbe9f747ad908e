"""The recipe keys that cut a data set into tasks."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import write_photos

import sril
from sril.data.benchmarks import class_order, load_benchmark
from sril.experiments.experiment import Experiment
from sril.experiments.tasks import Tasks
from sril.sweeps.suite import jobs_of

digits = cache(lambda: load_benchmark("digits", None, 8))


def tasks_of(seed=1, benchmark=None, **keys):
    protocol = Experiment.of("digits", "ncm", None, seed, keys).protocol
    return Tasks.of(benchmark or digits(), protocol, 0, seed)


def sizes(tasks, split="train"):
    return [n for task in tasks.data for n in np.bincount(getattr(task, split).labels).tolist()]


def test_the_equal_splits_are_pycils():
    assert class_order("cifar100", 100, 1993)[:4] == [68, 56, 78, 8]
    assert class_order("cub200", 200, 1993)[:4] == [168, 136, 51, 9]
    for tasks in (5, 10, 20):
        run = Experiment.of(f"cifar100-b0-{tasks}tasks", "icarl", None, 1, {})
        run.require_order()
        assert run.protocol.task_ends(100) == list(range(100 // tasks, 101, 100 // tasks))
        assert (run.order, run.settings.quota(30)) == (1993, 66)
    rates = run.settings.schedule(first_task=True).rates(170)
    assert rates[[79, 80, 119, 120]].tolist() == pytest.approx([0.1, 0.01, 0.01, 0.001])
    Path("grid.toml").write_text("recipes = ['digits', 'cifar100-b0-5tasks']")
    assert [job.experiment.order for job in jobs_of("grid.toml", (), (), {})] == [0, 1993]


def test_listed_classes_in_uneven_tasks():
    tasks = tasks_of(class_order=[7, "3", 9, 0, 1, 5], first_classes=2, increment=[3, 1])
    assert [task.names for task in tasks.data] == [["7", "3"], ["9", "0", "1"], ["5"]]
    fives = digits().test[digits().test.labels == 5]
    assert np.array_equal(tasks.data[2].test.read(), fives.read())
    assert tasks_of(increment=[3, 2, 1], classes=8).ends == [4, 7, 8]


def test_shots_and_imbalance_thin_only_the_training_images():
    whole, few = tasks_of(), tasks_of(shots=5)
    assert sizes(few) == sizes(whole)[:4] + [5] * 6
    drawn = [tasks_of(seed, shots=5).data[1].train.fingerprint() for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    tail = tasks_of(imbalance=0.01, imbalance_ranks="ordered")
    assert sizes(tail) == [int(n * 0.01 ** (i / 9)) for i, n in enumerate(sizes(whole))]
    shuffled = sizes(tasks_of(imbalance=0.01))
    assert shuffled != sorted(shuffled, reverse=True) and min(shuffled) == 1
    assert sizes(tasks_of(imbalance=0.01, tasks=2)) == shuffled[:6]
    both = tasks_of(imbalance=0.01, shots=5)
    assert sizes(both) == shuffled[:4] + [min(n, 5) for n in shuffled[4:]]
    assert sizes(both, "test") == sizes(whole, "test")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"class_order": [1, 2, 3, "1"]}, "listed twice"),
        ({"class_order": [1, 10]}, "from 0 to 9"),
        ({"class_order": ["cat"]}, "unknown class 'cat'"),
        ({"increment": [4, 3]}, "add up to 11"),
        ({"increment": [2, 0]}, "increment"),
        ({"imbalance_ranks": "ordered"}, "no effect"),
        ({"domains": ["a"], "increment": 2}, "leave increment out"),
        ({"data": "cub"}, "did you mean 'cub200'"),
    ],
)
def test_a_mistaken_protocol_is_named(keys, message):
    with pytest.raises(sril.SrilError, match=message):
        tasks_of(**keys)


def test_a_number_that_is_another_classes_name_is_refused():
    for split in ("train", "test"):
        write_photos(Path("data", split), dict.fromkeys("123", 1))
    with pytest.raises(sril.SrilError, match="in quotes"):
        tasks_of(benchmark=load_benchmark("folders", Path("data"), 8), class_order=[2, 1])


@pytest.mark.parametrize("stream", [False, True])
def test_domains_from_folders(stream):
    for draw, domain in enumerate(["photo", "sketch"]):
        write_photos(Path("data", domain, "train"), dict.fromkeys("abc", 5), draw)
        write_photos(Path("data", domain, "test"), dict.fromkeys("abc", 2), draw + 2)
    keys = {"data": "folders", "domains": ["sketch", "photo"], "shots": 2, "stream": stream}

    def run(**more):
        return sril.run("digits", "ncm", data="data", out="run", order=2, overrides=keys | more)

    results = run()
    assert results["classes_after_task"] == [3, 3] and not results["task_identity"]
    learner = sril.load("run/model")
    assert [event["photos"] for event in learner._model.record.history] == [15, 6]
    each = [learner.evaluate(f"data/{domain}").accuracy for domain in keys["domains"]]
    assert results["accuracy_matrix"]["ncm"][-1] == pytest.approx(each)
    with pytest.raises(sril.SrilError, match="domains = "):
        run(domains=["photo", "sketch"])
    for split in ("train", "test"):
        write_photos(Path("data/photo", split), {"d": 1})
    with pytest.raises(sril.SrilError, match="'d' is in only one of the domains"):
        run()
