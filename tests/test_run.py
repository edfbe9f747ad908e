"""Benchmark runs: results, resuming, recipes and data sets."""

import json
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import python, same_tensors, tensors, write_photos

import sril
from sril.data.benchmarks import class_order, load_benchmark
from sril.experiments import metrics
from sril.experiments.recipe import built_in_names, load_recipe
from sril.experiments.report import summary_notes
from sril.methods.registry import METHODS
from sril.networks.cifar_resnet import CifarResNet
from sril.training import loop

SHORT = {"epochs": 1, "finetune_epochs": 2, "classes": 6, "reuse_first_task": False}


def test_digits_from_the_command(command, drawn_charts):
    code, table, _ = command("run", "digits", "--out", "run", "--set", "epochs=5")
    results = json.loads(Path("run/results.json").read_text())
    assert code == 0 and f"{results['average_accuracy']['nme']:.2f}" in table
    assert results["classes_after_task"] == [4, 6, 8, 10]
    assert results["settings"]["epochs"] == 5
    assert "<svg" in Path("run/report.html").read_text()
    assert sril.load("run/model").classes == list("0123456789")
    forgetful = sril.run("digits", "finetune", epochs=5, tasks=2)
    assert results["last_accuracy"]["cnn"] > 80 and forgetful["forgetting"]["cnn"] > 50


def test_metrics_match_sums_worked_on_paper():
    predictions = [[0, 1, 2, 3, 0], [0, 1, 2, 5, 5, 5, 6, 7], [0, 8, 8, 8, 8, 5, 6, 8, 8]]
    right = [
        np.split(np.arange(len(guess)) == guess, [5, 8][:task])
        for task, guess in enumerate(predictions)
    ]
    summary = metrics.summarise([{"cnn": metrics.score(flags, False)} for flags in right])
    expected = [[80], [60, 100], [20, 200 / 3, 100]]
    assert summary["accuracy_matrix"]["cnn"] == [pytest.approx(row) for row in expected]
    assert summary["average_accuracy"]["cnn"] == pytest.approx((80 + 75 + 400 / 9) / 3)
    assert summary["last_accuracy"]["cnn"] == pytest.approx(400 / 9)
    assert summary["forgetting"]["cnn"] == pytest.approx((60 + 100 / 3) / 2)
    assert summary["backward_transfer"]["cnn"] == pytest.approx(-(60 + 100 / 3) / 2)
    assert metrics.score(right[1], task_identity=True)["overall"] == pytest.approx(80)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    return sril.run("digits", out=out, device="cpu", **SHORT), tensors(sril.load(out / "model"))


def assert_resumes_to(uninterrupted):
    results = sril.run("digits", out="run", device="cpu", **SHORT)
    assert results["accuracy_matrix"] == uninterrupted[0]["accuracy_matrix"]
    assert same_tensors(tensors(sril.load("run/model")), uninterrupted[1])
    assert not Path("run/checkpoints").exists()


KILLED_IN_THE_FIRST_TASK = f"""
import os, pathlib, sril
from sril.training import loop
loop.Trainer.is_late = lambda *_: True
replace, left = pathlib.Path.replace, [7]
def dying(self, target):
    left[0] -= target.name == "0-main.safetensors"
    return replace(self, target) if left[0] else os._exit(9)
pathlib.Path.replace = dying
sril.run("digits", out="run", device="cpu", **{SHORT})
"""


def stop_as_if_killed(monkeypatch, file, write):
    """Leaves the folder as it stood just before that write of that file, with nothing tidied."""
    replace, writes = Path.replace, []

    def dying(self, target):
        writes.append(target.name)
        if writes.count(file) < write:
            return replace(self, target)
        shutil.copytree("run", "as it stood", ignore=shutil.ignore_patterns("*lock"))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Trainer, "is_late", lambda *_: True)
        patch.setattr(Path, "replace", dying)
        sril.run("digits", out="run", device="cpu", **SHORT)
    shutil.rmtree("run")
    Path("as it stood").rename("run")


