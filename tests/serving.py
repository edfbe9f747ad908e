"""Real servers on loopback, in a thread of the test's process."""

import time
from contextlib import contextmanager
from io import BytesIO
from threading import Thread

import httpx2
from PIL import Image
from support import quick_learner

from sril.cli.engines import open_classifier
from sril.conformance.subject import pictures
from sril.runtime.server import listening
from sril.runtime.server.app import Service
from sril.runtime.server.intake import Limits
from sril.runtime.server.live_model import LiveModel
from sril.teaching.editor import Editor
from sril.teaching.routes import TeachingPage


def photo_of(name, number=0, kind="PNG"):
    """A file's bytes, of a picture that `write_photos` does not make."""
    file = BytesIO()
    Image.fromarray(pictures(name, number + 1, 7)[number]).save(file, kind)
    return file.getvalue()


@contextmanager
def running(app):
    """Yields a client of the application."""
    with listening.listen("127.0.0.1", 0, None) as listener:
        server, address = listening.new_server(app), listening.address_of(listener)
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx2.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def teaching(model, token=None, new_learner=quick_learner, **limits):
    """As `sril serve MODEL --teach`."""
    editor = Editor(model, new_learner, None)
    live = LiveModel(model, open_classifier, may_be_missing=True)
    service = Service(live, Limits(**limits), token)
    page = TeachingPage(service, editor)
    try:
        with running(service.app) as client:
            yield client
    finally:
        page.jobs.finish()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
