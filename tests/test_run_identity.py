"""Nothing is reused across different images, weights or code; a run's model answers as it did."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from support import pictures, python

import sril
from sril.code_identity import objects_digest
from sril.data import file_keys
from sril.data.benchmarks import load_benchmark
from sril.data.streaming import PhotoFiles
from sril.errors import SrilError
from sril.experiments import run_folder
from sril.methods import registry
from sril.sweeps.plan import plan
from sril.sweeps.suite import jobs_of
from sril.training import execution, loop

FOLDERS = {"data": "folders", "first_classes": 2, "increment": 1, "image_size": 16}
SHORT = {"backbone": "convnet3", "epochs": 1, "tasks": 1}


@pytest.fixture(autouse=True)
def _nothing_shared(monkeypatch, tmp_path):
    monkeypatch.setenv("SRIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SRIL_QUIET", raising=False)
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(sys, "path", [*sys.path])


def write_data(root, classes="abc"):
    """Wide photos, whose sides show another class. Their file names are always the same."""
    for split, count, draw in (("train", 6, 0), ("test", 4, 1)):
        for folder, name in zip("abc", classes, strict=True):
            Path(root, split, folder).mkdir(parents=True, exist_ok=True)
            for number, centre in enumerate(pictures(name, count, draw)):
                side = pictures("abc"[number % 3], 1, draw)[0]
                Image.fromarray(np.hstack([side, centre, side])).save(
                    f"{root}/{split}/{folder}/{number}.png"
                )
    return root


def on_folders(data, out, method="replay", **changes):
    overrides = FOLDERS | {"backbone": "convnet3", "stream": True} | changes
    overrides |= {"epochs": 1} if method == "replay" else {}
    return sril.run("digits", method, data=data, out=out, overrides=overrides)


def reused(results):
    return results["timings"]["tasks"][0]["stages"][0]["reused"]


def test_streamed_photos_are_known_by_their_content():
    first, second = write_data("first"), write_data("second", "xyz")
    results = on_folders(first, "a")
    assert reused(on_folders(shutil.copytree(first, "copy"), "b"))
    assert reused(on_folders(shutil.make_archive("first", "zip", first), "zipped"))
    other = on_folders(second, "c")
    assert not reused(other) and other["images"] != results["images"]
    assert not reused(on_folders(first, "d", stream=False))
    with pytest.raises(SrilError, match="other images"):
        on_folders(second, "a")
    learner = sril.load("a/model")
    assert learner.learn(first).repeats == 18
    assert learner.forget(photos="first/train/a/0.png").startswith("Forgot 1 photo")


def test_a_files_key_is_remembered_until_the_file_changes(monkeypatch):
    files = [Path("a.png"), Path("b.png")]
    for file in files:
        file.write_text(file.name)
    read, original = [], file_keys.read_encoded
    monkeypatch.setattr(file_keys, "read_encoded", lambda f: read.append(f) or original(f))
    keys = PhotoFiles.labelled([files], 8).keys
    monkeypatch.setattr(file_keys, "_SETTLED_AFTER_SECONDS", 0)
    for _ in range(2):
        assert np.array_equal(PhotoFiles.labelled([files], 8).keys, keys)
    assert len(read) == 4
    files[0].write_text("b.png")
    os.utime(files[0], (0, 0))
    assert np.array_equal(PhotoFiles.labelled([files], 8).keys, keys[[1, 1]])


def test_replaced_weights_are_another_run(capsys):
    def run(out, seed):
        torch.manual_seed(seed)
        save_file(timm.create_model("test_resnet").state_dict(), "w.safetensors")
        return sril.run(
            "digits", "ncm", out=out, backbone="test_resnet", weights=Path("w.safetensors"), tasks=1
        )

    first = run("runs/a", 0)
    assert "not run again" not in capsys.readouterr().err
    assert run("runs/a", 0) == first and "not run again" in capsys.readouterr().err
    with pytest.raises(SrilError, match="other pretrained weights"):
        run("runs/a", 1)
    run("runs/b", 1)
    assert [row["runs"] for row in sril.report("runs")] == [1, 1]


def test_a_run_says_when_sril_itself_has_changed(monkeypatch, capsys):
    results = on_folders(write_data("data"), "run", "ncm")
    assert on_folders("data", "run", "ncm") == results and "warning" not in capsys.readouterr().err
    monkeypatch.setattr(run_folder, "package_digest", lambda: "edited")
    assert on_folders("data", "run", "ncm") == results
    assert "sril's own code has changed" in capsys.readouterr().err


CELL = """
from sril.extend import Incremental, RehearsalSettings
from sril.extend import Objective

