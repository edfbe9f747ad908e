"""Researchers' own methods, and joining plug-ins to hosts."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import TINY, labelled, quick_learner
from torch.nn import functional as F

import sril
from sril.conformance import checks
from sril.extend import Addition, Imprinting, Increment, Incremental, Plugin, logit_mse, register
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


class Forgetful(Incremental):
    turns = 0

    def train_task(self, task):
        super().train_task(task)
        self.turns += 1
        self.network.head.bias.data += self.turns


class Hoarder(Incremental):
    """Keeps something of every image, in a buffer of its own."""

    def __init__(self, settings, backbone):
        super().__init__(settings, backbone)
        self.register_buffer("hoard", torch.zeros(0))

    def kept(self, pixels):
        return pixels

    def update_memory(self, task):
        self.hoard = torch.cat([self.hoard, self.kept(torch.tensor(task.images.read()).float())])


class FlatHoarder(Hoarder):
    def kept(self, pixels):
        return pixels.movedim(3, 1).flatten(1) / 255


class ColourHoarder(Hoarder):
    def kept(self, pixels):
        return pixels.mean((1, 2))


def distilling_by(loss):
    class Matching(Increment):
        def terms(self, seen, losses):
            self.weigh(matching=1)
            return {"matching": loss(seen.student.logits, seen.teacher.logits, self.is_old)}

    class Distilling(Incremental):
        def increment(self, task, teacher):
            return Matching(self.network, teacher, task)

    return Distilling


@pytest.mark.parametrize(
    ("method", "check", "message"),
    [
        (Forgetful, checks.resumes_exactly, "the weights differ"),
        (Hoarder, checks.keeps_its_memory_within_bounds, "stores 14 images.* allow 9"),
        (FlatHoarder, checks.keeps_its_memory_within_bounds, "images that it does not count"),
        (ColourHoarder, checks.keeps_its_memory_within_bounds, "grows with each image"),
        (Hoarder, checks.undoes_and_forgets, "keeps a forgotten class's images"),
        (FlatHoarder, checks.undoes_and_forgets, "keeps a forgotten class's images"),
        (
            distilling_by(lambda own, other, _: F.mse_loss(own, other)),
            checks.keeps_padding_out_of_its_loss,
            "logit_mse",
        ),
        (
            distilling_by(lambda own, other, old: 1e4 * F.mse_loss(own * old, other * old)),
            checks.keeps_padding_out_of_its_loss,
            "logit_mse",
        ),
    ],
)
def test_the_check_catches_a_faulty_method(method, check, message, monkeypatch):
    monkeypatch.setattr("sril.conformance.CHECKS", [check])
    with pytest.raises(sril.SrilError, match=message):
        sril.check(method)


def test_logit_mse_is_over_the_chosen_classes(monkeypatch):
    own, other = torch.tensor([[[1.0, 2, 5, -1e4]], [[0.0, 5, -1e4, -1e4]]])
    assert logit_mse(own, other, torch.arange(4) < 2) == 5
    monkeypatch.setattr("sril.conformance.CHECKS", [checks.keeps_padding_out_of_its_loss])
    assert sril.check(distilling_by(logit_mse)) == ["keeps padding out of its loss"]


@pytest.mark.parametrize(
    ("method", "said"), [(Hoarder, "holds 8 photos"), (FlatHoarder, "cannot be known")]
)
def test_info_does_not_deny_what_a_methods_own_buffer_may_hold(method, said, command):
    learner = quick_learner(register(method))
    learner.learn(*labelled({"a": 4, "b": 4}))
    learner.save("model")
    assert said in command("info", "model")[1]


def test_a_plug_in_of_your_own_adds_a_term():
    class Shrinking(Addition):
        def terms(self, objective, seen):
            return {"length": seen.student.embedding.norm(dim=1).mean()}

    class Short(Plugin):
        def add_to_objective(self, task, objective):
            objective.additions.append(Shrinking())
            objective.weigh(length=2)

    class Plain(Imprinting):
        pass

    learner = quick_learner(f"{register(Plain)}+{register(Short)}", epochs=1)
    for names in ("ab", "c"):
        learner.learn(*labelled(dict.fromkeys(names, 4)))
    main, balancing = learner.info()["history"][1]["stages"]
    means = main["means"]
    assert means["loss"] == pytest.approx(means["classification"] + 2 * means["length"])
    assert balancing["name"] == "balancing"


def test_the_examples_in_the_reference_run_and_it_names_all_of_extend():
    reference = (EXAMPLE.parents[1] / "docs/extend.md").read_text()
    assert [name for name in sril.extend.__all__ if name not in reference] == []
    method, replaying, plugin = re.findall(r"```python\n(.*?)```", reference, re.DOTALL)
    Path("realigned.py").write_text(method)
    Path("short.py").write_text(plugin)
    learner = quick_learner(registry.choose_method("realigned.py+short.py"), epochs=1)
    for names in ("ab", "c"):
        learner.learn(*labelled(dict.fromkeys(names, 4)))
    main, align = learner.info()["history"][1]["stages"]
    assert main["means"]["length"] > 0 and (align["name"], align["steps"]) == ("align", 5)
    Path("held.py").write_text(replaying)
    learner = quick_learner(registry.choose_method("held.py"))
    learner.learn(*labelled({"a": 4, "b": 4}))
    assert learner._model.method.memory.extra("embeddings").values.norm(dim=1).min() > 0


def test_a_plug_in_written_as_a_mixin_is_refused():
    with pytest.raises(sril.SrilError, match="Plugin alone"):
        type("Mixin", (Plugin, Incremental), {})
    register(type("Mixin", (Plugin,), {"increment": lambda *_: None}))
    with pytest.raises(sril.SrilError, match="increment would never run"):
        sril.Learner("podnet+mixin", "resnet8")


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
