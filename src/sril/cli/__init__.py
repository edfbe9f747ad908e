"""The `sril` command. Each command imports what it needs, so `--help` answers at once."""

import atexit
import gc
import io
import os
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from sril.cli import curation, experiments, export, info, photos, predict, serve, sweeps, upkeep
from sril.errors import SrilError, printable
from sril.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    experiments.run,
    sweeps.sweep,
    sweeps.report,
    experiments.tune,
    experiments.check,
    photos.learn,
    predict.predict,
    photos.evaluate,
    info.info,
    curation.audit,
    curation.sort,
    curation.merge,
    curation.threshold,
    curation.rebuild,
    upkeep.forget,
    upkeep.rename,
    upkeep.undo,
    export.export,
    serve.serve,
):
    app.command()(command)
app.command("list")(experiments.list_names)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"sril {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Teach an image classifier new classes without forgetting the old ones."""


def _skip_last_collection() -> None:
    # Triton, which torch imports on demand, prints a page about leaks unless it is collected.
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    # Searching torch's many objects for cycles, while importing and again at exit, takes a sixth
    # of a short command's time.
    gc.set_threshold(5000, 10, 100)
    atexit.register(_skip_last_collection)
    _keep_names_whole()
    try:
        app(prog_name="sril")
    except SrilError as error:
        _fail(error.lines)
    except ModuleNotFoundError:
        if find_spec("torch"):
            raise
        _fail(["this needs the full install of sril; sril-runtime only predicts and serves"])
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail([f"{place}{error.strerror or error}"])


def _keep_names_whole() -> None:
    """Files and pipes get UTF-8, where Windows would use a code page that lacks most scripts."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            as_it_is = stream.isatty() or os.environ.get("PYTHONIOENCODING")
            # A name that a terminal cannot show must not end the command.
            stream.reconfigure(encoding=None if as_it_is else "utf-8", errors="backslashreplace")


def _fail(lines: list[str]) -> None:
    print("error: " + "\n".join(map(printable, lines)), file=sys.stderr)
    sys.exit(1)
