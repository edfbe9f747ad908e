"""The routes behind the page. `test_page.py` drives the page itself."""

import errno
import re
import signal
import subprocess
import sys
import zipfile
from io import BytesIO
from pathlib import Path
from threading import Event

import httpx2
import pytest
from PIL import Image
from serving import eventually, photo_of, teaching
from support import TINY, labelled, quick_learner

import sril
from sril import progress
from sril.data.uploads import UPLOADS
from sril.learner import folder
from sril.learner.model import Model


@pytest.fixture
def model(tmp_path, pets):
    learner = quick_learner()
    learner.learn(pets)
    learner.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def client(model):
    with teaching(model, megabytes=1) as client:
        yield client


def upload(client, name, count):
    files = [{"file": (f"{number}.png", photo_of(name, number))} for number in range(count)]
    return [client.post("/teach/photos", files=file).json()["key"] for file in files]


def labelling(keys, label, was=None, **more):
    answers = [{"key": key, "label": label, "was": was} for key in keys]
    return {"action": "label", "answers": answers, **more}


def start(client, update):
    return client.post("/teach/updates", json=update).raise_for_status().json()["id"]


def ending(client, job):
    def finished():
        jobs = client.get("/teach/status").json()["jobs"]
        return next((each for each in jobs if each["id"] == job and each["finished"]), None)

    return eventually(finished)


def apply(client, update):
    return ending(client, start(client, update))


def sizes(model):
    return sril.load(model).info()["photos_per_class"]


def kept(model):
    return {file.stem for file in (model / UPLOADS).iterdir()}


def revision(client):
    return client.get("/teach/status").json()["revision"]


def keys_of(client, name):
    return client.get("/teach/photos", params={"name": name}).json()["keys"]


def test_forgetting_deletes_uploads_from_the_page_or_the_command(client, model, command, pets):
    birds, fish, waiting = (upload(client, name, 3) for name in ("bird", "fish", "frog"))
    apply(client, labelling(birds, "bird", confirm=True))
    apply(client, labelling(fish, "fish"))
    assert not apply(client, {"action": "forget-photos", "keys": fish[:1]})["error"]
    assert kept(model) == {*birds, *fish[1:], *waiting}
    assert command("forget", model, "bird")[0] == 0
    assert kept(model) == {*fish[1:], *waiting}
    eventually(lambda: revision(client) == sril.load(model).revision)
    for name in ("fish", "cat"):
        apply(client, {"action": "forget-class", "name": name, "revision": revision(client)})
    assert kept(model) == set(waiting) and sizes(model) == {"dog": 12}
    assert len(list(pets.rglob("*.png"))) == 24


def test_undo_returns_uploads_to_the_queue_and_only_waiting_ones_can_be_discarded(client, model):
    keys = upload(client, "bird", 3)
    apply(client, labelling(keys, "bird"))
    client.delete(f"/teach/photos/{keys[0]}")
    apply(client, {"action": "undo", "revision": revision(client)})
    queued = [item for item in client.get("/teach/review").json()["items"] if not item["label"]]
    assert {item["key"] for item in queued} == set(keys)
    client.delete(f"/teach/photos/{keys[0]}")
    assert apply(client, labelling(keys[1:2], None))["summary"] == ["Discarded 1 photo"]
    assert kept(model) == {keys[2]}


def test_two_tabs_and_a_command_lose_nothing_and_predictions_go_on(client, model):
    updates = [labelling(upload(client, name, 3), name) for name in ("bird", "fish")]
    with folder.locked(model):
        jobs = [start(client, update) for update in updates]
        eventually(lambda: "Waiting for a command" in client.get("/teach/status").text)
        assert client.post("/predict", content=photo_of("cat")).json()["label"] == "cat"
        learner = sril.load(model)
        learner.learn(*labelled({"frog": 4}))
        learner.save(model)
    assert [ending(client, job)["error"] for job in jobs] == [None, None]
    assert sizes(model) == {"cat": 12, "dog": 12, "frog": 4, "bird": 3, "fish": 3}
    assert len(client.get("/health").json()["classes"]) == 5


