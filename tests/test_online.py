"""Runs in which each image is seen once."""

import csv
from pathlib import Path
from statistics import fmean

import pytest
from pytest import approx
from support import same_tensors, tensors

import sril
from sril.experiments.experiment import Experiment
from sril.extend import Replaying
from sril.methods.rehearsal.derpp import DarkExperience
from sril.methods.rehearsal.er import Er
from sril.reports.figures import ANALYSES
from sril.training import loop

SHORT = {
    "online": True,
    "measurements": 4,
    "first_classes": 2,
    "tasks": 2,
    "shots": 21,
    "validation": 0.5,
    "backbone": "convnet3",
    "precision": "float32",
}


def experiment(recipe, method=None, **changes):
    return Experiment.of(recipe, method, None, 1, changes)


def test_each_image_is_in_one_step_and_memory_follows_every_step(monkeypatch):
    batches, forward = [], DarkExperience.forward
    monkeypatch.setattr(DarkExperience, "forward", lambda s, b: batches.append(b) or forward(s, b))
    results = sril.run("digits", "derpp", out="run", memory_total=1000, crop="none", **SHORT)
    taught = results["images_seen"][-1]
    assert sum(len(batch.ids.unique()) for batch in batches) == taught
    assert sril.load("run/model").info()["stored_images"] == taught
    seen = set()
    for batch in batches:
        assert [len(each.images) for each in (batch, *batch.replayed)] == [10, 10, 10]
        old = {image.numpy().tobytes() for image in batch.replayed[0].images}
        assert old <= seen if seen else not batch.replayed[0].weight
        new = {image.numpy().tobytes() for image in batch.images}
        assert seen.isdisjoint(new)
        seen |= new
    curve = results["anytime_curve"]["cnn"]
    assert len(curve) == 4 and curve[-1] == approx(results["last_accuracy"]["cnn"])
    assert results["anytime_accuracy"] == {"cnn": fmean(curve)}


def test_neither_a_kill_nor_measuring_changes_a_run(monkeypatch):
    whole = sril.run("digits", "agem", out="whole", **SHORT)
    sril.run("digits", "agem", out="once", **SHORT | {"measurements": 1})
    steps, forward = [], loop.Step.forward

    def dying(self, *batch):
        steps.append(None)
        if len(steps) in (11, 18):
            raise KeyboardInterrupt
        return forward(self, *batch)

    monkeypatch.setattr(loop.Trainer, "is_late", lambda *_: True)
    monkeypatch.setattr(loop.Step, "forward", dying)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            sril.run("digits", "agem", out="killed", **SHORT)
    resumed = sril.run("digits", "agem", out="killed", **SHORT)
    assert resumed["anytime_curve"] == whole["anytime_curve"]
    first, *others = (tensors(sril.load(f"{run}/model")) for run in ("whole", "once", "killed"))
    assert all(same_tensors(first, other) for other in others)


def test_reports_show_the_anytime_accuracy(command, monkeypatch):
    monkeypatch.setattr("sril.reports.ANALYSES", [a for a in ANALYSES if a.name == "anytime"])
    results = sril.run("digits", "ewc", out="runs/online", task_identity=True, **SHORT)
    assert results["anytime_curve"]["cnn"][-1] == approx(results["last_accuracy"]["cnn"])
    sril.run("digits", "ncm", out="runs/offline", tasks=1)
    figure = f"{results['anytime_accuracy']['cnn']:.2f}"
    code, printed, _ = command("report", "runs", "--metric", "anytime_accuracy")
    assert code == 0 and printed.count("Anytime") == 1 and figure in printed
    for file in (
        "report/paper.tex",
        "report/table.tex",
        "report/report.html",
        "runs/online/report.html",
    ):
        assert figure in Path(file).read_text("utf-8")
    assert len([*Path("report").glob("*-anytime.pdf")]) == 1
    rows = csv.DictReader(Path("report/table.csv").read_text("utf-8-sig").splitlines())
    assert [bool(row["anytime_accuracy"]) for row in rows] == [False, True]
    with pytest.raises(sril.SrilError, match="none of these is online"):
        sril.report("runs/offline", metric="anytime_accuracy")


def test_an_offline_schedule_gives_way_and_an_online_one_holds():
    Path("inherits.toml").write_text('extends = "cifar100-b0-10tasks"\nonline = true')
    for run in (
        experiment("inherits.toml", "replay"),
        experiment("cifar100-b0-10tasks", "replay", online=True),
    ):
        chosen = run.settings
        assert (run.method, chosen.epochs, chosen.batch_size) == ("er", 1, 10)
        assert (chosen.decay, chosen.memory_total) == ("constant", 2000)
    Path("own.toml").write_text('extends = "inherits.toml"\n[settings]\nbatch_size = 32')
    assert experiment("own.toml", "lwf").settings.batch_size == 32


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        *[
            (name, {}, "cannot run with online = true; these can")
            for name in ("sril", "joint", "ncm", "si", "replay+cwi")
        ],
        ("er", {"epochs": 2}, "leave epochs = 2 out"),
        ("er", {"online": False, "measurements": 3}, "no effect without online"),
    ],
)
def test_what_cannot_be_honoured_is_refused(method, changes, message):
    with pytest.raises(sril.SrilError, match=message):
        experiment("cifar100-online", method, **changes)


def test_a_method_that_takes_a_second_pass_is_stopped():
    class Twice(Er):
        def train_task(self, task):
            for _ in range(2):
                Replaying.train_task(self, task)

    with pytest.raises(sril.SrilError, match="allows one pass"):
        sril.run("digits", Twice, out="run", **SHORT)
