"""What a run keeps of each task, and tells its caller."""

from pathlib import Path

import numpy as np
import pytest

import sril
from sril.data.benchmarks import load_benchmark


def test_every_figure_follows_from_the_kept_predictions_and_models():
    told = []

    def stop_after_the_first(figures):
        told.append(figures)
        if figures["task"] == 1:
            raise KeyboardInterrupt

    options = {"out": "run", "order": 3, "tasks": 3, "shots": 5, "keep_models": True}
    options |= {"precision": "float32", "on_task_end": stop_after_the_first}
    with pytest.raises(KeyboardInterrupt):
        sril.run("digits", "ncm", **options)
    results = sril.run("digits", "ncm", **options)
    assert [(figures["task"], figures["classes"]) for figures in told] == [(1, 4), (2, 6), (3, 8)]
    for at, figures in enumerate(told):
        saved = np.load(f"run/predictions/{at + 1}.npz")
        hits = 100 * (saved["ncm"] == saved["labels"][:, None])
        by_task = [hits[saved["tasks"] == task + 1, 0].mean() for task in range(at + 1)]
        assert by_task == pytest.approx(results["accuracy_matrix"]["ncm"][at])
        assert hits[:, 0].mean() == pytest.approx(figures["accuracy/ncm"])
        assert hits.max(1).mean() == pytest.approx(results["top5_accuracy_curve"]["ncm"][at])
    assert results["last_top5_accuracy"]["ncm"] > results["last_accuracy"]["ncm"]

    first, names = sril.load("run/models/1"), results["class_names"]
    test = load_benchmark("digits", None, 8).test
    photos = list(test[np.isin(test.labels, results["class_order"][:4])].read())
    saved = np.load("run/predictions/1.npz")["ncm"]
    assert [p.label for p in first.predict(photos)] == [names[best] for best in saved[:, 0]]
    assert (saved[:, 4] == -1).all()
    # Ten photos, each an embedding, a key, a label and a group, and two more class means.
    assert np.diff(results["bytes_kept"]).tolist() == [10 * (64 * 2 + 16 + 8 + 4) + 2 * 64 * 4] * 2


def test_asking_too_late_for_each_tasks_model_is_pointed_out(capsys):
    options = {"out": "run", "tasks": 1, "first_classes": 2}
    results = sril.run("digits", "ncm", **options)
    assert sril.run("digits", "ncm", keep_models=True, **options) == results
    assert "began without keep_models" in capsys.readouterr().err
    assert not Path("run/models").exists()
