import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from io import BytesIO
from threading import Event

import httpx2
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from serving import eventually, photo_of, running
from support import labelled, python, quick_learner, write_photos

import sril
from sril.cli.engines import open_classifier
from sril.runtime.server.app import Service
from sril.runtime.server.intake import Limits
from sril.runtime.server.live_model import LiveModel

CAT, DOG = photo_of("cat"), photo_of("dog")


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    place = tmp_path_factory.mktemp("served")
    learner = quick_learner()
    learner.learn(write_photos(place / "pets", {"cat": 12, "dog": 12}))
    learner.save(place / "model")
    return place / "model"


@pytest.fixture
def model(taught, tmp_path):
    return shutil.copytree(taught, tmp_path / "model")


@pytest.fixture
def serve(model):
    with ExitStack() as servers:

        def start(opener=open_classifier, token=None, path=model, **limits):
            service = Service(LiveModel(path, opener), Limits(**limits), token)
            return servers.enter_context(running(service.app))

        yield start


class Held:
    """An opener whose classifier answers nothing until `go` is set."""

    def __init__(self):
        self.go, self.batches = Event(), []

    def __call__(self, path):
        self.real = open_classifier(path)
        return self

    def __getattr__(self, name):
        return getattr(self.real, name)

    def predict_pixels(self, pixels, **options):
        self.batches.append(len(pixels))
        assert self.go.wait(30)
        return self.real.predict_pixels(pixels, **options)


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def revision_of(model):
    return json.loads((model / "model.json").read_text())["revision"]


def begin_request(address, length):
    """A connection that has sent the headers of a prediction, and none of its body."""
    connection = socket.create_connection((address.host, address.port), timeout=30)
    connection.sendall(
        b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length
    )
    return connection


def test_a_body_and_a_form_are_answered_as_predict_answers(serve, model, command, tmp_path):
    (tmp_path / "cat.png").write_bytes(CAT)
    printed = json.loads(command("predict", model, "cat.png", "--json")[1])
    client = serve()
    in_form = client.post("/predict", files={"file": ("cat.png", CAT)}).json()
    assert in_form == {**printed, "revision": revision_of(model)}
    as_curl_sends = {"Content-Type": "application/x-www-form-urlencoded"}
    as_body = client.post("/predict?top=1", content=CAT, headers=as_curl_sends).json()
    assert as_body == {**in_form, "path": None, "top": printed["top"][:1]}
    health = client.get("/health").json()
    assert (health["revision"], health["classes"]) == (revision_of(model), ["cat", "dog"])
    assert metric(client, "sril_requests_total", route="/predict", status="200") == 2


def test_a_model_with_tasks_is_asked_by_task(serve, tmp_path):
    learner = quick_learner("frozen")
    learner.learn(*labelled({"cat": 6, "dog": 6}), task="pets")
    learner.learn(*labelled({"oak": 6, "elm": 6}), task="trees")
    learner.save(tmp_path / "tasks")
    client = serve(path=tmp_path / "tasks")
    assert client.get("/health").json()["tasks"] == ["pets", "trees"]
    assert client.post("/predict?task=trees", content=CAT).json()["label"] in ("oak", "elm")
    refused = client.post("/predict", content=CAT)
    assert refused.status_code == 400 and "'pets'" in refused.json()["error"]


