"""An engineer's job, through the command."""

import csv
import json
from pathlib import Path

import pytest
from support import TINY, labelled, quick_learner, write_photos


@pytest.fixture
def shop(command, pets):
    assert command("learn", "shop", pets, *TINY)[0] == 0
    return "shop"


def test_learn_more_inspect_and_tidy(command, shop, tmp_path):
    def classes():
        return json.loads(command("info", shop, "--json")[1])["classes"]

    _, verdict, _ = command("learn", shop, write_photos(tmp_path / "more", {"ant": 12}))
    assert "old classes: " in verdict and "new classes: " in verdict
    test = write_photos(tmp_path / "new", {"ant": 5, "cat": 5}, draw=1)
    result = json.loads(command("evaluate", shop, test, "--json")[1])
    assert result["accuracy"] >= 90 and result["per_class"].keys() == {"ant", "cat"}
    assert "Accuracy" in command("evaluate", shop, test)[1]
    assert "holds no photos" in command("info", shop)[1]
    command("rename", shop, "ant", "bee")
    assert classes() == ["cat", "dog", "bee"]
    command("undo", shop)
    _, summary, _ = command("forget", shop, "dog", "--photo", "pets/cat/0-0.png")
    assert "13 photos and 1 class" in summary and classes() == ["cat", "ant"]


def test_teaching_twice_leaves_the_folder_untouched(command, shop, pets):
    before = Path("shop/model.json").read_bytes()
    code, said, _ = command("learn", shop, pets, *TINY)
    assert code == 0 and "unchanged" in said and Path("shop/model.json").read_bytes() == before


def test_a_refused_update_fails_the_command(command, shop, tmp_path):
    more = write_photos(tmp_path / "more", {"cat": 30}, draw=1)
    (more / "cat").rename(more / "kitten")
    code, _, error = command("learn", shop, more, "--max-drop", 1)
    assert code == 1 and "refused" in error and "kitten" not in command("info", shop)[1]


def test_predict_reports_a_damaged_photo_and_carries_on(command, shop):
    Path("bad.jpg").write_text("no photo")
    code, out, error = command("predict", shop, "bad.jpg", "pets/dog", "--json")
    bad, *good = map(json.loads, out.splitlines())
    assert code == 1 and "bad.jpg" in error and bad["label"] is None
    assert [line["label"] for line in good] == ["dog"] * 12
    assert good[0].keys() >= {"path", "label", "score", "unknown", "top"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["learn", "shop", "pets", "--method", "sril"], "made with method = 'discriminant'"),
        (["learn", "shop", "pets", "--set", "image_size=32"], "cannot change to 32"),
        (["learn", "pets", "shop"], "holds other files"),
        (["learn", "new", "nowhere"], "does not exist"),
        (["learn", "new", "pets", "--backbone", "resnet18x"], "did you mean 'resnet18"),
        (["predict", "nowhere", "pets"], "does not exist"),
        (["predict", "shop", "pets", "--top", "0"], "1 or more"),
        (["evaluate", "shop", "pets", "--report", "pets/cat/0-0.png"], ".html"),
        (["export", "shop", "shop/model.json"], ".onnx"),
        (["forget", "shop"], "name a class"),
        (["undo", "nowhere"], "does not exist"),
    ],
)
def test_a_mistake_is_one_line(command, shop, arguments, message):
    code, out, error = command(*arguments)
    assert (code, out, error.count("\n")) == (1, "", 1) and message in error
    assert sorted(path.name for path in Path().iterdir()) == ["pets", "shop"]


def test_names_stay_text(command, pets):
    formula, markup = "=1+1", "../<script>[red]\x1b[2J"
    learner = quick_learner()
    images, _ = labelled({"cat": 12, "dog": 12})
    learner.learn(images, [formula] * 12 + [markup] * 12)
    learner.save("odd")
    rows = list(csv.DictReader(command("predict", "odd", "pets/cat", "--csv")[1].splitlines()))
    assert {row["label"] for row in rows} == {"'=1+1"}
    shown = command("info", "odd")[1] + command("predict", "odd", pets)[1]
    assert "\x1b" not in shown and "<script>[red]" in shown
    learner.evaluate(images, [markup] * 24, report="page.html")
    page = Path("page.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert page.count("data:image/jpeg") == 8


def test_learn_says_what_it_understood_and_that_it_created_a_model(command, pets):
    code, out, _ = command("learn", "shpo", pets, *TINY)
    assert code == 0 and out.startswith("Layout: class folders") and "cat (12), dog (12)" in out
    assert "Created the model shpo" in out
    result = json.loads(command("learn", "shpo", pets, "--json")[1])
    assert result["inventory"]["photos_per_class"] == {"cat": 12, "dog": 12}
    assert (result["inventory"]["new_classes"], result["created"]) == ([], False)


def test_a_dry_run_changes_nothing(command, shop, tmp_path):
    more = write_photos(tmp_path / "more", {"ant": 2, "cat": 3}, draw=1)
    before = Path(shop, "model.json").read_bytes()
    for model, new in ((shop, "1 new"), (tmp_path / "other", "all new")):
        code, out, _ = command("learn", model, more, "--dry-run")
        assert code == 0 and f"5 photos of 2 classes, {new}" in out and "Created" not in out
    assert Path(shop, "model.json").read_bytes() == before and not (tmp_path / "other").exists()


def test_evaluate_does_not_call_a_perfect_class_weak(command, shop, pets):
    out = command("evaluate", shop, pets)[1]
    assert "Accuracy: 100.0%" in out and "Weakest" not in out
