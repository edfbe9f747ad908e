"""One task's embeddings, and the discriminant that is fitted and measured on them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sril.data.images import ImageSet, surviving
from sril.parts.closed_form.discriminant import fitter
from sril.parts.closed_form.followed import FollowedEmbeddings
from sril.parts.closed_form.samples import Samples
from sril.parts.near_duplicates import ALWAYS_FITTED, assign_folds, groups_within_classes
from sril.parts.validation import Validation


class TaskEmbeddings(FollowedEmbeddings):
    """`labels` are the model's. In its samples, the task's own classes count from 0."""

    trained_on: Tensor
    """(photos,): True for those that the delta was trained on, which cannot measure it."""

    def __init__(self, final_width: int) -> None:
        super().__init__(final_width)
        self.register_buffer("trained_on", torch.zeros(0, dtype=torch.bool))

    def add(self, images: ImageSet, embeddings: Tensor) -> None:
        super().add(images, embeddings)
        self.trained_on = F.pad(self.trained_on, (0, len(images)))

    def mark_trained_on(self, images: ImageSet) -> None:
        self.trained_on = self.trained_on.index_fill(0, self.rows_of(images), True)

    def forget(self, new_label_of: np.ndarray, photos: set[bytes]) -> None:
        kept = surviving(self.keys.numpy(), new_label_of[self.labels.numpy()], photos)
        self.trained_on = self.trained_on[kept]
        super().forget(new_label_of, photos)

    def samples(self, classes: int, without: ImageSet | None = None) -> Samples:
        samples = super().samples(classes, without)
        return replace(samples, labels=torch.searchsorted(self.labels.unique(), samples.labels))

    def cross_validate(self) -> Validation | None:
        """The discriminant's outputs on photos that neither it nor the delta was fitted on."""
        classes, labels, trained_on = self.labels.unique(), self.labels.numpy(), self.trained_on
        groups = groups_within_classes(self.directions(slice(None)), labels)
        folds = assign_folds(groups, labels, self.keys.numpy())
        # Where a class was trained on, the few photos that were held out of it go together.
        folds[np.isin(labels, labels[trained_on.numpy()])] = 0
        folds[trained_on.numpy()] = ALWAYS_FITTED
        fit_without, parts = fitter(self.samples(len(classes))), []
        for fold in np.unique(folds[folds != ALWAYS_FITTED]):
            held = folds == fold
            photos = self.embeddings[held], self.keys[held], self.labels[held]
            part = Validation.of(fit_without(held), *photos)
            parts.append(
                part._replace(predicted=classes[part.predicted], groups=torch.tensor(groups[held]))
            )
        return Validation.joined(parts)