def test_bad_requests_name_their_cause_and_no_named_file_is_opened(serve, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(CAT)
    client, before = serve(), set(tmp_path.rglob("*"))
    no_boundary = {"Content-Type": "multipart/form-data"}
    for request, status, cause in [
        ({"content": b""}, 400, "send a photo"),
        ({"content": CAT[: len(CAT) // 2]}, 400, "damaged"),
        ({"content": str(path)}, 400, "not a photo"),
        ({"json": {"url": path.as_uri()}}, 400, "not a photo"),
        ({"files": {"file": (str(path), b"")}}, 400, "not a photo"),
        ({"files": {"file": (None, str(path))}}, 400, "field 'file'"),
        ({"files": {"photo": CAT}}, 400, "field 'file'"),
        ({"files": [("file", CAT), ("file", DOG)]}, 400, "Too many files"),
        ({"content": CAT, "headers": no_boundary}, 400, "boundary"),
        ({"content": CAT, "params": {"top": 0}}, 422, "top"),
        ({"content": CAT, "params": {"task": "pets"}}, 400, "task"),
    ]:
        answer = client.post("/predict", **request)
        assert (answer.status_code, cause in answer.json()["error"]) == (status, True), answer.text
    assert client.post("/predict", content=CAT).json()["label"] == "cat"
    assert set(tmp_path.rglob("*")) == before and metric(client, "sril_queue_photos") == 0


def test_limits_on_bytes_pixels_and_time(serve):
    client = serve(megabytes=1, megapixels=1, upload_seconds=0.3)
    with begin_request(client.base_url, 10**9) as connection:
        assert b" 413 " in connection.recv(1000)
    with begin_request(client.base_url, 10) as connection:
        assert b" 408 " in connection.recv(1000)
    client = serve(megabytes=1, megapixels=1)
    of_unstated_length = client.post("/predict", content=iter([bytes(400_000)] * 3))
    assert of_unstated_length.status_code == 413 and "1 MB" in of_unstated_length.text
    Image.new("1", (1001, 1000)).save(file := BytesIO(), "PNG")
    too_wide = client.post("/predict", content=file.getvalue())
    assert too_wide.status_code == 413 and "megapixel" in too_wide.text


def test_waiting_photos_share_a_batch_and_a_full_queue_refuses(serve):
    held = Held()
    client = serve(held, queue=8)
    asked = [("cat", CAT, 1), ("dog", DOG, 2)] * 4
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(client.post, f"/predict?top={k}", content=p) for _, p, k in asked]
        eventually(lambda: metric(client, "sril_queue_photos") == 8)
        refused = client.post("/predict", content=CAT)
        held.go.set()
    assert refused.status_code == 503 and refused.headers["Retry-After"] == "1"
    got = [(a.result().json()["label"], len(a.result().json()["top"])) for a in answers]
    assert got == [(name, top) for name, _, top in asked]
    assert sum(held.batches) == 8 and max(held.batches) > 1


def test_the_queue_holds_only_so_many_bytes(serve):
    held, large = Held(), CAT.ljust(999_000, b"\0")
    client = serve(held, megabytes=1)
    with ThreadPoolExecutor(9) as pool:
        answers = [pool.submit(client.post, "/predict", content=large) for _ in range(9)]
        eventually(lambda: any(answer.done() for answer in answers))
        held.go.set()
    assert {answer.result().status_code for answer in answers} == {200, 503}
    assert client.post("/predict", content=large).status_code == 200


def test_updates_are_followed_without_failing_a_request(serve, model, command, tmp_path):
    client, stop = serve(), Event()
    classes_by_revision = {revision_of(model): {"cat", "dog"}}

    def keep_asking():
        answers = []
        while not stop.wait(0.02):
            answers.append(client.post("/predict", content=CAT).raise_for_status().json())
        return answers

    birds = write_photos(tmp_path / "birds", {"bird": 6})
    with ThreadPoolExecutor(2) as pool:
        askers = [pool.submit(keep_asking) for _ in range(2)]
        try:
            for update, classes in [
                (("learn", model, birds), {"cat", "dog", "bird"}),
                (("undo", model), {"cat", "dog"}),
                (("forget", model, "dog"), {"cat"}),
            ]:
                assert command(*update)[0] == 0
                classes_by_revision[revision_of(model)] = classes
                eventually(lambda: client.get("/health").json()["revision"] == revision_of(model))
        finally:
            stop.set()
    for answer in (answer for asker in askers for answer in asker.result()):
        assert {each["label"] for each in answer["top"]} == classes_by_revision[answer["revision"]]
    assert metric(client, "sril_model_updates_total") == 3


def test_a_damaged_update_leaves_the_last_good_model_until_it_is_whole(serve, model, tmp_path):
    client, good = serve(), revision_of(model)
    learner = sril.load(model)
    learner.learn(*labelled({"bird": 6}))
    learner.save(newer := tmp_path / "newer")
    for damage, cause in [
        (lambda: (model / "model.json").write_text("{"), "not valid JSON"),
        (lambda: shutil.rmtree(model), "does not exist"),
        (lambda: (model.mkdir(), shutil.copy(newer / "model.json", model)), "is missing"),
    ]:
        damage()
        eventually(lambda cause=cause: cause in (client.get("/health").json()["problem"] or ""))
        assert client.get("/health").json()["status"] == "stale"
        assert client.post("/predict", content=CAT).json()["revision"] == good
    assert metric(client, "sril_model_stale") == 1
    for file in newer.glob("*.safetensors"):
        shutil.copy(file, model)
    eventually(lambda: client.get("/health").json()["status"] == "ok", seconds=20)
    assert client.post("/predict", content=CAT).json()["revision"] == revision_of(newer)


def test_a_page_from_elsewhere_is_refused(serve):
    client = serve()
    port = client.base_url.port
    for headers, status in [
        ({"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}, 200),
        ({"Host": f"[::1]:{port}"}, 200),
        ({"Host": f"shop.example:{port}", "Origin": f"http://shop.example:{port}"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://shop.example"}, 403),
        ({"Origin": f"http://127.0.0.1:{port + 1}"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        assert client.post("/predict", content=CAT, headers=headers).status_code == status, headers


def test_a_token_guards_all_but_the_documentation(serve):
    client = serve(token="s3cret")
    for method, path in [("POST", "/predict"), ("GET", "/health"), ("GET", "/metrics")]:
        for given, status in [(b"x", 401), (b"Bearer s3cre\xff", 401), (b"Bearer s3cret", 200)]:
            headers = {"Authorization": given, "Host": "shop.example"}
            assert client.request(method, path, content=CAT, headers=headers).status_code == status
    linked = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", client.get("/docs").text)
    assert len(linked) == 4 and all(link.startswith("./") for link in linked)
    assert all(client.get(link[1:]).status_code == 200 for link in linked)


def test_the_command_refuses_to_start_unsafely_or_without_a_model(command, model, monkeypatch):
    monkeypatch.delenv("SRIL_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in [
            ((model, "--host", "0.0.0.0"), "needs a token"),
            ((model, "--host", ""), "needs a token"),
            ((model, "--token", ""), "a token is"),
            ((model, "--port", taken.getsockname()[1]), "another --host or --port"),
            (("absent", "--port", 0), "does not exist"),
        ]:
            code, _, error = command("serve", *arguments)
            assert code == 1 and cause in error


def test_the_server_keeps_to_its_schema(serve):
    import schemathesis
    from hypothesis import HealthCheck, given, settings
    from schemathesis.specs.openapi.checks import positive_data_acceptance

    client = serve()
    schema = schemathesis.openapi.from_url(str(client.base_url.join("/openapi.json")))
    operations = [result.ok() for result in schema.get_all_operations()]
    assert {operation.path for operation in operations} == {"/predict", "/health", "/metrics"}
    schema["/predict"]["POST"].validate_response(
        schema["/predict"]["POST"].Case(body=CAT, media_type="application/octet-stream").call()
    )
    for operation in operations:
        for mode in schemathesis.GenerationMode if operation.path == "/predict" else ["positive"]:

            @settings(
                max_examples=20,
                derandomize=True,
                deadline=None,
                suppress_health_check=list(HealthCheck),
            )
            @given(case=operation.as_strategy(schemathesis.GenerationMode(mode)))
            def check(case):
                # Random bytes fit the schema, and are rightly refused as not a photo.
                case.call_and_validate(excluded_checks=[positive_data_acceptance])

            check()


def test_the_server_imports_no_torch():
    code = "import sys, sril.cli, sril.runtime.server.app; print('torch' in sys.modules)"
    assert python(code).stdout == "False\n"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_the_command_serves_an_export_and_finishes_a_request_when_stopped(model, tmp_path):
    sril.load(model).export(file := tmp_path / "pets.onnx")
    arguments = [sys.executable, "-m", "sril", "serve", file, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, **pipes) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline())[0]
            with httpx2.Client(base_url=address, timeout=60, trust_env=False) as client:
                assert client.get("/", follow_redirects=True).url.path == "/docs"
                with begin_request(client.base_url, len(DOG)) as connection:
                    eventually(lambda: metric(client, "sril_queue_photos") == 1)
                    server.send_signal(signal.SIGTERM)
                    connection.sendall(DOG)
                    assert b'"label":"dog"' in connection.makefile("rb").read()
            assert (server.wait(30), server.stderr.read()) == (0, "")
        finally:
            server.kill()
