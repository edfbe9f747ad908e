"""Researchers' own methods, and joining plug-ins to hosts."""

import json
import shutil
from pathlib import Path

import pytest
from support import TINY, labelled, quick_learner

import sril
from sril.extend import Incremental, RehearsalSettings
from sril.methods import registry

EXAMPLE = Path(__file__).parents[1] / "examples/anchored.py"
SHORT = ["--set", "epochs=1", "--set", "tasks=2"]


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_the_example_is_short_and_conforms(command):
    assert len(EXAMPLE.read_text().splitlines()) < 50
    code, out, _ = command("check", EXAMPLE)
    assert code == 0 and "resumes exactly" in out and "skipped" not in out


def test_a_file_runs_with_a_plug_in_and_its_model_opens_only_with_the_code(command, monkeypatch):
    assert command("run", "digits", "--method", f"{EXAMPLE}+cwi", "--out", "run", *SHORT)[0] == 0
    results = json.loads(Path("run/results.json").read_text())
    signals = results["timings"]["tasks"][1]["stages"][0]["means"]
    assert (
        results["method"] == "anchored+cwi" and signals["anchor"] > 0 and "interpolated" in signals
    )
    registry._registered.clear()
    code, _, error = command("info", "run/model")
    assert code == 1 and "SRIL_METHODS=FILE.py" in error and "damaged" not in error
    monkeypatch.setenv("SRIL_METHODS", str(EXAMPLE))
    assert command("info", "run/model")[0] == 0


def test_an_edited_method_is_not_given_its_old_results(command):
    shutil.copy(EXAMPLE, "mine.py")
    Path("mine.toml").write_text(
        "extends = 'digits'\nmethod = 'mine.py'\n[settings]\nlambda_anchor = 1"
    )
    assert command("run", "mine.toml", "--out", "run", *SHORT)[0] == 0
    Path("mine.py").write_text(EXAMPLE.read_text().replace("seen.old", "seen.new"))
    assert "method_code" in command("run", "mine.toml", "--out", "run", *SHORT)[2]


def test_a_file_is_tuned_and_teaches_a_model_twice(command, pets):
    found = sril.tune("digits", EXAMPLE, trials=1, tasks=2, epochs=1)
    for options in (TINY, ["--set", "lr_drops=[0.5, 0.75]"]):
        registry._registered.clear()
        assert (
            command("learn", "m", pets, "--method", EXAMPLE, "--set", "epochs=1", *options)[0] == 0
        )
    registry._registered.clear()
    assert sril.run(found["recipe"], tasks=1)["method"] == "anchored"


def test_an_installed_entry_point(monkeypatch, tmp_path, command):
    shutil.copy(EXAMPLE, "lab_methods.py")
    Path("lab-1.0.dist-info").mkdir()
    Path("lab-1.0.dist-info/METADATA").write_text("Name: lab\nVersion: 1.0\n")
    Path("lab-1.0.dist-info/entry_points.txt").write_text(
        "[sril.methods]\nlab = lab_methods:Anchored\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert quick_learner("lab").info()["settings"]["lambda_anchor"] == 5
    assert "embeddings held in place" in command("list")[1]


def test_a_model_folder_cannot_name_a_file_to_run():
    learner = quick_learner()
    learner.learn(*labelled({"a": 2, "b": 2}))
    learner.save("model")
    Path("trap.py").write_text("open('ran', 'w')")
    index = Path("model/model.json")
    index.write_text(index.read_text().replace('"discriminant"', '"trap.py"'))
    with pytest.raises(sril.SrilError, match="unknown method"):
        sril.load("model")
    assert not Path("ran").exists()


def test_the_check_catches_state_that_is_not_saved(monkeypatch):
    class Forgetful(Incremental):
        Settings = RehearsalSettings
        turns = 0

        def train_task(self, task):
            super().train_task(task)
            self.turns += 1
            self.network.head.bias.data += self.turns

    from sril.conformance.checks import resumes_exactly

    monkeypatch.setattr("sril.conformance.CHECKS", [resumes_exactly])
    with pytest.raises(sril.SrilError, match="resumes exactly: the weights differ"):
        sril.check(Forgetful)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("geodl", "name its host first"),
        ("podnet+lucir", "not a plug-in"),
        ("podnet+geodel", "did you mean 'geodl'"),
        ("afc+geodl", "its hosts are lucir, podnet$"),
        ("sril+cwi", "already in sril"),
        ("podnet+dde+dde", "already in"),
        ("finetune+mnemonics", "does not suit"),
        ("missing.py", "does not exist"),
        ("empty.py", "must define one method"),
        ("sril.py", "is built in"),
    ],
)
def test_names_that_make_no_method(name, message):
    Path("empty.py").touch()
    shutil.copy(EXAMPLE, "sril.py")
    with pytest.raises(sril.SrilError, match=message):
        sril.Learner(name, "resnet8")


def test_plug_ins_stack_in_any_order_and_take_their_hosts_table():
    Path("mine.toml").write_text(
        "extends = 'digits'\n[methods.lucir]\nlambda_embedding = 2\n[methods.dde]\nneighbours = 1"
    )
    results = sril.run("mine.toml", "lucir + geodl+dde", epochs=1, tasks=2)
    assert results["method"] == "lucir+dde+geodl"
    assert (results["settings"]["lambda_embedding"], results["settings"]["neighbours"]) == (2, 1)
