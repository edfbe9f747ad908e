"""Run folders of earlier formats."""

import json
import shutil
from pathlib import Path

import pytest
from support import write_photos

import sril
from sril.experiments.run_migration import current_settings
from sril.methods.frozen.ncm import NearestClassMean
from sril.methods.registry import method_named

STORED = Path(__file__).parent / "stored_runs/format-1"
GROWING = ("protocol", "settings")
STREAMED = {"data": "folders", "stream": True, "first_classes": 2, "increment": 1}


def run(out, **changes):
    return sril.run(
        "digits", "ncm", data="data", out=out, overrides=STREAMED | changes, precision="float32"
    )


@pytest.mark.parametrize("stored", ["finished", "half-done"])
def test_a_format_1_run_opens_and_its_model_crops_as_it_did(stored, capsys):
    write_photos(Path("data/train"), dict.fromkeys("abc", 4))
    write_photos(Path("data/test"), dict.fromkeys("abc", 2), draw=1)
    shutil.copytree(STORED / stored, "run")
    first_task = json.loads(Path("run/run.json").read_text())["tasks"][0]
    results = run("run")
    assert "did not record the content of its photos" in capsys.readouterr().err
    assert results["accuracy_matrix"] == {"ncm": [[100], [100, 100]]}
    assert results["timings"]["tasks"][0]["learn_seconds"] == first_task["learn_seconds"]
    assert run("run") == results
    assert sril.report("run")[0]["average_accuracy"] == 100
    state = json.loads(Path("run/model/model.json").read_text())["states"][0]
    assert state["preprocessing"] == {"colours": "as-stored", "framing": "centre-crop"}
    assert sril.load("run/model").evaluate("data").accuracy == 100
    write_photos(Path("data/train"), {"a": 1}, draw=2)
    with pytest.raises(sril.SrilError, match="other images"):
        run("run")


@pytest.mark.parametrize(
    ("method", "own"),
    [("sril", {"finetune_epochs": 1, "proxies": 3}), ("alice", {"least_steps": 0})],
)
def test_a_trained_format_1_run_keeps_its_results(method, own):
    """The folders are as they were written, less their models."""
    shutil.copytree(STORED / method, "run")
    stored = json.loads(Path("run/results.json").read_text())
    short = {"tasks": 3, "first_classes": 2, "epochs": 1, "batch_size": 64, "lr": 0.03}
    results = sril.run("digits", method, out="run", precision="float32", **short, **own)
    for key, value in stored.items():
        is_whole = (
            results[key].items() >= value.items() if key in GROWING else results[key] == value
        )
        assert is_whole, key


def test_every_setting_added_or_removed_since_format_1_is_in_the_migration():
    for method, names in json.loads((STORED / "setting_names.json").read_text()).items():
        migrated = current_settings(dict.fromkeys(names.split()), method)
        assert migrated.keys() == method_named(method).Settings.model_fields.keys(), (
            f"list {method}'s change in ADDED_SETTINGS or REMOVED_SETTINGS"
        )


def as_format_1(folder, *lacking):
    log = json.loads((folder / "run.json").read_text())
    identity = {key: value for key, value in log["identity"].items() if key not in lacking}
    kept = {key: log[key] for key in ("format", "data", "execution", "tasks")}
    (folder / "run.json").write_text(json.dumps(kept | {"format_version": 1, "identity": identity}))


def test_a_missing_setting_has_the_value_that_the_run_had():
    short = {"out": "run", "epochs": 1, "tasks": 1, "backbone": "convnet3"}
    results = sril.run("digits", **short)
    as_format_1(Path("run"), "first_muon", "map_floor", "stream")
    assert sril.run("digits", **short) == results
    for key, value in {"first_muon": 0.3, "map_floor": 1.0, "stream": True}.items():
        with pytest.raises(sril.SrilError, match=f"{key} = (0.0|False), not {value}"):
            sril.run("digits", **short, **{key: value})


def test_a_setting_that_had_no_effect_does_not_lock_a_run():
    short = {"out": "run", "epochs": 1, "tasks": 1, "backbone": "convnet3"}
    results = sril.run("digits", "icarl", **short)
    log = json.loads(Path("run/run.json").read_text())
    log["identity"]["proxies"] = 3
    Path("run/run.json").write_text(json.dumps(log))
    as_format_1(Path("run"))
    assert sril.run("digits", "icarl", **short) == results


def test_a_format_1_run_of_a_class_is_known_by_its_file(capsys):
    class Mine(NearestClassMean):
        pass

    results = sril.run("digits", Mine, out="run", tasks=1)
    as_format_1(Path("run"))
    file = Path("run/run.json")
    file.write_text(file.read_text().replace(results["method_code"], results["method_code"][:6]))
    assert sril.run("digits", Mine, out="run", tasks=1) == results
    assert "did not record the code" in capsys.readouterr().err
