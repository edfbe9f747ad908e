"""`sril serve`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from sril.cli.common import Device
from sril.errors import printable


def serve(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder or an ONNX file.")],
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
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
    device: Device = None,
) -> None:
    """Answer predictions over HTTP, and follow MODEL's updates."""
    from sril.cli.engines import open_classifier
    from sril.runtime.server import listening
    from sril.runtime.server.app import Service
    from sril.runtime.server.intake import Limits
    from sril.runtime.server.live_model import LiveModel

    with listening.listen(host, port, token) as listener:
        live = LiveModel(model, partial(open_classifier, device=device))
        service = Service(live, Limits(max_megabytes, max_megapixels, max_queue), token)
        service.open_at_docs()
        address = listening.address_of(listener)
        print(printable(f"Serving {model} at {address} (Ctrl-C stops it)"), flush=True)
        listening.run(service.app, listener)
