"""The model folder survives kills, full disks, second writers and damage."""

import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import torch
from support import labelled, python, quick_learner, reopened, tensors, write_photos

import sril
from sril.learner import folder
from sril.learner.migrations import migrate
from sril.learner.tensor_files import TensorFiles

STORED = Path(__file__).with_name("stored_models")


@pytest.fixture
def learner():
    """Saved as `model` with two classes, and since taught a third."""
    learner = quick_learner()
    learner.learn(*labelled({"a": 6, "b": 6}))
    learner.save("model")
    learner.learn(*labelled({"c": 6}))
    return learner


def listing():
    return sorted(path.name for path in Path("model").iterdir())


def test_a_kill_at_any_file_operation_leaves_a_whole_state(learner, monkeypatch):
    moments = count()

    def photographed(operation):
        def run(*arguments, **options):
            result = operation(*arguments, **options)
            shutil.copytree("model", f"killed/{next(moments)}")
            return result

        return run

    with monkeypatch.context() as patch:
        for name in ("write_bytes", "chmod", "replace", "unlink"):
            patch.setattr(Path, name, photographed(getattr(Path, name)))
        learner.save("model")
    survivors = {path: sril.load(path) for path in Path("killed").iterdir()}
    assert {len(survivor.classes) for survivor in survivors.values()} == {2, 3}
    for path, survivor in survivors.items():
        survivor.save(path)
        assert not list(path.glob("*partial"))


def test_a_disk_that_fills_during_the_tensors_leaves_the_old_state(learner):
    resource, before = pytest.importorskip("resource"), listing()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**11, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            learner.save("model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sril.load("model").classes == ["a", "b"] and listing() == before


def test_a_disk_that_fills_during_the_index_leaves_the_old_state(learner, monkeypatch):
    before, write = listing(), Path.write_bytes

    def filling(path, content):
        write(path, content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", filling)
    with pytest.raises(OSError, match="No space"):
        learner.save("model")
    assert sril.load("model").classes == ["a", "b"] and listing() == before


def test_tensor_files_are_as_readable_as_the_index(learner):
    assert len({path.stat().st_mode for path in Path("model").glob("[!.]*")}) == 1


def test_two_commands_at_once_both_count(learner, tmp_path):
    def teach(name):
        photos = write_photos(tmp_path / name, {name: 4})
        return python("from sril.cli import main; main()", "learn", "model", photos).returncode

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(teach, "xy")) == [0, 0]
    assert sorted(sril.load("model").classes) == ["a", "b", "x", "y"]


def test_a_stale_learner_does_not_overwrite_newer_work(learner):
    stale = sril.load("model")
    learner.save("model")
    with pytest.raises(sril.SrilError, match="has changed"):
        stale.save("model")
    stale.save("model", overwrite=True)
    assert sril.load("model").classes == ["a", "b"]


def test_a_read_overtaken_by_a_save_starts_again(learner, monkeypatch):
    read = TensorFiles.read

    def overtaken(*arguments, **options):
        monkeypatch.setattr(TensorFiles, "read", read)
        learner.forget("a")
        learner.save("model")
        return read(*arguments, **options)

    monkeypatch.setattr(TensorFiles, "read", overtaken)
    assert sril.load("model").classes == ["b", "c"]


def test_the_next_command_finishes_a_forget_that_was_killed(learner, monkeypatch):
    learner.forget("a")
    with monkeypatch.context() as patch:
        patch.setattr(folder, "delete_unnamed", lambda _: 0)
        learner.save("model")
    learner.save("clean")
    assert set(listing()) > {path.name for path in Path("clean").iterdir()}
    assert sril.load("model").classes == ["b", "c"]
    assert set(listing()) == {path.name for path in Path("clean").iterdir()}


def test_a_file_that_windows_will_not_delete_is_reported_and_goes_later(
    learner, monkeypatch, capsys
):
    def in_use(path):
        raise PermissionError(errno.EACCES, "in use by another process")

    learner.forget("a")
    with monkeypatch.context() as patch:
        patch.setattr("sril.runtime.leftovers.remove", in_use)
        learner.save("model")
    assert "anything forgotten" in capsys.readouterr().err
    left = listing()
    assert sril.load("model").classes == ["b", "c"] and set(listing()) < set(left)


def test_one_more_photo_writes_little(learner):
    learner.learn(*labelled({"d": 300}))
    learner.save("model")
    before, loaded = (
        {path.name: path.stat() for path in Path("model").iterdir()},
        sril.load("model"),
    )
    embeddings = max(t.nbytes for name, t in tensors(loaded).items() if "embeddings" in name)
    loaded.learn(*labelled({"a": 1}, draw=1))
    loaded.save("model")
    written = [
        path.stat().st_size
        for path in Path("model").glob("*.safetensors")
        if path.name not in before or path.stat().st_ino != before[path.name].st_ino
    ]
    assert 0 < sum(written) < embeddings / 5


def test_embeddings_are_read_only_to_learn_and_then_checked(learner):
    learner.save("model")
    for path in Path("model").glob("*.safetensors"):
        if b"archive.embeddings" in (content := path.read_bytes()):
            path.write_bytes(content[:-2] + b"??")
    loaded = sril.load("model")
    loaded.rename("a", "A")
    loaded.save("model")
    assert sril.load("model").info()["classes"] == ["A", "b", "c"]
    with pytest.raises(sril.SrilError, match="checksum"):
        loaded.learn(*labelled({"d": 1}))
    with pytest.raises(sril.SrilError, match="checksum"):
        loaded.save("copy")


@pytest.mark.parametrize("name", ["notes.txt", "model.json", "model.safetensors"])
def test_other_folders_are_left_alone(learner, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("{}")
    with pytest.raises(sril.SrilError):
        learner.save("mine", overwrite=True)
    assert [(file.name, file.read_text()) for file in Path("mine").iterdir()] == [(name, "{}")]


def test_a_users_file_inside_the_model_is_kept(learner):
    Path("model/mine.safetensors").touch()
    learner.save("model")
    assert "mine.safetensors" in listing()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index, _: index.update(format_version=99), "upgrade sril"),
        (lambda index, _: index.update(states=[]), "damaged"),
        (lambda _, state: state.update(files=["../elsewhere.safetensors"]), "damaged"),
        (lambda _, state: state["files"].pop(), "damaged"),
        (lambda _, state: state["classes"].pop(), "damaged"),
        (lambda _, state: state.update(method="os.system"), "unknown method"),
        (lambda _, state: state["backbone"].update(architecture="hf-hub:x/y"), "no architecture"),
        (lambda _, state: Path("model", state["files"][0]).unlink(), "is missing"),
        (lambda _, state: Path("model", state["files"][0]).write_text("rot"), "checksum"),
    ],
)
def test_damage_is_a_clear_error(learner, edit, message):
    index = json.loads(Path("model/model.json").read_text())
    edit(index, index["states"][0])
    Path("model/model.json").write_text(json.dumps(index))
    with pytest.raises(sril.SrilError, match=message):
        sril.load("model")


