"""`sril info`, `forget`, `rename`, `undo` and `export`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sril
from sril.cli.common import AsJson, Device, ModelFolder, TaskText, print_json, print_table, say
from sril.errors import count

if TYPE_CHECKING:
    from sril.learner.learner import Learner


@contextmanager
def _editing(model: Path, device: str | None = "cpu") -> Iterator["Learner"]:
    from sril.learner import folder

    folder.require_model(model)
    with folder.locked(model):
        learner = sril.load(model, device=device)
        yield learner
        learner.save(model)


def info(model: ModelFolder, as_json: AsJson = False) -> None:
    """Show the classes, what is stored, and the history."""
    facts = sril.load(model, device="cpu").info()
    if as_json:
        print_json(facts)
        return
    say(
        [
            f"Method: {facts['method']}, on {facts['backbone']} at {facts['image_size']} pixels",
            f"Photos: {_what_is_held(facts)}",
            f"Scores: {'by task' if facts['tasks'] else _scores(facts)}",
            f"Undo: {count(facts['undo_steps'], 'step')}",
            "",
        ]
    )
    if tasks := [(t["descriptor"], len(t["classes"]), _scores(t)) for t in facts["tasks"]]:
        print_table([("Task", "Classes", "Scores"), *tasks])
        print()
    print_table([("Class", "Photos taught"), *facts["photos_per_class"].items()])
    print()
    events = [
        (event["time"], event["action"], event.get("photos", "")) for event in facts["history"]
    ]
    print_table([("When", "Action", "Photos"), *events])


def _scores(facts: dict[str, Any]) -> str:
    if photos := facts["calibration"]["photos"]:
        return f"calibrated on {count(photos, 'photo')}"
    return "not calibrated, and nothing is flagged unknown"


def _what_is_held(facts: dict[str, Any]) -> str:
    if facts["stored_images"]:
        return (
            f"this model holds {count(facts['stored_images'], 'photo')}, shrunk, and its undo "
            "history may hold more; anyone with the folder can view them"
        )
    if facts["stored_embeddings"]:
        return "this model holds no photos, only a hash and an embedding of each"
    return "this model holds no photos, only a hash of each and weights trained on them"


def forget(
    model: ModelFolder,
    classes: Annotated[list[str] | None, typer.Argument(metavar="[CLASS]...")] = None,
    photo: Annotated[list[Path] | None, typer.Option(help="A taught photo. Repeatable.")] = None,
    task: TaskText = None,
    device: Device = None,
) -> None:
    """Remove classes, photos or a task for good. This also clears the undo history."""
    with _editing(model, device) as learner:
        summary = learner.forget(*(classes or []), photos=photo or None, task=task)
    say([summary])


def rename(model: ModelFolder, old: str, new: str, task: TaskText = None) -> None:
    """Rename a class."""
    with _editing(model) as learner:
        learner.rename(old, new, task=task)
    say([f"Renamed {old} to {new}."])


def undo(model: ModelFolder) -> None:
    """Go back to before the last learn or rename."""
    with _editing(model) as learner:
        last = learner.info()["history"][-1]
        learner.undo()
    left = count(len(learner.classes), "class")
    say([f"Undid the {last['action']} of {last['time']}. The model has {left}."])


def export(
    model: ModelFolder,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    task: TaskText = None,
) -> None:
    """Write a self-contained model for ONNX Runtime."""
    sril.load(model, device="cpu").export(file, task=task)
    say([f"Wrote {file}; ONNX Runtime agrees with PyTorch on it."])