def test_a_run_killed_again_and_again_reaches_the_same_weights(uninterrupted, monkeypatch):
    assert python(KILLED_IN_THE_FIRST_TASK).returncode == 9
    stop_as_if_killed(monkeypatch, "1-balancing.safetensors", 3)
    stop_as_if_killed(monkeypatch, "model.json", 1)
    assert_resumes_to(uninterrupted)


def test_resuming_repeats_no_checkpointed_step(uninterrupted, monkeypatch):
    steps, forward = [], loop.Step.forward

    def interruptible(self, *batch):
        steps.append(None)
        if len(steps) == 22:
            raise KeyboardInterrupt
        return forward(self, *batch)

    monkeypatch.setattr(loop.Trainer, "is_late", lambda *_: True)
    monkeypatch.setattr(loop.Step, "forward", interruptible)
    with pytest.raises(KeyboardInterrupt):
        sril.run("digits", out="run", device="cpu", **SHORT)
    assert_resumes_to(uninterrupted)
    stages = [stage for task in uninterrupted[0]["timings"]["tasks"] for stage in task["stages"]]
    assert len(steps) == 1 + sum(stage["steps"] for stage in stages)


def test_other_settings_and_other_peoples_folders_are_refused():
    first = sril.run("digits", "ncm", out="run")
    assert sril.run("digits", "ncm", out="run") == first
    with pytest.raises(sril.SrilError, match="increment = 2, not 3"):
        sril.run("digits", "ncm", out="run", increment=3)
    Path("mine").mkdir()
    Path("mine/results.json").write_text("precious")
    with pytest.raises(sril.SrilError, match="holds no run"):
        sril.run("digits", "ncm", out="mine")
    assert [path.read_text() for path in Path("mine").iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["digitz"], "did you mean 'digits'"),
        (["missing.toml"], "does not exist"),
        (["digits", "--method", "srl"], "did you mean 'sril'"),
        (["digits", "--set", "epoch=1"], "did you mean 'epochs'"),
        (["digits", "--set", "epochs=0"], "epochs = 0"),
        (["digits", "--set", "lr=nan"], "finite"),
        (["digits", "--set", "epochs"], "KEY=VALUE"),
        (["digits", "--set", "memory_total=4"], "minimum is 10"),
        (["digits", "--set", "first_classes=11"], "has 10 classes"),
        (["digits", "--device", "cuda:99"], "no device"),
        (["cifar100-quick", "--order", "3"], "0 to 2"),
        (["cifar100-quick", "--data", "nowhere"], "does not exist"),
        (["cifar100-quick", "--data", "."], "holds no photos"),
    ],
)
def test_a_mistake_is_one_line_before_anything_is_written(command, arguments, message):
    code, out, error = command("run", *arguments)
    assert (code, out, error.count("\n")) == (1, "", 1) and message in error
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends = 'digits'\nincrment = 2", "did you mean 'increment'"),
        ("extends = 'digits'\n[settings]\nmemry = 2", "did you mean 'memory'"),
        ("data = 'digits'", "'first_classes' is missing"),
        ("extends = 'mine.toml'", "extends itself"),
        ("data = ", "not valid TOML"),
    ],
)
def test_malformed_recipes(text, message):
    Path("mine.toml").write_text(text)
    with pytest.raises(sril.SrilError, match=message):
        sril.run("mine.toml")


@pytest.mark.parametrize("name", [name for name in built_in_names() if "online" not in name])
def test_every_offline_recipe_suits_every_method(name):
    recipe = load_recipe(name)
    backbones = {recipe.resolve(method, {})[1].backbone for method in METHODS}
    assert backbones == {recipe.settings["backbone"]}
    assert recipe.resolve("sril", {"epochs": 3})[1].schedule(first_task=True).epochs == 3


def test_the_papers_protocols_and_orders():
    for tasks in (5, 10, 25, 50):
        protocol, settings = load_recipe(f"cifar100-b50-{tasks}tasks").resolve("sril", {})
        assert len(protocol.task_ends(100)) == tasks + 1
        assert (settings.epochs, settings.holdout, settings.max_delta) == (160, 0, None)
    orders = [class_order("cifar100", 100, order) for order in range(3)]
    assert orders[0][:3] == [87, 0, 52] and all(sorted(o) == list(range(100)) for o in orders)