SCALE = 1.0
def scaled(loss):
    return SCALE * loss

class Scaled(Objective):
    def forward(self, batch):
        return {"loss": scaled(super().forward(batch)["loss"])}

class Mine(Incremental):
    Settings = RehearsalSettings

    def stage(self, name, objective, *others):
        return super().stage(name, Scaled(objective.network), *others)
"""


def notebook(source):
    exec(source, cell := {"__name__": "notebook"})
    return cell["Mine"]


def test_an_edited_notebook_class_reuses_nothing():
    first = sril.run("digits", notebook(CELL), **SHORT)
    assert sril.run("digits", notebook("\n# Run again.\n" + CELL), **SHORT) == first
    assert reused(sril.run("digits", notebook(CELL), out="again", **SHORT))
    for edited in (CELL.replace("1.0", "0.5"), CELL.replace("SCALE * loss", "loss * loss")):
        assert not reused(sril.run("digits", notebook(edited), **SHORT))
    assert len(list(Path("runs").iterdir())) == 3


def test_a_stages_companions_are_part_of_its_identity():
    source = """
import dataclasses, torch
from sril.extend import Incremental, RehearsalSettings

class Mine(Incremental):
    Settings = RehearsalSettings

    def stage(self, *given):
        stage = super().stage(*given)
        rows = torch.full((len(stage.images), 1), ROW)
        return dataclasses.replace(stage, companions=lambda epoch: rows)
"""
    runs = (
        sril.run("digits", notebook(source.replace("ROW", row)), out=out, **SHORT)
        for row, out in ("0a", "0b", "1c")
    )
    assert [*map(reused, runs)] == [False, True, False]


VALUES = """
import dataclasses, functools, logging, numpy, pathlib, re, torch
from sril.extend import RehearsalSettings
class Options(RehearsalSettings):
    weight: float = 3
@dataclasses.dataclass
class Held:
    rate: float = 4
@functools.cache
def table(): return 5
def make(factor):
    @torch.no_grad()
    def use(x=6): return factor, x, kept, table(), Options, logging.getLogger("a"), log
    return use
log = logging.getLogger("mine")
kept = {"a", "b", "c"}, torch.tensor([7.0]), numpy.array([8]), Held(), re.compile("9")
class Mine:
    use = staticmethod(make(2))
