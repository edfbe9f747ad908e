"""SRIL on a pretrained ViT: it trains a LoRA delta, and the default method's head predicts.

The head is fitted on an embedding of every photo ever taught, so until the delta first trains,
the model is the same as `discriminant`.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from sril import progress
from sril.data.images import ImageSet, rows_by_class
from sril.methods.rehearsal.sril import Sril, SrilSettings
from sril.networks.backbone import Backbone
from sril.networks.classifiers import NearestMean
from sril.networks.encoders import PooledLayers
from sril.networks.heads import Network
from sril.networks.lora import Delta
from sril.parts.closed_form.adapting import follow_training, reason_not_to_adapt
from sril.parts.closed_form.discriminant import fit_adapted_discriminant
from sril.parts.closed_form.followed import FollowedEmbeddings
from sril.parts.closed_form.samples import Remembered, Samples
from sril.parts.imprinting import balance, k_means_centres, mean_direction
from sril.parts.memory import herded, trimmed
from sril.parts.validation import Validation
from sril.training.stage import Stage
from sril.training.task import Task

_FEWEST_ANCHORS_A_CLASS = 3
_ANCHORS_A_NEW_PHOTO = 5
_RIVALS = 3


class SrilLora(Sril):
    def __init__(self, settings: SrilSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.followed = FollowedEmbeddings(backbone.width)

    def learn(self, task: Task) -> Validation | None:
        chosen, arrived = self.settings, task.images
        # 1. The new photos join the embeddings, and a few of each class are held out.
        self.followed.add(arrived, self._embed(task, arrived))
        reason_not_to = reason_not_to_adapt(
            self.followed, arrived, task.classes, chosen.adapt_below
        )
        quota = chosen.quota(task.classes)
        self.held_out.take_from(task, self._directions(arrived), chosen.holdout, quota)
        teacher = self.teacher()
        self.network.head.grow(task.classes)
        self._imprint(task.taught_classes)
        if reason_not_to:
            progress.note(f"The network stays as it is, since {reason_not_to}.")
        else:
            self._adapt(task, teacher)
            self._imprint(np.arange(task.classes))
        self.update_memory(task)
        if task.known_classes and chosen.finetune_epochs:
            balance(self.network, task, self.memory.images, chosen)
        # 4. The discriminant is fitted on all the embeddings.
        return self.refit_and_validate(task)

    def relabel(self, new_label_of: np.ndarray, moves: Mapping[bytes, int], task: Task) -> None:
        """Embeddings take their new labels, so a photo that is gone still counts."""
        self.followed.relabel(new_label_of, moves)
        for stored in (self.memory, self.held_out):
            stored.forget(new_label_of, set(moves))
        self.network.head.keep_classes(torch.from_numpy(np.flatnonzero(new_label_of >= 0)))

    def remembered(self, task: Task) -> Remembered:
        return Remembered(self.followed.keys.numpy(), self.followed.samples(task.classes))

    def encoder(self) -> nn.Module:
        return PooledLayers(self.network.backbone)

    def exemplars(self, task: Task, backbone: Backbone | None = None) -> ImageSet:
        stored, quota = self.memory.images, self.settings.quota(task.classes)
        taught = np.isin(stored.labels, task.taught_classes)
        candidates = stored[taught] + task.images
        kept = stored[~taught] + herded(candidates, self._directions(candidates), quota)
        return trimmed(kept, quota - self._held_out_counts(task))

    def _adapt(self, task: Task, teacher: Network) -> None:
        """A delta's first training is on trial, since the pretrained network may do better."""
        held = self.held_out.images
        ups = [layer.up for layer in self.network.modules() if isinstance(layer, Delta)]
        is_first = not any(map(torch.any, ups))
        on_trial = is_first and len(held) > 0 and self.settings.adapt_below < 100
        # 2. Algorithm 1 trains the delta, on the new photos and a sample of the memory.
        task.train(self._with_replay(task, self.main_stage(task, self.objective(task, teacher))))
        # 3. Some photos are embedded again, and the other embeddings follow their drift.
        embed = partial(self._embed, task)
        if not follow_training(self.followed, self._anchors(task), held, embed, on_trial):
            for up in ups:
                nn.init.zeros_(up)

    def _with_replay(self, task: Task, stage: Stage) -> Stage:
        """`stage` over the new photos and fresh draws from the memory, `replay_ratio` to each.

        Half of the draws are shared evenly among the old classes. The other half go to those that
        the new photos look most like, where a boundary has to be learned.
        """
        stored, ratio = self.memory.images, self.settings.replay_ratio
        if not len(stored):
            return stage
        logits = self.network.head.logits(self._directions(task.images))[:, : task.known_classes]
        rivals = logits.topk(min(_RIVALS, task.known_classes)).indices.flatten()
        votes = rivals.bincount(minlength=task.known_classes) / len(rivals)
        labels, epochs = self.memory.labels, stage.schedule.epochs
        weights = (votes + 1 / task.known_classes)[labels] / labels.bincount()[labels]
        draws = max(round(epochs * min(ratio * len(task.images), len(stored))), 1)
        replayed = stored[torch.multinomial(weights, draws, replacement=True).numpy()]
        images = task.images[np.tile(np.arange(len(task.images)), epochs)] + replayed
        return replace(stage, images=images, schedule=replace(stage.schedule, epochs=1))

    def _anchors(self, task: Task) -> ImageSet:
        """The task's photos, and about as many exemplars as take the time that training took.

        Exemplars take turns, so that the errors of following do not add up from task to task.
        """
        stored = self.memory.images
        by_class, chosen = rows_by_class(stored.labels).values(), np.zeros(len(stored), bool)
        share = _ANCHORS_A_NEW_PHOTO * len(task.images) // max(len(by_class), 1)
        for rows in by_class:
            turn = min(max(share, _FEWEST_ANCHORS_A_CLASS), len(rows))
            chosen[rows.take(task.number * turn + np.arange(turn), mode="wrap")] = True
        return task.images + stored[chosen]

    @torch.no_grad()
    def _imprint(self, classes: np.ndarray) -> None:
        """Start these classes' proxies again from their embeddings."""
        weight, width = self.network.head.get_parameter("weight"), self.network.backbone.width
        weights_from = mean_direction if self.settings.proxies == 1 else k_means_centres
        rows = rows_by_class(self.followed.labels.numpy())
        for label in classes.tolist():
            directions = self.followed.embeddings[rows[label], -width:].float()
            weight[label] = weights_from(directions, weight.shape[1:])

    @torch.no_grad()
    def refit_and_validate(self, task: Task) -> Validation | None:
        followed, held = self.followed, self.held_out.images
        directions = followed.embeddings[:, -self.network.backbone.width :]
        means = Samples.of(directions, followed.labels, task.classes).class_means()
        self.nearest_mean = NearestMean(means)
        if self.settings.classifier != "discriminant":
            return self.validate(task)
        validation = None
        # After `forget`, a class may have only held-out photos left, and cannot be measured.
        has_others = followed.labels.bincount().numpy() > self._held_out_counts(task)
        held = held[has_others[held.labels]]
        if len(held):
            unbiased = fit_adapted_discriminant(followed.samples(task.classes, without=held))
            keys, labels = torch.tensor(held.keys), torch.tensor(held.labels)
            validation = Validation.of(unbiased, self._embeddings(held), keys, labels)
        self.discriminant = fit_adapted_discriminant(followed.samples(task.classes))
        return validation

    def _embed(self, task: Task, images: ImageSet) -> Tensor:
        return task.embed(self.encoder(), images, dtype=torch.float16)

    def _embeddings(self, images: ImageSet) -> Tensor:
        return self.followed.embeddings[self.followed.rows_of(images)].float()

    def _directions(self, images: ImageSet) -> Tensor:
        return self.followed.directions(self.followed.rows_of(images))

    def _held_out_counts(self, task: Task) -> np.ndarray:
        return np.bincount(self.held_out.images.labels, minlength=task.classes)
