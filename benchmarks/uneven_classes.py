"""Compare the default head with `ncm` when some classes have very few photos.

    python benchmarks/uneven_classes.py TRAIN TEST

TRAIN and TEST hold class folders. Each photo is embedded once, by the default network.
"""

import sys
from random import Random
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

import sril
from sril.data import sources
from sril.data.images import rows_by_class
from sril.networks.classifiers import NearestMean
from sril.parts.closed_form.discriminant import fit_discriminant
from sril.parts.closed_form.samples import Samples

UNEVEN_CLASSES, UNEVEN_SIZES = 40, [15, 15, 15, 15, 15, 3, 2, 1]
EVEN_SIZES = [1, 2, 3, 5, 10, 20]
FINAL_WIDTH = 384  # An embedding ends with the backbone's own, which is what `ncm` reads.
Labelled = tuple[Tensor, Tensor]


def embedded(folders: list[str]) -> list[Labelled]:
    learner = sril.Learner()
    found = [list(sources.labelled(folder, None, "train", ()).items) for folder in folders]
    names = sorted({photo.label for photo in found[0]})
    Random(0).shuffle(names)  # As in photo_accuracy.py.
    return [
        (
            torch.from_numpy(learner.embed([photo.source for photo in photos])),
            torch.tensor([names.index(photo.label) for photo in photos]),
        )
        for photos in found
    ]


def accuracies(train: Labelled, test: Labelled, sizes: list[int], seed: int) -> Tensor:
    """(2, classes): each class's accuracy under the two heads, from `sizes` random photos each."""
    random, classes = np.random.default_rng(seed), len(sizes)
    members = rows_by_class(train[1].numpy())
    rows = np.concatenate([random.permutation(members[c])[:n] for c, n in enumerate(sizes)])
    features, labels = (column[rows] for column in train)
    asked, truth = (column[test[1] < classes] for column in test)
    means = Samples.of(features[:, -FINAL_WIDTH:], labels, classes).class_means()
    answers = (
        fit_discriminant(Samples.of(features, labels, classes, FINAL_WIDTH)).labels(asked),
        NearestMean(means).labels(asked[:, -FINAL_WIDTH:]),
    )
    right = torch.stack([truth[each == truth].bincount(minlength=classes) for each in answers])
    return 100 * right / truth.bincount(minlength=classes)


def show(title: str, runs: list[Tensor]) -> None:
    ours, ncm = (fmean(float(run[head].nanmean()) for run in runs) for head in range(2))
    print(f"{title}: default {ours:.1f}, ncm {ncm:.1f}", flush=True)


def main(train: Labelled, test: Labelled) -> None:
    classes = int(train[1].max()) + 1
    patterns = [
        np.resize(np.roll(UNEVEN_SIZES, shift), min(classes, UNEVEN_CLASSES))
        for shift in range(len(UNEVEN_SIZES))
    ]
    runs = [accuracies(train, test, list(sizes), seed) for seed, sizes in enumerate(patterns)]
    show("Uneven, all classes", runs)
    one_photo = [run[:, sizes == 1] for run, sizes in zip(runs, patterns, strict=True)]
    show("Uneven, one-photo classes", [torch.cat(one_photo, dim=1)])
    for size in EVEN_SIZES:
        show(f"{size} a class", [accuracies(train, test, [size] * classes, s) for s in range(8)])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*embedded(sys.argv[1:]))
