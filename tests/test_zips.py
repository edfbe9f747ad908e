"""Zips, read in place."""

import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from listings import found, read, touch
from support import quick_learner, write_photos

from sril import SrilError
from sril.data import archives, sources
from sril.data.benchmarks import load_benchmark


def write_zip(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("p.zip", "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def replace_bytes(old, new):
    Path("p.zip").write_bytes(Path("p.zip").read_bytes().replace(old, new))


def test_a_zip_teaches_the_same_photos_as_its_folder(pets):
    archive = shutil.make_archive("pets", "zip", pets.parent, "pets")
    learner = quick_learner()
    learner.learn(archive)
    assert learner.info()["photos_per_class"] == {"cat": 12, "dog": 12}
    assert learner.learn(pets).repeats == 24
    assert [p.label for p in learner.predict(archive)] == [p.label for p in learner.predict(pets)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_benchmark_reads_a_zip_of_flat_splits_as_it_reads_class_folders(stream):
    members = {}
    for draw, split in enumerate(("train", "valid")):
        files = sorted(write_photos(Path("d", split), {"cat": 3, "dog": 2}, draw).glob("*/*"))
        members |= {f"{split}/{n}.png": file.read_bytes() for n, file in enumerate(files)}
        rows = (f"{n}.png,{file.parent.name}" for n, file in enumerate(files))
        members[f"{split}/labels.csv"] = "\n".join(rows)
    write_zip(members)
    plain, zipped = (load_benchmark("folders", Path(each), 8, stream) for each in ("d", "p.zip"))
    assert zipped.class_names == ["cat", "dog"]
    for ours, theirs in ((zipped.train, plain.train), (zipped.test, plain.test)):
        assert np.array_equal(ours.read(), theirs.read())
        assert ours.labels.tolist() == [0, 0, 0, 1, 1]


def test_names_as_macos_and_windows_write_them():
    write_zip({"all/XXX/a.jpg": "", "__MACOSX/all/XXX/._a.jpg": "", "all\\dog\\b.jpg": ""})
    replace_bytes(b"XXX", "猫".encode())
    assert found("p.zip") == {"p.zip/all/猫/a.jpg": "猫", "p.zip/all/dog/b.jpg": "dog"}
    replace_bytes("猫".encode(), "Чай".encode("cp866"))
    with pytest.raises(SrilError, match="encoding other than UTF-8"):
        found("p.zip")


def test_names_never_reach_the_disk(tmp_path):
    touch("outside.jpg")
    write_zip({"a.jpg": "", "labels.csv": f"../outside.jpg,cat\n{tmp_path}/outside.jpg,dog"})
    for photo in read("p.zip").items:
        with pytest.raises(SrilError, match="does not exist"):
            photo.source.read_bytes()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"../cat/a.jpg": ""}, "leads outside"),
        ({"a/" * 2000 + "a.jpg": ""}, "nested too deeply"),
        ({"cat/a.jpg": "", "cat\\a.jpg": ""}, "twice"),
        ({"cat/a.jpg": bytes(10**6)}, "times its size"),
        ({f"cat/{n}.jpg": "" for n in range(400)}, "too many files"),
        ({"inner.zip": ""}, "unpack inner.zip"),
    ],
)
def test_unsafe_zips_are_refused_unread(members, message, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_UNPACKED_BYTES", 10**5)
    monkeypatch.setattr(archives, "LARGEST_INDEX_BYTES", 10**4)
    write_zip(members)
    with pytest.raises(SrilError, match=message):
        found("p.zip")


def test_damage_and_other_compressions_are_named():
    write_zip({"cat/a.jpg": "content"}, zipfile.ZIP_BZIP2)
    with pytest.raises(SrilError, match="other than Deflate"):
        found("p.zip")
    write_zip({"cat/a.jpg": "content"}, zipfile.ZIP_STORED)
    replace_bytes(b"content", b"changed")
    with pytest.raises(SrilError, match="damaged: Bad CRC"):
        read("p.zip").items[0].source.read_bytes()
    Path("p.zip").write_bytes(Path("p.zip").read_bytes()[:40])
    with pytest.raises(SrilError, match="cut short"):
        found("p.zip")


def test_threads_may_read_one_zip():
    members = {f"{n:03}.jpg": np.random.default_rng(n).bytes(20_000) for n in range(200)}
    write_zip(members)
    with ThreadPoolExecutor(8) as pool:
        contents = pool.map(lambda p: p.source.read_bytes(), sources.unlabelled("p.zip").items)
    assert list(contents) == list(members.values())