def test_an_update_shows_its_progress_while_predictions_go_on(client, monkeypatch):
    may_finish, learn = Event(), Model.learn

    def slowly(*arguments, **options):
        with progress.bar("Training", 4, done=1):
            assert may_finish.wait(30)
        return learn(*arguments, **options)

    monkeypatch.setattr(Model, "learn", slowly)
    job = start(client, labelling(upload(client, "bird", 3), "bird"))
    a_quarter_done = {"title": "Teaching", "step": "Training", "share": 0.25}
    eventually(lambda: client.get("/teach/status").json()["activity"] == a_quarter_done)
    assert client.post("/predict", content=photo_of("cat")).json()["label"] == "cat"
    assert len(client.get("/teach/catalogue").json()["classes"]) == 2
    may_finish.set()
    assert ending(client, job)["summary"] == ["Learned 3 photos", "Added 1 class"]


def test_a_stale_tab_cannot_take_away_what_it_has_not_seen(client, model):
    seen, keys = revision(client), upload(client, "cat", 2)
    apply(client, labelling(keys, "cat"))
    for update in (
        {"action": "undo", "revision": seen},
        {"action": "forget-class", "name": "cat", "revision": seen},
        labelling(keys, "dog"),
        labelling(keys, None),
    ):
        assert "another tab" in apply(client, update)["error"]
    assert sizes(model) == {"cat": 14, "dog": 12} and kept(model) == set(keys)


