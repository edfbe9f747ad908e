"""Photos set aside from training, on which a trained method is judged."""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from sril.data.images import ImageSet, rows_by_class
from sril.networks.backbone import Backbone
from sril.networks.classifiers import Classifier
from sril.networks.encoders import FinalEmbedding
from sril.parts.base import PartSettings
from sril.parts.memory import Memory, trimmed
from sril.parts.near_duplicates import similar_groups, typical_distance
from sril.parts.validation import Validation
from sril.training.task import Task

_LARGEST_SHARE = 0.2
_GROUP_SIZE = 3


class HoldOutSettings(PartSettings):
    holdout: int = Field(3, ge=0)

    benchmark_defaults: ClassVar[dict[str, Any]] = {"holdout": 0}


def hold_out(task: Task, backbone: Backbone | Tensor, wanted: np.ndarray) -> ImageSet:
    """Take up to `wanted[label]` photos a class out of `task.images`, and return them.

    A photo goes with all its near-duplicates, so that none is measured against its own twin.
    `backbone` tells which those are; so do the photos' embeddings, given in its place.
    """
    taken = np.zeros(len(task.images), bool)
    if wanted[task.taught_classes].max() > 0:
        embeddings = (
            backbone
            if isinstance(backbone, Tensor)
            else task.embed(FinalEmbedding(backbone), task.images)
        )
        typical = typical_distance(embeddings)
        for label, rows in rows_by_class(task.images.labels).items():
            spare = int(_LARGEST_SHARE * len(rows))
            room = min(wanted[label], spare)
            # If a class can spare two, groups of three do not fit and only outliers are taken.
            size = 2 if spare == 2 else _GROUP_SIZE
            for group in similar_groups(embeddings[rows], typical, size):
                if len(group) <= room:
                    taken[rows[group]] = True
                    room -= len(group)
    held, task.images = task.images[taken], task.images[~taken]
    return held


def validate(
    task: Task, encoder: nn.Module, classifier: Classifier, held: ImageSet
) -> Validation | None:
    """The classifier's outputs on the held-out photos, if there are any."""
    if not len(held):
        return None
    keys, labels = torch.tensor(held.keys), torch.tensor(held.labels)
    return Validation.of(classifier, task.embed(encoder, held), keys, labels)


def room_to_hold_out(wanted: int, quota: int) -> int:
    """`wanted` photos of a class, within a fifth of its `quota` of stored images."""
    return min(wanted, int(_LARGEST_SHARE * quota))


class HeldOut(Memory):
    """Held-out photos that are kept, so that each update is judged on the old classes too."""

    def take_from(self, task: Task, backbone: Backbone | Tensor, wanted: int, quota: int) -> None:
        each = np.full(task.classes, room_to_hold_out(wanted, quota))
        kept = trimmed(self.images, each)
        missing = each - np.bincount(kept.labels, minlength=task.classes)
        self.store(kept + hold_out(task, backbone, missing))
