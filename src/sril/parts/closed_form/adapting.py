"""Deciding whether an update is worth training a LoRA delta for, and whether to keep it."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

from sril import progress
from sril.data.images import ImageSet
from sril.parts.closed_form.discriminant import fit_discriminant
from sril.parts.closed_form.followed import FollowedEmbeddings
from sril.parts.near_duplicates import ALWAYS_FITTED, assign_folds, groups_within_classes
from sril.parts.optimisation import TrainingSettings

_FEWEST_PHOTOS = 32


class AdaptingSettings(TrainingSettings):
    adapt_below: float = Field(99.0, ge=0, le=100)
    """With a delta, the accuracy that makes training needless. At 100, every update trains."""

    lora_defaults: ClassVar[dict[str, Any]] = {
        "crop": "affine",
        "flip": False,
        "training_size": 112,
    }
    benchmark_defaults: ClassVar[dict[str, Any]] = {"adapt_below": 100.0}

    def unused(self) -> dict[str, str]:
        return super().unused() | ({} if self.lora_rank else {"adapt_below": "lora_rank = 0"})


def reason_not_to_adapt(
    followed: FollowedEmbeddings, images: ImageSet, classes: int, enough: float
) -> str | None:
    """Without classes to tell apart and mistakes to mend, training can only harm.

    `images` are the update's photos, whose embeddings `followed` already holds.
    """
    if enough == 100:
        return None
    if len(np.unique(images.labels)) < 2 or len(images) < _FEWEST_PHOTOS:
        return f"adapting takes two classes and {_FEWEST_PHOTOS} photos"
    accuracy = _cross_validated(followed, images, classes)
    if accuracy is None:
        return "no class has two distinct photos"
    return f"it already gets {accuracy:.1f}% of these right" if accuracy >= enough else None


def follow_training(
    followed: FollowedEmbeddings,
    anchors: ImageSet,
    held: ImageSet,
    embed: Callable[[ImageSet], Tensor],
    on_trial: bool,
) -> bool:
    """Move the embeddings to the newly trained network, which `embed` runs.

    If it is `on_trial` and the `held` photos fare worse, nothing moves and the result is False.
    Those photos are no anchors: their classes would move towards them, and flatter the verdict.
    """
    before, loss_before = followed.embeddings, followed.loss_on(held) if on_trial else 0.0
    followed.follow(anchors, embed(anchors))
    if len(held):
        followed.replace(held, embed(held))
    if on_trial and followed.loss_on(held) > loss_before:
        progress.note("The network stays as it was, since held-out photos fared worse.")
        followed.embeddings = before
        return False
    return True


def _cross_validated(followed: FollowedEmbeddings, images: ImageSet, classes: int) -> float | None:
    """The discriminant's accuracy on `images`, in per cent, from two folds."""
    groups = groups_within_classes(followed.directions(followed.rows_of(images)), images.labels)
    measured = assign_folds(groups, images.labels, images.keys) != ALWAYS_FITTED
    right = []
    for held in (images[measured & (groups % 2 == fold)] for fold in range(2)):
        if len(held):
            others = fit_discriminant(followed.samples(classes, without=held))
            embeddings = followed.embeddings[followed.rows_of(held)].float()
            right.append(others.labels(embeddings).numpy() == held.labels)
    return 100 * float(np.concatenate(right).mean()) if right else None
