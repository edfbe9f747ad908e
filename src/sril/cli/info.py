"""`sril info`."""

from pathlib import Path
from typing import Any

import sril
from sril.cli.common import AsJson, ModelFolder, print_json, print_table, say
from sril.data.uploads import UPLOADS, uploaded_photos
from sril.errors import count


def info(model: ModelFolder, as_json: AsJson = False) -> None:
    """Show the classes, what is stored, and the history."""
    from sril.runtime.model_folder import read_info

    facts = read_info(model.expanduser()) or sril.load(model, device="cpu").info()
    if as_json:
        print_json(facts)
        return
    say(
        [
            f"Method: {facts['method']}, on {facts['backbone']} at {facts['image_size']} pixels",
            f"Photos: {_what_is_held(facts)}",
            *_also_held(facts, model),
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


def _also_held(facts: dict[str, Any], model: Path) -> list[str]:
    lines = []
    if paths := facts["stored_paths"]:
        lines.append(f"Paths: it records where {count(paths, 'photo')} were; exports do not")
    if uploads := len(uploaded_photos(model)):
        lines.append(f"Uploads: it does hold {count(uploads, 'photo')}, in {model / UPLOADS}")
    if threshold := facts["threshold"]:
        checks = count(facts["threshold_photos"], "photo")
        lines.append(
            f"Threshold: {threshold['precision']:g}% precision, at which "
            f"{threshold['accepted']:.0f}% of answers are accepted; it keeps the hash, path and "
            f"embedding of {checks} for this"
        )
    return lines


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
    if buffers := facts["uncounted_buffers"]:
        return f"it cannot be known whether this model holds photos in its method's {buffers[0]!r}"
    if facts["stored_embeddings"]:
        return "this model holds no photos, only a hash and an embedding of each"
    return "this model holds no photos, only a hash of each and weights trained on them"