"""


def test_all_that_a_class_uses_counts_and_is_read_alike_in_every_process():
    versions = [VALUES, *(VALUES.replace(digit, "0") for digit in "2456789")]
    digests = [objects_digest([notebook(source)]) for source in versions]
    assert len(set(digests)) == len(versions)
    code = (
        "import sys; from sril.code_identity import objects_digest; "
        "exec(sys.argv[1], cell := {'__name__': 'notebook'}); cell['Options'](); "
        "print(objects_digest([cell['Mine']]))"
    )
    assert python(code, VALUES).stdout.strip() == digests[0]


def test_code_that_cannot_be_read_never_matches(capsys):
    kind = notebook("class Mine:\n    source = (n for n in range(3))")
    assert objects_digest([kind]) != objects_digest([kind])
    assert "nothing is reused" in capsys.readouterr().err


@pytest.mark.parametrize("inside_a_function", [False, True])
def test_a_method_file_imports_its_own_neighbours_as_they_are_now(inside_a_function):
    def first_loss(folder, scale):
        Path(folder, "helpers").mkdir(parents=True, exist_ok=True)
        Path(folder, "helpers/__init__.py").write_text("from .deep import SCALE")
        Path(folder, "helpers/deep.py").write_text("from constants import SCALE")
        Path(folder, "constants.py").write_text(f"SCALE = {scale}")
        source = CELL.replace(
            "SCALE = 1.0", "" if inside_a_function else "from helpers import SCALE"
        )
        if inside_a_function:
            source = source.replace(
                "    return SCALE", "    from helpers import SCALE\n    return SCALE"
            )
        Path(folder, "mine.py").write_text(source)
        results = sril.run("digits", f"{folder}/mine.py", **SHORT, lr=1e-12)
        return results["timings"]["tasks"][0]["stages"][0]["means"]["loss"]

    losses = [
        first_loss("lab", 1),
        first_loss("lab", 2),
        first_loss("other", 4),
        first_loss("lab", 3),
    ]
    assert np.divide(losses, losses[0]) == pytest.approx([1, 2, 4, 3], rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("streamed", {}),
        ("folders", {"stream": False}),
        ("conditions", {"first_classes": None, "increment": None, "conditions": ["clear"]}),
        ("by task", {"task_identity": True, "first_classes": 3}),
        ("arrays", {}),
    ],
)
def test_a_runs_model_sees_the_pixels_that_the_run_saw(kind, changes):
    if kind == "arrays":
        results = sril.run("digits", "ncm", out="run", backbone="convnet3", image_size=16)
        seen, small = (load_benchmark("digits", None, side).test for side in (16, 8))
        photos = list(small.read())
    else:
        method = "frozen" if kind == "by task" else "ncm"
        results = on_folders(write_data("data"), "run", method, **changes)
        seen = load_benchmark("folders", Path("data"), 16, kind != "folders").test
        photos = sorted(Path("data/test").glob("*/*"))
    learner = sril.load("run/model")
    labels = [learner.classes[label] for label in seen.labels]
    task = next(iter(learner.tasks), None)
    evaluation = learner.evaluate(photos, labels, task=task)
    assert evaluation.accuracy == pytest.approx(next(iter(results["last_accuracy"].values())))
    found = learner._predictor(task).with_photos(sril.data.sources.unlabelled(photos), 1)
    assert np.array_equal([decoded.pixels for decoded, _ in found], seen.read())


def test_a_cropping_models_export_refuses_whole_photos():
    onnxruntime = pytest.importorskip("onnxruntime")
    on_folders(write_data("data"), "run", "ncm", precision="float32")
    learner = sril.load("run/model", precision="float32")
    learner.export("shop.onnx")
    with pytest.raises(ValueError, match="centre_crop"):
        onnxruntime.InferenceSession("shop.onnx").run(
            None, {"pixels": np.zeros((1, 16, 16, 3), np.uint8)}
        )
    page = (Path(__file__).parents[1] / "docs/export.md").read_text()
    script = page.split("```python\n")[1].split("```")[0] + "print(float(_[0]))"
    label, *_, familiarity = python(script, "data/test/b/0.png").stdout.split()
    (expected,) = learner.predict("data/test/b/0.png")
    assert (label, float(familiarity)) == ("b", pytest.approx(expected.familiarity, abs=1e-4))


def stop_in_the_first_task(monkeypatch, **options):
    write = loop.write_checkpoint

    def stopping(path, step, position):
        position.seconds += 1000
        write(path, step, position)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Trainer, "is_late", lambda *_: True)
        patch.setattr(loop, "write_checkpoint", stopping)
        sril.run("digits", out="run", **SHORT, **options)


def test_the_time_before_a_stop_counts(monkeypatch):
    stop_in_the_first_task(monkeypatch)
    timings = sril.run("digits", out="run", **SHORT)["timings"]
    (task,) = timings["tasks"]
    assert 1000 < task["stages"][0]["seconds"] < task["learn_seconds"] < timings["seconds"] < 1500


@pytest.mark.parametrize(("device", "asked"), [("cuda:99", None), ("cpu", None), ("cpu", True)])
def test_a_run_resumes_on_a_smaller_machine(monkeypatch, capsys, device, asked):
    stop_in_the_first_task(monkeypatch, device="cpu")
    log = json.loads(Path("run/run.json").read_text())
    log["identity"]["compile"] = asked
    log["execution"] = {"device": device, "precision": "bfloat16", "compile": True}
    Path("run/run.json").write_text(json.dumps(log))
    monkeypatch.setattr(execution, "_has_compiler", lambda _: False)
    monkeypatch.setattr(execution, "_has_bfloat16", lambda _: False)
    results = sril.run("digits", out="run", compile=asked, **SHORT)
    assert (results["execution"]["precision"], results["execution"]["compile"]) == (
        "float32",
        False,
    )
    assert "not bit for bit" in capsys.readouterr().err


def test_a_sweep_expects_to_share_just_the_first_tasks_that_are_shared():
    Path("mine.py").write_text(CELL)
    Path("grid.toml").write_text(
        "recipes = ['digits']\nmethods = ['replay', 'finetune', 'sril', 'mine.py', 'ncm']\n"
        "set = { epochs = 1, tasks = 1, backbone = 'convnet3' }\nvary = { lambda_gfd = [1, 2] }"
    )
    planned = plan(
        jobs_of("grid.toml", (), (), {}), None, Path("runs"), execution.Execution.choose()
    )
    shared = []
    for each in (one.job.experiment for one in planned):
        method = registry.as_choice(each.method)
        stages = sril.run("digits", method, overrides=each.changes)["timings"]["tasks"][0]["stages"]
        shared.append(bool(stages) and stages[0]["reused"])
    assert [one.waits for one in planned] == shared and 0 < sum(shared) < 4
