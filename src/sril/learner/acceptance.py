"""The least score at which answers are right often enough, and the evidence for it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sril import progress
from sril.data.images import ImageSet, Spool
from sril.data.preprocessing import Preprocessing
from sril.errors import count
from sril.learner.calibration import Calibration
from sril.learner.ledger import Ledger, read_again
from sril.networks.classifiers import Classifier
from sril.parts.validation import Validation
from sril.settings import Settings

NOTHING_ACCEPTED = 2.0
FLATTERY = 3
"""New photos have up to this many times the odds of error of photos held out of the taught ones."""
_RISK = 0.05
_STARTS = (10, 40, 80)
"""The per cents of the photos, surest first, from which a run of tests begins."""


class Threshold(Settings):
    """Figures are in per cent."""

    precision: float
    """As asked: the share of accepted answers that must be right."""
    accepted: float = 0.0
    """The share of the measured photos that are accepted. 0 if the precision is out of reach."""
    best_precision: float = 0.0
    """The highest that the evidence could support."""
    new_photos: int = 0
    held_out_photos: int = 0

    def lines(self) -> list[str]:
        if not self.accepted:
            return [f"Threshold: no answer is accepted, because {self.out_of_reach()}."]
        return [
            f"Threshold: {self.accepted:.0f}% of answers are accepted, and at least "
            f"{self.precision:g}% of those are right (95% confidence, from {self._basis()})."
        ]

    def out_of_reach(self) -> str:
        best = math.floor(10 * self.best_precision) / 10
        shown = f"{self._basis()} can show at most {best:g}%"
        return f"a precision of {self.precision:g}% is out of reach: {shown}"

    def _basis(self) -> str:
        kinds = {"new photo": self.new_photos, "held-out taught photo": self.held_out_photos}
        return " and ".join(count(n, kind) for kind, n in kinds.items() if n) or "no photos"

    def __str__(self) -> str:
        return "\n".join(self.lines())


class Checks(Ledger):
    """The labelled photos that were given to `threshold`. They are measured, and never learned."""

    embeddings: Tensor
    """(photos, width), under the network as it is now."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("embeddings", torch.zeros(0, dtype=torch.float16))

    def read_again(self, classes: Sequence[str], side: int, how: Preprocessing) -> ImageSet:
        """For a network that has changed. Photos that are gone, or were no files, are dropped."""
        spool, found = Spool(side), set[bytes]()
        for chunk in read_again([each for each in self.photos(classes) if each.path], side, how):
            for decoded in chunk:
                if decoded.pixels is not None:
                    spool.append(decoded.pixels)
                    found.add(decoded.key)
        if lost := len(self) - len(found):
            progress.warn(
                f"the threshold has lost {count(lost, 'photo')} that cannot be read again"
            )
        self.keep(np.array([key in found for key in self.key_list()]), np.arange(len(classes)))
        return ImageSet(spool, side, np.arange(len(self)), self.labels.numpy(), self.keys.numpy())

    def validation(self, classifier: Classifier) -> Validation | None:
        if not len(self):
            return None
        return Validation.of(classifier, self.embeddings, self.keys, self.labels)


class Evidence(NamedTuple):
    """One row a photo."""

    scores: np.ndarray
    """0 for a photo that is flagged unknown, since that is never accepted."""
    right: np.ndarray
    weights: np.ndarray
    """What a right answer counts for. A wrong one always counts in full."""

    @classmethod
    def of(cls, validation: Validation, calibration: Calibration, weight: float) -> Evidence:
        scores = (validation.top_logits / calibration.temperature).softmax(1)[:, 0]
        if calibration.unknown_below is not None:
            scores = scores * (validation.familiarity >= calibration.unknown_below)
        right = (validation.predicted == validation.labels).numpy()
        return cls(scores.numpy(), right, np.full(len(right), weight))


def fit_threshold(
    precision: float, calibration: Calibration, new: Validation | None, held_out: Validation | None
) -> tuple[float, Threshold]:
    """The least accepted score. `held_out` speaks only for the classes that `new` lacks."""
    if new is not None and held_out is not None:
        uncovered = ~torch.isin(held_out.labels, new.labels)
        held_out = Validation(*(column[uncovered] for column in held_out))
    sources = ((new, 1.0), (held_out, 1 / FLATTERY))
    found = [Evidence.of(each, calibration, weight) for each, weight in sources if each]
    sizes = [len(each.labels) if each else 0 for each, _ in sources]
    result = Threshold(precision=precision, new_photos=sizes[0], held_out_photos=sizes[1])
    if not sum(sizes):
        return NOTHING_ACCEPTED, result
    evidence = Evidence(*map(np.concatenate, zip(*found, strict=True)))
    least_score, best = least_accepted_score(evidence, precision / 100)
    accepted = 100 * float((evidence.scores >= least_score).mean())
    return least_score, result.model_copy(update={"accepted": accepted, "best_precision": best})


def least_accepted_score(evidence: Evidence, precision: float) -> tuple[float, float]:
    """The score, and the highest precision in reach, by "learn then test" (Angelopoulos, 2021).

    Each start tests ever lower scores and stops at the first that fails, so trying many scores
    spends no more of the risk than trying one.
    """
    from scipy.stats import beta

    order = np.argsort(-evidence.scores, kind="stable")
    scores, right, weights = (column[order] for column in evidence)
    if not (known := int((scores > 0).sum())):
        return NOTHING_ACCEPTED, 0.0
    candidates = scores[np.ceil(np.arange(1, 101) / 100 * known).astype(int) - 1]
    last = np.searchsorted(-scores, -candidates, side="right") - 1
    hits, misses = (right * weights).cumsum()[last], (~right).cumsum()[last]
    # Clopper and Pearson's lower bound, which is 0 without a hit.
    bounds = np.nan_to_num(beta.ppf(_RISK / len(_STARTS), hits, misses + 1))
    least_score = NOTHING_ACCEPTED
    for start in _STARTS:
        passed = np.logical_and.accumulate(bounds[start - 1 :] >= precision)
        least_score = float(candidates[start - 1 :][passed].min(initial=least_score))
    return least_score, 100 * float(max(bounds[start - 1] for start in _STARTS))