def test_a_failed_save_changes_nothing_and_can_be_repeated(client, model, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    update = labelling(upload(client, "bird", 3), "bird")
    with monkeypatch.context() as full_disk:
        full_disk.setattr(folder, "write_json", no_space)
        assert "No space left" in apply(client, update)["error"]
    apply(client, {"action": "rename", "old": "dog", "new": "hound"})
    assert sizes(model) == {"cat": 12, "hound": 12}
    assert apply(client, update)["verdict"]["added_classes"] == ["bird"]


def test_a_confirmed_label_leaves_the_queue(client):
    def suspects():
        return {item["key"]: item for item in client.get("/teach/review").json()["items"]}

    key = upload(client, "cat", 4)[3]
    apply(client, labelling([key], "dog"))
    assert (suspects()[key]["kind"], suspects()[key]["suggestion"]) == ("suspect", "cat")
    before = revision(client)
    apply(client, labelling([key], "dog", was="dog", confirm=True))
    assert key not in suspects() and revision(client) == before


def test_a_taught_file_is_shown_only_while_it_is_that_photo(client, model):
    changed, gone = sril.load(model).taught_photos()[:2]
    shown = client.get(f"/teach/photos/{changed.key.hex()}")
    assert Image.open(BytesIO(shown.content)).format == "JPEG"
    Image.new("RGB", (9, 9)).save(changed.path)
    Path(gone.path).unlink()
    for photo in (changed, gone):
        assert client.get(f"/teach/photos/{photo.key.hex()}").status_code == 404
    refused = apply(client, labelling([changed.key.hex()], "wolf", was=changed.label))
    assert "no longer the photo" in refused["error"]
    apply(client, labelling([gone.key.hex()], "wolf", was=gone.label))
    assert sizes(model)["wolf"] == 1
    apply(client, {"action": "forget-photos", "keys": [gone.key.hex()]})
    assert "wolf" not in sizes(model)


def test_photos_taught_from_a_zip_are_shown_and_moved(tmp_path, pets):
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        for file in pets.rglob("*.png"):
            archive.write(file, file.relative_to(pets))
    learner = quick_learner()
    learner.learn(tmp_path / "pets.zip")
    learner.save(model := tmp_path / "model")
    with teaching(model) as client:
        first, second = keys_of(client, "cat")[:2]
        assert client.get(f"/teach/photos/{first}").status_code == 200
        apply(client, labelling([first], "dog", was="cat"))
        apply(client, {"action": "forget-photos", "keys": [second]})
    assert sizes(model) == {"cat": 10, "dog": 13}


def test_a_method_that_trains_is_taught_too(tmp_path):
    with teaching(tmp_path / "model", new_learner=lambda: quick_learner("replay")) as client:
        answers = [labelling(upload(client, name, 6), name)["answers"] for name in ("cat", "dog")]
        assert not apply(client, {"action": "label", "answers": answers[0] + answers[1]})["error"]
        (key,) = upload(client, "bird", 1)
        assert key in {item["key"] for item in client.get("/teach/review").json()["items"]}
    assert sizes(tmp_path / "model") == {"cat": 6, "dog": 6}


def test_bad_input_is_refused_and_nothing_of_it_is_kept(client, model):
    for path, request, status in [
        ("/teach/photos", {"content": b"not a photo"}, 400),
        ("/teach/photos", {"content": photo_of("cat")[:-200]}, 400),
        ("/teach/updates", {"content": b"{"}, 422),
        ("/teach/updates", {"content": bytes(1_000_001)}, 413),
        ("/teach/updates", {"json": labelling(["../model.json"], "cat")}, 422),
        ("/teach/updates", {"json": {"action": "rename", "old": "cat", "new": " "}}, 400),
    ]:
        answer = client.post(path, **request)
        assert answer.status_code == status and answer.json()["error"]
    assert not (model / UPLOADS).exists()
    key = client.post("/teach/photos", files={"file": ("../x.html", photo_of("cat"))}).json()["key"]
    assert [file.name for file in (model / UPLOADS).iterdir()] == [f"{key}.jpg"]


def test_the_page_has_the_servers_protections(model):
    with teaching(model, token="s3cret") as client:
        assert "default-src 'none'" in client.get("/").headers["Content-Security-Policy"]
        assert client.get("/static/page/main.js").status_code == 200
        rename = {"action": "rename", "old": "cat", "new": "lion"}
        elsewhere = {"Authorization": "Bearer s3cret", "Origin": "https://shop.example"}
        assert client.post("/teach/updates", json=rename).status_code == 401
        assert client.post("/teach/updates", json=rename, headers=elsewhere).status_code == 403
        for path in ("status", "catalogue", "review", f"photos/{'0' * 32}"):
            assert client.get(f"/teach/{path}").status_code == 401
    assert "cat" in sizes(model)


def test_the_command_says_what_it_cannot_teach(command, model, pets):
    for arguments, cause in [
        (("pets.onnx", "--teach"), "cannot be taught"),
        ((pets, "--teach"), "holds other files"),
        (("new", "--teach", "--method", "frozen", *TINY), "works by task"),
        ((model, "--teach", "--method", "ncm"), "cannot change"),
        ((model, *TINY), "need --teach"),
    ]:
        code, _, error = command("serve", *arguments, "--port", 0)
        assert code == 1 and cause in error


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_the_command_makes_a_model_and_finishes_its_update_when_stopped(tmp_path):
    model = tmp_path / "new"
    arguments = [sys.executable, "-m", "sril", "serve", model, "--teach", "--port", "0", *TINY]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, **pipes) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline())[0]
            assert str(model.resolve() / UPLOADS) in server.stdout.readline()
            with httpx2.Client(base_url=address, timeout=60, trust_env=False) as client:
                assert client.get("/health").json()["status"] == "empty"
                assert client.post("/predict", content=photo_of("cat")).status_code == 503
                start(client, labelling(upload(client, "cat", 3), "cat"))
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0 and "Traceback" not in server.stderr.read()
        finally:
            server.kill()
    assert sizes(model) == {"cat": 3}
