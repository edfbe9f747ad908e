"""Measure `audit`, `sort` and `threshold` with the default model.

    python benchmarks/curation.py TRAIN TEST [audit] [sort] [threshold]

TRAIN and TEST hold class folders. Each photo is embedded once, and the verbs' own functions run on
the embeddings.
"""

import sys
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

import sril
from sril.data import sources
from sril.data.images import rows_by_class
from sril.learner.curation.audit import audit
from sril.learner.curation.likeness import sketch
from sril.learner.curation.sorting import worth_labelling
from sril.learner.ledger import TaughtPhoto
from sril.networks.backbone import unit
from sril.parts.closed_form.discriminant import fit_discriminant
from sril.parts.closed_form.samples import Remembered, Samples

SEEDS = range(5)
FLIPPED, READ = 0.05, 0.075
FIRST_PHOTOS, ROUND, GOAL = 2, 20, 80


class Job:
    def __init__(self, train: str, test: str) -> None:
        self.learner = sril.Learner()
        self.learner.learn(train)
        self.classes, self.known = self.learner.classes, self.learner._remembered("measuring")
        self.features, self.labels = self.known.samples.embeddings(), self.known.samples.labels
        photos = list(sources.labelled(test, None, "test", ()).items)
        self.test = torch.from_numpy(self.learner.embed([photo.source for photo in photos]))
        self.truth = torch.tensor([self.classes.index(photo.label) for photo in photos])

    def _samples(self, features: Tensor, labels: Tensor) -> Samples:
        return Samples.of(features, labels, len(self.classes), self.known.samples.final_width)

    def flipped(self, seed: int, to_look_alikes: bool) -> Tensor:
        """The labels, with some changed to any other class or to one of the three nearest."""
        random, labels = np.random.default_rng(seed), self.labels.clone()
        rows = random.permutation(len(labels))[: round(FLIPPED * len(labels))]
        means = unit(self.known.samples.class_means() - self.features.mean(0))
        rivals = (means @ means.T).argsort(descending=True)[:, 1 : 4 if to_look_alikes else None]
        labels[rows] = rivals[labels[rows], random.integers(rivals.shape[1], size=len(rows))]
        return labels

    def audit(self) -> None:
        for to_look_alikes in (False, True):
            found = [self._found(self.flipped(seed, to_look_alikes)) for seed in SEEDS[:3]]
            kind = "a look-alike" if to_look_alikes else "any class"
            print(f"Flipped to {kind}: {fmean(found):.1f}% are in the first {READ:.1%}", flush=True)

    def _found(self, labels: Tensor) -> float:
        keys, wrong = self.known.keys, labels != self.labels
        photos = [TaughtPhoto(str(row), "", key.tobytes()) for row, key in enumerate(keys)]
        samples = self._samples(self.features, labels)
        suspects = audit(Remembered(keys, samples), photos, self.classes)
        first = [int(str(each.path)) for each in suspects[: round(READ * len(labels))]]
        return 100 * float(wrong[first].sum() / wrong.sum())

    def sort(self) -> None:
        for title, at_random in (("suggested", False), ("random", True)):
            added = [self._labels_to_reach_the_goal(seed, at_random) for seed in SEEDS]
            print(f"Added labels to reach {GOAL}%, {title}: {fmean(added):.0f} {added}", flush=True)

    def _labels_to_reach_the_goal(self, seed: int, at_random: bool) -> int:
        random, taught = np.random.default_rng(seed), np.zeros(len(self.labels), bool)
        for rows in rows_by_class(self.labels.numpy()).values():
            taught[random.permutation(rows)[:FIRST_PHOTOS]] = True
        start, sketches = int(taught.sum()), sketch(self.features)
        directions = unit(sketches - sketches.mean(0))
        while True:
            samples = self._samples(self.features[taught], self.labels[taught])
            head, pile = fit_discriminant(samples), np.flatnonzero(~taught)
            if 100 * (head.labels(self.test) == self.truth).float().mean() >= GOAL or taught.all():
                return int(taught.sum()) - start
            if at_random:
                taught[random.permutation(pile)[:ROUND]] = True
            else:
                margins = -head.logits(self.features[pile]).topk(2).values.diff()[:, 0]
                picks = worth_labelling(directions[pile], margins, directions[taught], ROUND)
                taught[pile[picks]] = True

    def threshold(self) -> None:
        for precision in (80, 90, 95, 97, 99):
            try:
                self.learner.threshold(precision)
            except sril.SrilError as error:
                print(error, flush=True)
                continue
            predictor = self.learner._predictor(None)
            answers = predictor.predictions(predictor.decide(self.test), top=1)
            pairs = zip(answers, self.truth.tolist(), strict=True)
            right = [each.label == self.classes[label] for each, label in pairs if each.accepted]
            share = len(right) / len(answers)
            print(f"Asked {precision}%: {share:.0%} accepted, {fmean(right):.1%} right", flush=True)


if __name__ == "__main__":
    parts = ("audit", "sort", "threshold")
    if len(sys.argv) < 3 or not set(sys.argv[3:]) <= set(parts):
        sys.exit(__doc__)
    job = Job(*sys.argv[1:3])
    for part in sys.argv[3:] or parts:
        getattr(job, part)()
