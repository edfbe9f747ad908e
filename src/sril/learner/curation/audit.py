"""Ranking taught photos by how likely their label is wrong."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sril.data.images import rows_by_class, split_keys
from sril.data.preprocessing import Preprocessing
from sril.learner.calibration import calibrate
from sril.learner.ledger import TaughtPhoto, read_again
from sril.networks.backbone import unit
from sril.networks.classifiers import ROWS_AT_ONCE
from sril.pages import THUMBNAIL_SIDE, thumbnail, write_page
from sril.parts.closed_form.discriminant import fitter
from sril.parts.closed_form.samples import Remembered
from sril.parts.near_duplicates import (
    FOLDS,
    SAME_SHOT,
    assign_folds,
    groups_within_classes,
    typical_distance,
)
from sril.parts.validation import Validation

_SHOWN_IN_REPORT = 200
_GROUP_SIZE = 2
"""Smaller than the verdict's: other angles on a scene flatter a model, but do expose a label."""


@dataclass(frozen=True)
class Suspect:
    path: str | None
    label: str
    suggestion: str
    """The likeliest class. For most photos that is their label."""
    score: float
    """From 0 to 1: the probability, going by the other photos, that it does not show `label`."""
    key: bytes = field(repr=False)


@torch.no_grad()
def audit(known: Remembered, taught: Sequence[TaughtPhoto], classes: list[str]) -> list[Suspect]:
    """Each photo is judged by the default head, fitted without it and its near-duplicates.

    The photos of a class that has only one shot cannot be judged, and are left out.
    """
    samples, labels = known.samples, known.samples.labels.numpy()
    scenes = unit(known.scenes().float())
    typical, groups = typical_distance(scenes), groups_within_classes(scenes, labels, _GROUP_SIZE)
    folds = assign_folds(groups, labels, known.keys, every_photo=True)
    disputed = _has_twin_in_another_class(scenes, samples.labels, SAME_SHOT * typical)
    fit_without, keys = fitter(samples), torch.from_numpy(known.keys)
    parts, label_logits = [], []
    for asked in (folds == fold for fold in range(FOLDS)):
        if asked.any():
            # A class must keep a photo, even if all that it has left are disputed.
            can_spare = np.isin(labels, labels[~(asked | disputed)])
            judge = fit_without(asked | (disputed & can_spare))
            for rows in torch.from_numpy(np.flatnonzero(asked)).split(ROWS_AT_ONCE):
                embeddings, own = samples.embeddings(rows), samples.labels[rows]
                parts.append(Validation.of(judge, embeddings, keys[rows], own))
                label_logits.append(judge.logits(embeddings).gather(1, own[:, None])[:, 0])
    if (judged := Validation.joined(parts)) is None:
        return []
    temperature = calibrate(judged, judge.rough_temperature).temperature
    surprise = (judged.top_logits / temperature).logsumexp(1) - torch.cat(
        label_logits
    ) / temperature
    photo_of, order = {photo.key: photo for photo in taught}, surprise.argsort(descending=True)
    columns = judged.predicted[order].tolist(), (-(-surprise[order].clamp(min=0)).expm1()).tolist()
    return [
        Suspect(photo_of[key].path, photo_of[key].label, classes[best], score, key)
        for key, best, score in zip(split_keys(judged.keys[order].numpy()), *columns, strict=True)
    ]


def _has_twin_in_another_class(scenes: Tensor, labels: Tensor, same_shot: float) -> np.ndarray:
    """Twins lie nearest the same class mean, so only such photos need comparing."""
    sums = torch.zeros(int(labels.max()) + 1, scenes.shape[1]).index_add_(0, labels, scenes)
    means = unit(sums)
    nearest = torch.cat([(part @ means.T).argmax(1) for part in scenes.split(ROWS_AT_ONCE)])
    found = np.zeros(len(labels), bool)
    for rows in rows_by_class(nearest.numpy()).values():
        for part in torch.from_numpy(rows).split(ROWS_AT_ONCE):
            close = torch.cdist(scenes[part], scenes[rows]) <= same_shot
            found[part.numpy()] = (close & (labels[part, None] != labels[rows])).any(1).numpy()
    return found


def write_report(page: Path, suspects: list[Suspect]) -> None:
    """The doubted photos, each beside the surest photo of its label and of its suggestion."""
    doubted = [each for each in suspects if each.suggestion != each.label]
    surest = {each.label: each for each in suspects if each.suggestion == each.label and each.path}
    shown = doubted[:_SHOWN_IN_REPORT]
    examples = [surest[n] for s in shown for n in (s.label, s.suggestion) if n in surest]
    wanted = list({TaughtPhoto(s.path, s.label, s.key) for s in shown + examples if s.path})
    pictures = {
        decoded.key: b64encode(thumbnail(decoded.pixels)).decode()
        for chunk in read_again(wanted, THUMBNAIL_SIDE, Preprocessing())
        for decoded in chunk
        if decoded.pixels is not None
    }
    counts = {"doubted": len(doubted), "judged": len(suspects)}
    write_page(page, "audit.html", shown=shown, surest=surest, pictures=pictures, **counts)
