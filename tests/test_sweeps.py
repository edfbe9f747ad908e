"""Suites, and running them here and on Ray."""

import json
import os
import signal
from importlib import import_module
from pathlib import Path

import pytest
from support import python, same_tensors, tensors, write_photos

import sril
from sril.experiments.published import _figures, published_for
from sril.sweeps import workers
from sril.sweeps.suite import jobs_of, suite_names

GRID = """
recipes = ["digits"]
methods = ["replay", "sril"]
set = { epochs = 1, finetune_epochs = 1, tasks = 2 }
vary = { lambda_gfd = [1, 2] }
"""
# Its process is killed once, in the second task. With `doomed`, it fails whenever it runs.
FRAGILE = """
import os, pathlib, signal
from sril.extend import Incremental, RehearsalSettings

class FragileSettings(RehearsalSettings):
    doomed: bool = False

class Fragile(Incremental):
    Settings = FragileSettings

    def after_increment(self, task):
        mark = pathlib.Path(__file__).with_name("killed")
        if self.settings.doomed:
            raise ZeroDivisionError("as planned")
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
"""
# The first time, it kills the sweep and goes on working for longer than the test waits.
STUCK = """
import os, pathlib, signal, time
from sril.extend import Incremental, RehearsalSettings

class Stuck(Incremental):
    Settings = RehearsalSettings

    def after_increment(self, task):
        mark = pathlib.Path(__file__).with_name("killed")
        if not mark.exists():
            mark.touch()
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(250)
"""
FRAGILE_GRID = """
recipes = ["digits"]
methods = ["fragile.py"]
set = { epochs = 1, tasks = 2 }
vary = { doomed = [true, false] }
"""


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    monkeypatch.setattr("sril.reports.ANALYSES", [])


def in_this_process(calls, slots):
    return ((index, workers.attempt(call)) for index, call in enumerate(calls))


@pytest.mark.parametrize("name", ["table1", "table2", "table3", "table4", "table5"])
def test_a_table_runs_every_experiment_that_the_paper_reports_in_it(name):
    covered = set()
    for job in jobs_of(name, (), [0], {}):
        each = job.experiment
        images = {"cifar100": 50_000}.get(each.protocol.data, 1_281_167)
        found = published_for(each.recipe, each.method, each.protocol, each.settings, images)
        if found["comparable"]:
            covered |= {
                (found["recipe"], each.method, mean) for mean in found["average_accuracy"].values()
            }
    reported = {
        (entry.recipe, entry.method, float(row["mean"]))
        for entry, rows in _figures().items()
        for row in rows
        if entry.source == f"SRIL paper, Table {name[-1]}"
    }
    assert len(reported) >= 16 and reported <= covered


def test_suites_share_the_folder_of_a_common_run():
    assert {"figures", "methods"} < set(suite_names())
    folders = {
        name: {job.experiment.folder_name for job in jobs_of(name, ["sril"], [0], {})}
        for name in ("table3", "table4", "figures")
    }
    assert [len(each) for each in folders.values()] == [10, 4, 19]
    assert set.intersection(*folders.values()) == {"cifar100-b50-50tasks-sril-order0-seed1"}


def test_a_grid_plans_runs_shares_skips_and_reports(command, monkeypatch):
    monkeypatch.setattr(workers, "run_here", in_this_process)
    monkeypatch.setenv("SRIL_QUIET", "")
    Path("grid.toml").write_text(GRID)
    code, plan, _ = command("sweep", "grid.toml", "--plan")
    assert code == 0 and "3 runs, 0 finished" in plan and not Path("runs").exists()
    assert command("sweep", "grid.toml", "--method", "sril")[0] == 0
    files = sorted(Path("runs").glob("*/results.json"), key=lambda file: file.stat().st_mtime)
    stages = [json.loads(file.read_text())["timings"]["tasks"][0]["stages"][0] for file in files]
    assert len(stages) == 2 and stages[1]["reused"]
    assert "3 runs, 2 finished" in command("sweep", "grid.toml", "--plan")[1]
    code, table, _ = command("sweep", "grid.toml")
    assert code == 0 and "replay" in table and "sril (lambda_gfd=1.0)" in table
    assert Path("runs/grid-report/report.html").exists()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("recipe = ['digits']", [], "did you mean 'recipes'"),
        ("recipes = ['digits']\nvary = { memry = [1] }", [], "did you mean 'memory'"),
        ("recipes = ['digits']\nvary = { memory = [] }", [], "lists no values"),
        ("recipes = ['digits']\nvary = { memory = [-1] }", [], "memory = -1"),
        ("recipes = ['digits']", ["--method", "afc"], "has no method afc; it has sril"),
        ("recipes = ['cifar100-quick']\norders = [3]", [], "0 to 2"),
        ("recipes = ['imagenet100-b50-5tasks']", ["--set", "backbone=resnet8"], "needs --data"),
        (f"recipes = ['digits']\norders = {[*range(101)]}\nseeds = {[*range(100)]}", [], "10,000"),
    ],
    ids=range(8),
)
def test_a_mistake_stops_a_sweep_before_it_starts(command, text, options, message):
    Path("grid.toml").write_text(text)
    code, _, error = command("sweep", "grid.toml", *options)
    assert code == 1 and message in error and not Path("runs").exists()


