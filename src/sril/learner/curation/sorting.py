"""Sorting a pile of unlabelled photos: sure labels, likely new classes, and what to label next."""

import csv
import io
import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sril.data.places import recorded_path
from sril.data.problems import Problems
from sril.data.sources import Photos
from sril.errors import SrilError, as_cell
from sril.files import write_bytes
from sril.learner.curation.likeness import sketch
from sril.learner.prediction import TorchPredictor
from sril.networks.backbone import unit
from sril.networks.classifiers import ROWS_AT_ONCE
from sril.runtime.predictions import Prediction

Status = Literal["unknown", "doubtful", "sure", "taught", "unreadable"]
STATUSES: tuple[Status, ...] = ("unknown", "doubtful", "sure", "taught", "unreadable")
SURE_FROM = 0.95
_MOST_COMPARED = 4000
_SMALLEST_GROUP = 3
_DOUBT_POWER = 4


@dataclass(frozen=True)
class Sorted:
    path: str | None
    label: str | None
    """Given only where the model is sure, or was taught this very photo."""
    status: Status
    guess: str | None = None
    score: float | None = None
    group: int | None = None
    """From 1, the largest first: unknown photos that probably show one new class."""
    rank: int | None = None
    """From 1: the order in which labelling the suggested photos helps most."""


def sort_pile(
    predictor: TorchPredictor,
    pile: Photos,
    taught: Mapping[bytes, str],
    taught_sketches: Tensor | None,
    suggest: int,
    is_calibrated: bool,
) -> list[Sorted]:
    """One row a photo, in the pile's order. A suggested photo's label is left to the user."""
    rows, problems = list[Sorted](), Problems()
    untaught, margins, sketches = list[int](), list[float](), list[Tensor]()
    for decoded, guess, embedding in predictor.with_embeddings(pile, top=2):
        path = recorded_path(decoded.photo.source)
        if embedding is None:
            problems.add(str(decoded.problem), decoded.cause)
            rows.append(Sorted(path, None, "unreadable"))
        elif decoded.key in taught:
            rows.append(Sorted(path, taught[decoded.key], "taught", guess.label, guess.score))
        else:
            status = _status(guess, is_calibrated)
            label = guess.label if status == "sure" else None
            untaught.append(len(rows))
            rows.append(Sorted(path, label, status, guess.label, guess.score))
            margins.append(_margin(guess))
            sketches.append(sketch(embedding[None]))
    problems.report(skip_bad=True)
    if not untaught:
        return rows
    seen = torch.cat(sketches)
    everything = seen if taught_sketches is None else torch.cat([seen, taught_sketches])
    new, known = unit(everything - everything.mean(0)).split(
        [len(seen), len(everything) - len(seen)]
    )
    strangers = [at for at, row in enumerate(untaught) if rows[row].status == "unknown"]
    for at, group in zip(strangers, likely_classes(new[strangers]), strict=True):
        rows[untaught[at]] = replace(rows[untaught[at]], group=group)
    for rank, at in enumerate(worth_labelling(new, torch.tensor(margins), known, suggest), 1):
        rows[untaught[at]] = replace(rows[untaught[at]], label=None, rank=rank)
    return rows


def _status(guess: Prediction, is_calibrated: bool) -> Status:
    if guess.unknown:
        return "unknown"
    is_sure = is_calibrated and guess.top[0].score >= SURE_FROM
    return "sure" if (is_sure if guess.accepted is None else guess.accepted) else "doubtful"


def _margin(guess: Prediction) -> float:
    """The log odds of the best class against the second. An unknown photo has none."""
    if guess.unknown or len(guess.top) < 2:
        return 0.0
    return math.log(guess.top[0].score / max(guess.top[1].score, 1e-38))


def likely_classes(directions: Tensor) -> list[int | None]:
    """Each unit row's group, by HDBSCAN, or None for one that resembles no others."""
    from sklearn.cluster import HDBSCAN

    if len(directions) < _SMALLEST_GROUP:
        return [None] * len(directions)
    sample = directions[:: math.ceil(len(directions) / _MOST_COMPARED)]
    distances = (1 - sample @ sample.T).clamp(min=0).fill_diagonal_(0).double().numpy()
    distances = (distances + distances.T) / 2
    # Allowed from the start, a single group would often swallow many classes.
    for single in (False, True):
        clustering = HDBSCAN(
            _SMALLEST_GROUP, metric="precomputed", allow_single_cluster=single, copy=True
        )
        if (found := clustering.fit_predict(distances)).max() >= 0:
            break
    nearest = torch.cat([(part @ sample.T).argmax(1) for part in directions.split(ROWS_AT_ONCE)])
    found = found[nearest.numpy()]
    by_size = np.argsort(-np.bincount(found[found >= 0]), kind="stable").tolist()
    number_of = {cluster: number for number, cluster in enumerate(by_size, 1)}
    return [number_of.get(cluster) for cluster in found.tolist()]


def worth_labelling(new: Tensor, margins: Tensor, known: Tensor, wanted: int) -> list[int]:
    """Uncertainty herding (Bae et al., 2025), over unit rows.

    Each pick is the photo that resembles the most doubtful photos not yet resembled by a `known`
    or picked one. Doubt alone would pick one hard scene many times over.
    """
    most_doubtful = margins.argsort(stable=True)[: max(_MOST_COMPARED, wanted)]
    candidates = new[most_doubtful]
    weighed = candidates[:_MOST_COMPARED]
    ties_share_a_rank = torch.searchsorted(margins.sort().values, margins[most_doubtful])
    doubt = (1 - ties_share_a_rank[: len(weighed)] / len(margins)) ** _DOUBT_POWER
    covered = torch.zeros(len(weighed))
    for part in known.split(ROWS_AT_ONCE) if len(known) else ():
        covered = covered.maximum(_likeness(part, weighed).amax(0))
    gains, picks = torch.full((len(candidates),), math.inf), list[int]()
    while len(picks) < min(wanted, len(candidates)):
        # Gains only ever fall, so one that is still the largest when refreshed is the best.
        best = int(gains.argmax())
        likeness = _likeness(candidates[best], weighed)
        gains[best] = (likeness - covered).clamp(min=0) @ doubt
        if gains[best] >= gains.max():
            picks.append(best)
            covered, gains[best] = covered.maximum(likeness), -1
    return most_doubtful[picks].tolist()


def _likeness(first: Tensor, second: Tensor) -> Tensor:
    return (first @ second.T).clamp(min=0).square()


def require_new_sheet(path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise SrilError(f"the sorted photos go in a file that ends in .csv, not {path}")
    if path.exists():
        raise SrilError(f"{path} exists, and may hold your corrections; name a new file")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_sheet(path: Path, rows: list[Sorted]) -> None:
    """Rows that need a person come first. The byte order mark tells Excel that it is UTF-8."""

    def urgency(row: Sorted) -> tuple[float, ...]:
        status = STATUSES.index(row.status)
        return row.rank or math.inf, status, row.group or math.inf, row.score or 0

    def cell(value: object) -> object:
        if isinstance(value, str):
            return as_cell(value)
        return f"{value:.4f}" if isinstance(value, float) else value

    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(each.name for each in fields(Sorted))
    table.writerows(map(cell, astuple(row)) for row in sorted(rows, key=urgency))
    write_bytes(path, text.getvalue().encode("utf-8-sig"))
