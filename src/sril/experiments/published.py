"""The published figure that stands beside a run, and whether the run is the same experiment."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sril.data.imagenet import listed_classes
from sril.experiments.recipe import Protocol, Published, Recipe, load_recipe
from sril.methods.base import MethodSettings
from sril.overrides import parse_overrides

_TRAINING_IMAGES = {"cifar100": 50_000, "imagenet1000": 1_281_167}
_TASK_KEYS = {"data", "first_classes", "increment", "online"}
_OF_TWO_HEADS = (
    "the paper's NME figure may come from a separate run "
    "with head_radius=3 and learn_head_scale=false"
)


class _Entry(NamedTuple):
    """What a paper ran: a built-in recipe with some changes."""

    source: str
    recipe: str
    method: str
    changes: str


@cache
def _figures() -> dict[_Entry, list[dict[str, str]]]:
    figures = defaultdict(list)
    for row in csv.DictReader(Path(__file__).with_name("published.csv").read_text().splitlines()):
        figures[_Entry(*(row[key] for key in _Entry._fields))].append(row)
    return dict(figures)


@cache
def _resolved(entry: _Entry) -> dict[str, Any]:
    protocol, settings = load_recipe(entry.recipe).resolve(
        entry.method, parse_overrides(entry.changes.split())
    )
    return protocol.model_dump() | settings.model_dump()


def caveat(published: dict[str, Any], classifier: str) -> str:
    """What is not known about how a figure was got. PODNet and AFC do say, and SRIL does not."""
    is_in_doubt = (published["method"], classifier) == ("sril", "nme")
    return _OF_TWO_HEADS if is_in_doubt and classifier in published["average_accuracy"] else ""


def published_for(
    recipe: Recipe,
    method: str,
    protocol: Protocol,
    settings: MethodSettings,
    images: int,
    class_names: Iterable[str] = (),
) -> dict[str, Any] | None:
    """The nearest published experiment on these tasks: this method's, or for context SRIL's."""
    own = protocol.model_dump() | settings.model_dump()

    def departures(entry: _Entry) -> list[str]:
        return [key for key, value in _resolved(entry).items() if own.get(key) != value]

    def on_these_tasks(name: str) -> list[_Entry]:
        entries = (entry for entry in _figures() if entry.method == name)
        return [entry for entry in entries if _TASK_KEYS.isdisjoint(departures(entry))]

    if recipe.published:
        published = recipe.published
        entry = _Entry(published.source, published.recipe, load_recipe(published.recipe).method, "")
    elif entries := on_these_tasks(method) or on_these_tasks("sril"):
        entry = min(entries, key=lambda each: (len(departures(each)), len(each.changes)))
        rows = _figures()[entry]
        published = Published(
            source=entry.source,
            recipe=entry.recipe,
            training_images=_TRAINING_IMAGES.get(protocol.data),
            average_accuracy={row["classifier"]: float(row["mean"]) for row in rows},
            deviation={
                row["classifier"]: float(row["deviation"]) for row in rows if row["deviation"]
            },
        )
    else:
        return None
    differing = departures(entry) if entry.method == method else ["method"]
    if published.training_images not in (None, images):
        differing.append("images")
    if (listed := listed_classes(protocol.data)) and not set(class_names) <= set(listed):
        differing.append("classes")
    return {
        **published.model_dump(),
        "method": entry.method,
        "departures": differing,
        "comparable": not differing,
    }
