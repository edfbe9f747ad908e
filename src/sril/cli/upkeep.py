"""`sril forget`, `rename` and `undo`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import sril
from sril.cli.common import Device, ModelFolder, TaskText, say
from sril.errors import count

if TYPE_CHECKING:
    from sril.learner.learner import Learner


@contextmanager
def editing(model: Path, device: str | None = "cpu") -> Iterator[Learner]:
    from sril.learner import folder

    folder.require_model(model)
    with folder.locked(model):
        learner = sril.load(model, device=device)
        yield learner
        learner.save(model)


def forget(
    model: ModelFolder,
    classes: Annotated[list[str] | None, typer.Argument(metavar="[CLASS]...")] = None,
    photo: Annotated[list[Path] | None, typer.Option(help="A taught photo. Repeatable.")] = None,
    task: TaskText = None,
    device: Device = None,
) -> None:
    """Remove classes, photos or a task for good. This also clears the undo history."""
    with editing(model, device) as learner:
        summary = learner.forget(*(classes or []), photos=photo or None, task=task)
    say([summary])


def rename(model: ModelFolder, old: str, new: str, task: TaskText = None) -> None:
    """Rename a class."""
    with editing(model) as learner:
        learner.rename(old, new, task=task)
    say([f"Renamed {old} to {new}."])


def undo(model: ModelFolder) -> None:
    """Go back to before the last learn, rename, merge or threshold."""
    with editing(model) as learner:
        last = learner.info()["history"][-1]
        learner.undo()
    left = count(len(learner.classes), "class")
    say([f"Undid the {last['action']} of {last['time']}. The model has {left}."])
