"""The model folder survives kills, full disks, second writers and damage."""

import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from support import labelled, python, quick_learner, reopened, tensors, write_photos

import sril
from sril.learner import folder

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
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, limits[1]))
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
    read = folder._read_tensors

    def overtaken(*arguments):
        monkeypatch.setattr(folder, "_read_tensors", read)
        learner.forget("a")
        learner.save("model")
        return read(*arguments)

    monkeypatch.setattr(folder, "_read_tensors", overtaken)
    assert sril.load("model").classes == ["b", "c"]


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


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/*/")), ids=lambda path: path.name)
def test_models_of_every_released_format_open_whole(stored):
    """Each was taught cat and dog, then ant. They are never regenerated."""
    learner = reopened(shutil.copytree(stored, "model"))
    assert learner.evaluate(*labelled({"ant": 9, "cat": 9, "dog": 9}, draw=1)).accuracy > 80
    learner.undo()
    learner.learn(*labelled({"bee": 6}))
    learner.save("model")
    assert sril.load("model").classes == ["cat", "dog", "bee"]


NAMES = json.loads((STORED / "format-1/tensor_names.json").read_text())


@pytest.mark.parametrize("method", NAMES)
def test_the_rivals_tensors_keep_their_stored_names(method):
    """Renaming one needs a migration. Of the residual blocks, the list has none."""
    settings = {"keep_boosted": True} if method == "foster" else {}
    learner = quick_learner(method, epochs=1, **settings)
    for names in ("ab", "c"):
        learner.learn(*labelled(dict.fromkeys(names, 2)))
    assert sorted(name for name in tensors(learner) if ".blocks." not in name) == NAMES[method]