def test_a_users_recipe_on_folders(tmp_path):
    write_photos(tmp_path / "data/train", dict.fromkeys("abc", 6))
    write_photos(tmp_path / "data/val", dict.fromkeys("abc", 2), draw=1)
    Path("mine.toml").write_text(
        "\ufeffdata = 'folders'\nfirst_classes = 2\nincrement = 5\nmethod = 'discriminant'\n"
        "[settings]\nbackbone = 'resnet8'",
        "utf-8",
    )
    assert sril.run("mine.toml", data="data")["classes_after_task"] == [2, 3]
    write_photos(tmp_path / "data/train", {"a": 1}, draw=2)
    with pytest.raises(sril.SrilError, match="other images"):
        sril.run("mine.toml", data="data")


@pytest.fixture
def official_cifar(tmp_path):
    """One image a class, in both official formats."""
    planes = np.random.default_rng(0).integers(0, 256, (100, 3072), dtype=np.uint8)
    labels, names = list(range(99, -1, -1)), [f"class{label:02}" for label in range(100)]
    pickled, binary = tmp_path / "a/cifar-100-python", tmp_path / "b/cifar-100-binary"
    pickled.mkdir(parents=True)
    binary.mkdir(parents=True)
    (pickled / "meta").write_bytes(pickle.dumps({"fine_label_names": names}))
    (binary / "fine_label_names.txt").write_text("\n".join(names))
    for split in ("train", "test"):
        (pickled / split).write_bytes(pickle.dumps({"data": planes, "fine_labels": labels}))
        records = np.column_stack([np.zeros(100), labels, planes]).astype(np.uint8)
        (binary / f"{split}.bin").write_bytes(records.tobytes())
    with tarfile.open("cifar-100-python.tar.gz", "w:gz") as archive:
        archive.add(pickled, pickled.name)
    return planes


@pytest.mark.parametrize("place", ["a", "a/cifar-100-python", "b", ".", "cifar-100-python.tar.gz"])
def test_cifar_as_distributed(official_cifar, place):
    benchmark = load_benchmark("cifar100", Path(place), 32)
    assert benchmark.train.labels[0] == 99 and benchmark.class_names[99] == "class99"
    assert benchmark.test.read()[0, 0, 1].tolist() == official_cifar[0, 1::1024].tolist()


def test_a_shortened_run_shows_the_published_figure_as_not_comparable(official_cifar):
    results = sril.run("cifar100-b50-5tasks", "ncm", data="a", out="run", backbone="resnet8")
    assert results["class_order"] == class_order("cifar100", 100, 0)
    assert results["published"]["average_accuracy"] == {"cnn": 66.21, "nme": 67.13}
    assert "not comparable" in Path("run/report.html").read_text()
    with_nme = results | {"average_accuracy": {"nme": 60}}
    assert not summary_notes(results) and "head_radius=3" in summary_notes(with_nme)[0]


def test_damaged_cifar(official_cifar):
    Path("a/cifar-100-python/train").write_bytes(pickle.dumps(shutil.rmtree))
    Path("b/cifar-100-binary/test.bin").unlink()
    for place, message in (("a", "not image data"), ("b", "lacks 'test.bin'")):
        with pytest.raises(sril.SrilError, match=message):
            load_benchmark("cifar100", Path(place), 32)


def test_help_does_not_import_torch():
    code = "import sys, sril.cli\ntry: sril.cli.main()\nfinally: print('torch' in sys.modules)"
    shown = python(code, "--help").stdout
    assert "predict" in shown and shown.endswith("False\n")


def test_a_frozen_method_embeds_each_test_image_once_and_scores_the_same(monkeypatch):
    embedded, features = [], CifarResNet.features
    monkeypatch.setattr(
        CifarResNet, "features", lambda self, x: embedded.append(len(x)) or features(self, x)
    )
    results = sril.run("digits", "ncm", out="kept", reuse_embeddings=False)
    assert sum(embedded) == 1797
    monkeypatch.setattr("sril.experiments.scoring._MOST_BYTES_KEPT", 0)
    anew = sril.run("digits", "ncm", out="anew", reuse_embeddings=False)
    assert anew["accuracy_matrix"] == results["accuracy_matrix"]
    assert sum(embedded) > 2 * 1797
