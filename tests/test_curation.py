"""Wrong labels, merges, piles of new photos, explanations and rebuilding."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY, labelled, pictures, quick_learner, same_tensors, tensors, write_photos

import sril
from sril.data.uploads import UPLOADS
from sril.learner.curation.audit import audit
from sril.learner.curation.sorting import worth_labelling
from sril.learner.ledger import TaughtPhoto
from sril.networks.backbone import unit
from sril.parts.closed_form.samples import Remembered, Samples

KINDS = ["discriminant", "sril"]


def taught(method="discriminant", **counts):
    learner = quick_learner(method)
    learner.learn(write_photos(Path("photos"), counts or {"ant": 12, "cat": 12, "dog": 12}))
    return learner


def guesses(learner, name):
    return {prediction.label for prediction in learner.predict(pictures(name, 5, draw=7))}


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_audit_puts_misfiled_photos_first(command):
    photos = write_photos(Path("photos"), {"<cat>": 20, "dog": 20})
    stray = (photos / "dog/0-3.png").rename(photos / "<cat>/stray.png")
    command("learn", "shop", photos, *TINY)
    first, *others = json_lines(command("audit", "shop", "--json")[1])
    assert (first["label"], first["suggestion"]) == ("<cat>", "dog")
    assert first["path"] == str(stray.absolute()) and len(others) == 39
    assert first["score"] > 0.9 and others[10]["score"] < 0.1
    assert "stray.png" in command("audit", "shop", "--report", "audit.html")[1]
    page = Path("audit.html").read_text()
    assert "&lt;cat&gt;" in page and "<cat>" not in page and page.count("<img") >= 3


def test_near_duplicates_do_not_vouch_for_one_another():
    """Four copies of one shot share a wrong label. A fifth has the right one."""
    torch.manual_seed(0)
    labels = torch.arange(3).repeat_interleave(30)
    rows = torch.randn(3, 400)[labels] + torch.randn(90, 400)
    rows[:4] = rows[30] + 1e-3 * torch.randn(4, 400)
    keys = np.arange(90, dtype=np.uint8)[:, None].repeat(16, 1)
    photos = [TaughtPhoto(str(n), "abc"[labels[n]], keys[n].tobytes()) for n in range(90)]
    suspects = audit(Remembered(keys, Samples.of(rows, labels, 3)), photos, list("abc"))
    assert {each.path for each in suspects if each.suggestion != each.label} == set("0123")
    assert {each.path for each in suspects[:4]} == set("0123")


def test_a_trained_method_says_how_far_its_audit_reaches(capsys):
    assert taught("replay", ant=24, cat=12).audit()
    assert "only the 32 stored photos can be audited" in capsys.readouterr().err


@pytest.mark.parametrize(
    "verb",
    [lambda m: m.audit(), lambda m: m.merge("a", "b"), lambda m: m.predict([], explain=True)],
)
def test_a_method_that_keeps_nothing_says_what_it_cannot_do(verb):
    learner = quick_learner("finetune")
    learner.learn(*labelled({"a": 2, "b": 2}))
    with pytest.raises(sril.SrilError, match="rebuild"):
        verb(learner)
    assert learner.classes == ["a", "b"]


def test_a_model_by_task_says_what_it_cannot_do():
    learner = quick_learner("frozen", "convnet3")
    learner.learn(*labelled({"a": 2, "b": 2}))
    for verb in (learner.audit, lambda: learner.merge("a", "b"), lambda: learner.threshold(90)):
        with pytest.raises(sril.SrilError, match="works by task"):
            verb()


@pytest.mark.parametrize("into", ["dog", "pet"])
@pytest.mark.parametrize("method", KINDS)
def test_a_merge_needs_no_photos_and_can_be_undone(method, into):
    learner = taught(method)
    before = tensors(learner)
    shutil.rmtree("photos")
    verdict = learner.merge("cat", "dog", into=into)
    assert verdict.relabelled == 12 and not verdict.added_classes
    learner.save("model")
    learner = sril.load("model")
    assert learner.info()["photos_per_class"] == {"ant": 12, into: 24}
    assert guesses(learner, "cat") == guesses(learner, "dog") == {into}
    learner.undo()
    assert learner.classes == ["ant", "cat", "dog"] and same_tensors(before, tensors(learner))


def test_a_frozen_merge_is_as_if_taught_so():
    learner, (images, names) = quick_learner(), labelled({"a": 9, "b": 9, "c": 9})
    learner.learn(images, names)
    learner.merge("b", "c")
    direct = quick_learner()
    direct.learn(images, [name.replace("b", "c") for name in names])
    assert same_tensors(tensors(learner), tensors(direct))


def test_the_merge_command(command, pets):
    command("learn", "shop", write_photos(pets, {"ant": 6}), *TINY)
    assert "two classes" in command("merge", "shop", "cat", "cat")[2]
    assert "did you mean 'cat'" in command("merge", "shop", "cta", "dog")[2]
    assert "Merged cat into dog" in command("merge", "shop", "cat", "dog")[1]
    assert "Undid the merge" in command("undo", "shop")[1]


@pytest.mark.parametrize("method", KINDS)
def test_relabelling_splits_a_class(method):
    learner = quick_learner(method)
    images, names = labelled({"ant": 12, "cat": 12, "dog": 12})
    learner.learn(images, [name.replace("dog", "cat") for name in names])
    with pytest.raises(sril.SrilError, match="--relabel"):
        learner.learn(images, names)
    more = np.concatenate([images, pictures("ant", 2, draw=1)]), [*names, "ant", "ant"]
    verdict = learner.learn(*more, relabel=True)
    assert (verdict.photos, verdict.relabelled, verdict.added_classes) == (2, 12, ["dog"])
    assert learner.info()["photos_per_class"] == {"ant": 14, "cat": 12, "dog": 12}
    assert (guesses(learner, "cat"), guesses(learner, "dog")) == ({"cat"}, {"dog"})
    learner.undo()
    assert learner.classes == ["ant", "cat"]


def test_photos_that_are_gone_are_relabelled_and_forgotten_by_their_paths(command, pets):
    command("learn", "shop", pets, *TINY)
    shutil.rmtree(pets)
    Path("moves.csv").write_text(f"path,label\n{pets}/cat/0-1.png,dog\n{pets}/cat/0-2.png,cub\n")
    assert "Relabelled 2 photos" in command("learn", "shop", "moves.csv", "--relabel")[1]
    assert command("forget", "shop", "--photo", pets / "dog/0-11.png")[0] == 0
    assert sril.load("shop").info()["photos_per_class"] == {"cat": 10, "dog": 12, "cub": 1}
    stored = b"".join(file.read_bytes() for file in Path("shop").iterdir())
    assert b"dog/0-10.png" in stored and b"dog/0-11.png" not in stored


def test_a_photo_in_its_old_folder_and_a_new_one_is_not_moved():
    learner = taught()
    shutil.copy("photos/cat/0-0.png", "photos/dog/copy.png")
    with pytest.raises(sril.SrilError, match="same photo"):
        learner.learn("photos", relabel=True)


def test_a_model_gains_paths_when_shown_its_photos_again(command, pets):
    learner = quick_learner()
    learner.learn(
        [file.read_bytes() for file in sorted(pets.glob("*/*"))], ["cat"] * 12 + ["dog"] * 12
    )
    learner.save("shop")
    assert "Paths" not in command("info", "shop")[1]
    assert "Recorded the paths of 24" in command("learn", "shop", pets)[1]
    assert "where 24 photos were" in command("info", "shop")[1]
    copy = shutil.copytree(pets, "copy")
    assert "unchanged" in command("learn", "shop", copy)[1]
    shutil.rmtree(pets)
    command("learn", "shop", copy)
    assert all(Path(photo.path).exists() for photo in sril.load("shop").taught_photos())


def test_forget_deletes_the_uploads_of_what_it_forgets():
    learner, uploads = taught(), Path("model", UPLOADS)
    uploads.mkdir(parents=True)
    for photo in learner.taught_photos():
        shutil.copy(photo.path, uploads / f"{photo.key.hex()}.png")
    learner.forget("cat")
    learner.save("model")
    assert {file.stem for file in uploads.iterdir()} == {
        p.key.hex() for p in learner.taught_photos()
    }


def test_a_sorted_pile_is_corrected_and_learned(command):
    command("learn", "shop", write_photos(Path("photos"), {"=cat": 40, "dog": 40}), *TINY)
    pile = write_photos(Path("pile"), {"=cat": 10, "dog": 10, "ant": 10, "eel": 10}, draw=1)
    shutil.copy("photos/dog/0-0.png", pile / "taught.png")
    (pile / "broken.jpg").write_text("not a photo")
    before = {file: file.stat().st_mtime_ns for file in pile.rglob("*")}
    assert command("sort", "shop", pile, "--out", "sorted.csv", "--suggest", "4")[0] == 0
    assert before == {file: file.stat().st_mtime_ns for file in pile.rglob("*")}
    assert "may hold your corrections" in command("sort", "shop", pile, "--out", "sorted.csv")[2]

    rows = list(csv.DictReader(Path("sorted.csv").read_text("utf-8-sig").splitlines()))
    truth = [Path(row["path"]).parent.name for row in rows]
    assert [(row["rank"], row["label"]) for row in rows[:4]] == [(n, "") for n in "1234"]
    assert {"ant", "eel"} <= set(truth[:4])
    assert [row["status"] for row in rows[-2:]] == ["taught", "unreadable"]
    sure = [(r["label"], t) for r, t in zip(rows, truth, strict=True) if r["status"] == "sure"]
    assert len(sure) > 10 and set(sure) <= {("'=cat", "=cat"), ("dog", "dog")}
    groups = {(row["group"], name) for row, name in zip(rows, truth, strict=True) if row["group"]}
    strangers = {pair for pair in groups if pair[1] in ("ant", "eel")}
    assert len(strangers) == len(dict(strangers)) == 2

    for row, name in zip(rows[:4], truth, strict=False):
        row["label"] = name
    with Path("sorted.csv").open("w", newline="") as file:
        sheet = csv.DictWriter(file, rows[0], delimiter=";")
        sheet.writeheader()
        sheet.writerows(rows)
    assert command("learn", "shop", "sorted.csv")[0] == 0
    assert sril.load("shop").classes == ["=cat", "dog", "ant", "eel"]


def test_suggestions_spread_over_the_doubtful_scenes():
    torch.manual_seed(0)
    scenes = unit(torch.randn(4, 200))
    photos = unit(scenes.repeat_interleave(10, 0) + 0.01 * torch.randn(40, 200))
    # Scene 0 is the most doubtful, but already taught. Scene 3 is sure.
    margins = torch.tensor([0.1, 0.2, 0.3, 9]).repeat_interleave(10)
    assert [pick // 10 for pick in worth_labelling(photos, margins, scenes[:1], 2)] == [1, 2]


@pytest.mark.parametrize("method", KINDS)
def test_an_explanation_names_the_nearest_taught_photos(command, method):
    taught(method).save("shop")
    photo = Path("photos/dog/0-4.png").absolute()
    similar = json.loads(command("predict", "shop", photo, "--explain", "--json")[1])["similar"]
    assert similar[0]["path"] == str(photo) and similar[0]["similarity"] == pytest.approx(1, 1e-3)
    assert [each["label"] for each in similar] == ["dog"] * 3
    assert "similar" not in command("predict", "shop", photo, "--json")[1]


def test_rebuild_names_what_is_gone_or_changed_and_compares(command):
    write_photos(Path("zipped"), {"ant": 15})
    with zipfile.ZipFile("more.zip", "w") as archive:
        for file in Path("zipped/ant").iterdir():
            archive.write(file, f"ant/{file.name}")
    command("learn", "shop", write_photos(Path("photos"), {"cat": 15, "dog": 15, "eel": 1}), *TINY)
    command("learn", "shop", "more.zip")
    shutil.rmtree("zipped")
    Path("photos/eel/0-0.png").unlink()
    shutil.copy("photos/dog/0-2.png", "photos/cat/0-1.png")
    code, out, err = command("rebuild", "shop", "new", "--method", "ncm", *TINY)
    assert code == 0 and "0-0.png does not exist" in err and "0-1.png has changed" in err
    assert "On 44 photos held out of both" in out and "  eel" in out
    facts = sril.load("new").info()
    assert facts["photos_per_class"] == {"ant": 15, "cat": 14, "dog": 15}
    assert (facts["method"], facts["stored_paths"]) == ("ncm", 44)
    assert "already holds a model" in command("rebuild", "shop", "new")[2]


def test_health_names_each_class_and_its_rival():
    learner = quick_learner()
    learner.learn(*labelled({"ant": 10, "cat": 10, "eel": 1}))
    learner.learn(pictures("cat", 10, draw=1), ["kitten"] * 10)
    ant, cat, eel, _ = learner.health()
    assert (ant.accuracy, ant.confused_with, eel.photos, eel.accuracy) == (100, None, 1, None)
    assert cat.accuracy < 90 and cat.confused_with == "kitten"


def test_results_are_tables_in_a_notebook_and_names_stay_text():
    learner, photos = quick_learner(), labelled({"<b>": 6, "dog": 6})
    results = [learner.learn(*photos), learner.predict(photos[0]), learner.evaluate(*photos)]
    for result in (*results, learner.health(), learner.audit(), learner.sort(photos[0])):
        assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()