def test_a_finished_run_on_other_images_is_not_taken_for_this_one(monkeypatch):
    monkeypatch.setattr(workers, "run_here", in_this_process)
    monkeypatch.setenv("SRIL_QUIET", "")
    for split in ("train", "test"):
        write_photos(Path("data", split), dict.fromkeys("ab", 2))
    Path("grid.toml").write_text(
        "recipes = ['digits']\nmethods = ['ncm']\nset = { data = 'folders', first_classes = 1 }"
    )
    assert sril.sweep("grid.toml", data="data")["finished"]
    write_photos(Path("data/train"), {"a": 1}, draw=2)
    with pytest.raises(sril.SrilError, match="other images"):
        sril.sweep("grid.toml", data="data")


def test_a_failure_or_a_killed_worker_stops_no_other_run():
    Path("fragile.py").write_text(FRAGILE)
    Path("grid.toml").write_text(FRAGILE_GRID)
    outcome = sril.sweep("grid.toml", per_device=2)
    assert list(outcome["failed"].values()) == ["ZeroDivisionError: as planned"]
    assert Path("killed").exists()
    sril.run("digits", "fragile.py", out="straight", epochs=1, tasks=2)
    (survivor,) = outcome["finished"]
    assert same_tensors(*(tensors(sril.load(f"{run}/model")) for run in (survivor, "straight")))


def test_ray_retries_a_killed_run_and_gives_each_run_on_a_gpu_a_new_process(monkeypatch, tmp_path):
    ray = pytest.importorskip("ray")

    def fragile_attempt(call):
        """Seed 2 fails, and seed 1 is killed once. Only the last attempt waits for torch."""
        (tmp_path / f"process-{os.getpid()}-{call['seed']}").touch()
        if call["seed"] == 2:
            return "as planned"
        if len([*tmp_path.glob("process-*-1")]) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return import_module("sril.sweeps.workers").attempt(call)

    monkeypatch.setattr(workers, "attempt", fragile_attempt)
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or the other tests starve its workers.
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1, "GPU": 1}')
    Path("grid.toml").write_text("recipes = ['digits']\nmethods = ['ncm']\nseeds = [2, 1]")
    try:
        outcome = sril.sweep("grid.toml", ray="local", device="cpu", tasks=1)
    finally:
        ray.shutdown()
    assert list(outcome["failed"].values()) == ["as planned"]
    assert {row["runs"] for row in outcome["table"]} == {1}
    assert len({mark.name.split("-")[1] for mark in tmp_path.glob("process-*")}) == 3


def test_a_killed_sweep_ends_its_workers_and_can_be_run_again(monkeypatch):
    Path("stuck.py").write_text(STUCK)
    Path("grid.toml").write_text(
        "recipes = ['digits']\nmethods = ['stuck.py']\nset = { epochs = 1, tasks = 2 }"
    )
    # This returns only once the worker, which shares the sweep's output, has ended as well.
    ended = python("import sril; sril.sweep('grid.toml')", timeout=200)
    assert ended.returncode != 0 and Path("killed").exists(), ended.stderr
    monkeypatch.setattr(workers, "run_here", in_this_process)
    monkeypatch.setenv("SRIL_QUIET", "")
    outcome = sril.sweep("grid.toml")
    assert len(outcome["finished"]) == 1 and not outcome["failed"]