@pytest.mark.parametrize(
    "stored", sorted(STORED.glob("*/*/")), ids=lambda path: f"{path.parent.name} {path.name}"
)
def test_models_of_every_released_format_open_whole(stored):
    """Each was taught cat and dog, then ant. They are never regenerated."""
    learner = reopened(shutil.copytree(stored, "model"))
    assert learner.evaluate(*labelled({"ant": 9, "cat": 9, "dog": 9}, draw=1)).accuracy > 80
    learner.undo()
    learner.learn(*labelled({"bee": 6}))
    learner.save("model")
    assert sril.load("model").classes == ["cat", "dog", "bee"]


def test_a_stored_model_gains_the_whitened_cosine_at_its_next_update():
    learner = reopened(shutil.copytree(STORED / "format-1/discriminant", "model"))
    names = {"cat": 1, "dog": 1, "ant": 1}
    guesses = learner.predict(labelled(names, draw=5)[0])
    # What the release that stored it gives.
    assert [each.score for each in guesses] == pytest.approx([0.98, 0.918, 0.941], abs=1e-3)
    assert [each.familiarity for each in guesses] == pytest.approx(
        [-1.785, -1.721, -1.593], abs=1e-3
    )
    learner.learn(*labelled({"bee": 1}))
    assert learner.evaluate(*labelled({"bee": 20}, draw=1)).accuracy > 80


def test_a_stored_square_scatter_learns_on_as_it_did():
    learner = reopened(shutil.copytree(STORED / "format-2/sril-analytic", "model"))
    learner.learn(*labelled({"bee": 4}))
    guesses = learner.predict(labelled({"cat": 1, "ant": 1, "bee": 1}, draw=5)[0])
    # What the release that stored it gives.
    assert [each.score for each in guesses] == pytest.approx([0.9979, 0.962, 0.9984], abs=1e-3)


NAMES = json.loads((STORED / "format-1/tensor_names.json").read_text())


@pytest.mark.parametrize("method", NAMES)
def test_the_rivals_tensors_keep_their_stored_names(method):
    """Renaming one needs a migration. Of the residual blocks, the list has none."""
    settings = {"keep_boosted": True} if method == "foster" else {}
    learner = quick_learner(method, epochs=1, **settings)
    for names in ("ab", "c"):
        learner.learn(*labelled(dict.fromkeys(names, 2)))
    stored = dict.fromkeys(NAMES[method], torch.zeros(0))
    migrate(1, {"history": []}, stored)
    assert {name for name in tensors(learner) if ".blocks." not in name} == stored.keys()
