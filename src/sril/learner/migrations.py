"""Bringing a state that an earlier release stored up to today's format, as it is read.

A migrated state predicts as it did. Nothing is written until the model is saved.
"""

from typing import Any

import torch
from torch import Tensor

from sril.learner.acceptance import Checks
from sril.parts.closed_form.triangle import packed

Entry = dict[str, Any]
Tensors = dict[str, Tensor]


def migrate(version: int, entry: Entry, tensors: Tensors) -> None:
    """Edit a state's entry in `model.json`, and its tensors by name, in place."""
    for steps in _STEPS[version - 1 :]:
        for step in steps:
            step(entry, tensors)


def _name_the_preprocessing(entry: Entry, tensors: Tensors) -> None:
    entry.setdefault("preprocessing", {"colours": "as-stored"})


def _drop_forgotten_descriptors(entry: Entry, tensors: Tensors) -> None:
    known = {task["descriptor"] for task in entry.get("known_tasks", ())}
    entry["history"] = without_tasks_but(entry["history"], known)


def without_tasks_but(history: Any, descriptors: set[str]) -> tuple[dict[str, Any], ...]:
    """The events, with no word of any task whose descriptor is not listed."""
    return tuple(
        {key: value for key, value in event.items() if key != "task" or value in descriptors}
        for event in history
    )


def _archive_embeddings(entry: Entry, tensors: Tensors) -> None:
    if "method.embeddings" not in tensors:
        return
    tensors["method.archive.embeddings.0"] = tensors.pop("method.embeddings")
    tensors["method.groups"] = torch.full_like(tensors["method.labels"], -1, dtype=torch.int32)
    tensors["method.grouped_at"] = torch.zeros(())
    if "method.classifier.axes" in tensors:
        for name in ("counts", "means", "triangle"):
            tensors[f"method.archive.totals.{name}"] = torch.zeros(0)


def _keep_the_discriminants_familiarity(entry: Entry, tensors: Tensors) -> None:
    """Its stored threshold holds for a familiarity that ignores class sizes and the runner-up."""
    for owner in ("method.classifier", "method.discriminant"):
        if f"{owner}.axes" in tensors:
            classes = len(tensors[f"{owner}.means"])
            tensors[f"{owner}.typical"] = torch.ones(classes)
            tensors[f"{owner}.powers"] = torch.tensor([0.25, 0.0] if classes else [])


def _add_paths_and_checks(entry: Entry, tensors: Tensors) -> None:
    photos = len(tensors.get("taught.labels", ()))
    tensors["taught.paths"] = torch.zeros(photos, dtype=torch.uint8)
    tensors.update(Checks().state_dict(prefix="checks."))


def _pack_the_scatter(entry: Entry, tensors: Tensors) -> None:
    if "method.statistics.scatter" in tensors:
        tensors["method.statistics.triangle"] = packed(tensors.pop("method.statistics.scatter"))


_STEPS = [
    # From format 1 to 2.
    [
        _name_the_preprocessing,
        _drop_forgotten_descriptors,
        _archive_embeddings,
        _add_paths_and_checks,
        _keep_the_discriminants_familiarity,
    ],
    # From format 2 to 3.
    [_pack_the_scatter],
]
