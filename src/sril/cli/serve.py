"""`sril serve`."""

import sys
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sril.cli.common import Device, Overrides, say, with_options
from sril.cli.photos import require_same_settings
from sril.errors import SrilError

if TYPE_CHECKING:
    from sril.teaching.editor import Editor


def serve(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder or an ONNX file.")],
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    teach: Annotated[
        bool, typer.Option("--teach", help="Add a browser page that teaches MODEL, or makes it.")
    ] = False,
    token: Annotated[
        str | None,
        typer.Option(
            envvar="SRIL_TOKEN",
            help="A secret that clients must send. Other users can see options, so prefer the "
            "variable.",
        ),
    ] = None,
    max_megabytes: Annotated[int, typer.Option(min=1, help="The largest body.")] = 32,
    max_megapixels: Annotated[int, typer.Option(min=1, max=260, help="The largest photo.")] = 64,
    max_queue: Annotated[int, typer.Option(min=1, help="The most photos in hand at once.")] = 256,
    method: Annotated[str | None, typer.Option(help="For a model that the page makes.")] = None,
    backbone: Annotated[str | None, typer.Option(help="For a model that the page makes.")] = None,
    changes: Overrides = None,
    device: Device = None,
) -> None:
    """Answer predictions over HTTP, and follow MODEL's updates."""
    from sril.cli.engines import open_classifier
    from sril.runtime.server import listening
    from sril.runtime.server.app import Service
    from sril.runtime.server.intake import Limits
    from sril.runtime.server.live_model import LiveModel

    settings = with_options(changes, method=method or None, backbone=backbone or None)
    if settings and not teach:
        raise SrilError("--method, --backbone and --set describe a new model, so they need --teach")
    with listening.listen(host, port, token) as listener, ExitStack() as on_exit:
        editor = _editor(model, settings, device) if teach else None
        opener = partial(open_classifier, device=device)
        live = LiveModel(model.expanduser(), opener, may_be_missing=teach)
        service = Service(live, Limits(max_megabytes, max_megapixels, max_queue), token)
        lines = [f"Serving {model} at {listening.address_of(listener)} (Ctrl-C stops it)"]
        if editor:
            from sril.teaching.routes import TeachingPage

            on_exit.callback(TeachingPage(service, editor).jobs.finish)
            lines.append(f"Open it in a browser. Uploaded photos are kept in {editor.store.folder}")
        else:
            service.open_at_docs()
        say(lines)
        sys.stdout.flush()
        listening.run(service.app, listener)


def _editor(model: Path, settings: dict[str, Any], device: str | None) -> Editor:
    if model.suffix.lower() == ".onnx" and not model.is_dir():
        raise SrilError("an ONNX file cannot be taught; give --teach the model folder")
    if find_spec("torch") is None:
        raise SrilError("--teach needs PyTorch, which is not installed here; install all of sril")
    from sril.learner.learner import Learner
    from sril.teaching.editor import Editor

    editor = Editor(model, partial(Learner, **{"device": device, **settings}), device)
    if editor.learner.classes:
        require_same_settings(editor.learner, settings, model)
    return editor
