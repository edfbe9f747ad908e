"""ALICE on a pretrained ViT: it trains a LoRA delta, and the default method's head predicts.

All tasks train one delta, through the junctions and under consolidation. A task predicts with the
copy that it last took, so later tasks cannot change its answers. Until training first helps it,
its copy is zero, and it answers as a `discriminant` model of its photos would.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from sril import progress
from sril.data.images import ImageSet, rows_by_class
from sril.methods.by_task.alice import Alice, AliceSettings
from sril.networks.backbone import Backbone
from sril.networks.classifiers import Classifier, Discriminant
from sril.networks.encoders import FinalEmbedding, PooledLayers
from sril.networks.heads import Network
from sril.networks.junctions import ShortcutNetwork
from sril.networks.lora import Delta, merge_deltas
from sril.networks.sharing import freeze, snapshot
from sril.parts.by_task.task_embeddings import TaskEmbeddings
from sril.parts.closed_form.adapting import follow_training, reason_not_to_adapt
from sril.parts.closed_form.discriminant import fit_discriminant
from sril.parts.hold_out import hold_out
from sril.parts.imprinting import mean_direction
from sril.parts.memory import trimmed
from sril.parts.validation import Validation
from sril.training.task import Task

_IMPRINTED_FROM = 5
"""Photos a class."""


class TaskPredictor(nn.Module):
    """What one task predicts with."""

    delta: Tensor
    """Every weight of its copy of the delta, end to end. Empty if it has taken none."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("delta", torch.zeros(0))
        self.discriminant = Discriminant()


class AliceLora(Alice):
    validated_by = "cross-validation, without the photos that it trained on"
    keeps_tasks_apart = True

    def __init__(self, settings: AliceSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self._hold_tasks([])

    def new_network(self, backbone: Backbone) -> Network:
        if not self.settings.task_layers:
            return super().new_network(backbone)
        return ShortcutNetwork(backbone, self.settings.inhibition, self.settings.contextual)

    def learn(self, task: Task) -> Validation | None:
        assert task.identity
        index, photos = task.identity.index, task.images
        self.open_task(task, task.identity)
        if index == len(self.predictors):
            self._add_task()
        # 1. The photos join the task's embeddings.
        stored = self.archive[index]
        stored.add(photos, self._embed(task, index, photos))
        arrived = torch.from_numpy(photos.labels).bincount(minlength=task.classes)
        if reason_not_to := self._reason_not_to_adapt(photos, index, arrived):
            progress.note(f"The network stays as it is, since {reason_not_to}.")
        else:
            # 2. The delta trains, and the task takes a copy if that helps it.
            self._adapt(task, index)
        self.layers.take_from(self.network, index)
        self.class_counts += arrived
        # 3. The discriminant is fitted on all of the task's embeddings.
        self._fit(index)
        return self.validate_task(index)

    def can_validate(self, classes: int) -> bool:
        """It cross-validates, and so needs no held-out photos."""
        return True

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        before = [stored.stored_embeddings for stored in self.archive]
        super().forget(new_label_of, photos, task)
        left = [index for index, stored in enumerate(self.archive) if stored.stored_embeddings]
        self._hold_tasks(left)
        for index, stored in enumerate(self.archive):
            if stored.stored_embeddings < before[left[index]]:
                self._fit(index)
        return None

    def validate_task(self, index: int) -> Validation | None:
        return self.archive[index].cross_validate()

    def for_task(self, index: int | None) -> tuple[nn.Module, dict[str, Classifier]]:
        assert index is not None
        backbone, predictor = snapshot(self.network.backbone), self.predictors[index]
        if len(predictor.delta):
            vector_to_parameters(predictor.delta.clone(), _delta_weights(backbone))
        else:
            for weight in _delta_weights(backbone):
                nn.init.zeros_(weight)
            # As the pretrained network itself, it can use the engine's cached graph.
            backbone = freeze(merge_deltas(backbone))
        return PooledLayers(backbone), {"discriminant": predictor.discriminant}

    def make_room(self, tensors: Mapping[str, Tensor]) -> None:
        self._hold_tasks([])
        while f"predictors.{len(self.predictors)}.delta" in tensors:
            self._add_task()

    def also_reported(self) -> dict[str, Any]:
        return {}

    def _adapt(self, task: Task, index: int) -> None:
        stored, predictor = self.archive[index], self.predictors[index]
        wanted = np.full(task.classes, self.settings.holdout)
        held = hold_out(task, stored.directions(stored.rows_of(task.images)), wanted)
        on_trial = self.settings.adapt_below < 100 and self.settings.holdout > 0
        if on_trial and not len(held):
            progress.note("The network stays as it is, since no photo can be held out to test it.")
            return
        before = predictor.delta
        self._imprint(task)
        self.train_task(task, index)
        predictor.delta = parameters_to_vector(_delta_weights(self.network.backbone)).detach()
        if follow_training(stored, task.images, held, partial(self._embed, task, index), on_trial):
            stored.mark_trained_on(task.images)
        else:
            predictor.delta = before

    def _add_task(self) -> None:
        self.predictors.append(TaskPredictor())
        self.archive.append(TaskEmbeddings(self.network.backbone.width))

    def _hold_tasks(self, kept: list[int]) -> None:
        self.predictors: Any = nn.ModuleList(self.predictors[index] for index in kept)
        # A model folder reads what is under this name only to learn or forget.
        self.archive: Any = nn.ModuleList(self.archive[index] for index in kept)

    def _reason_not_to_adapt(self, photos: ImageSet, index: int, arrived: Tensor) -> str | None:
        if not self.may_retrain(index, arrived):
            return "some of the task's classes bring fewer photos than they have had"
        own = self.labels_of(index).numpy()
        within_task = photos.relabelled(np.searchsorted(own, np.arange(len(arrived))))
        enough = self.settings.adapt_below
        return reason_not_to_adapt(self.archive[index], within_task, len(own), enough)

    def _embed(self, task: Task, index: int, images: ImageSet) -> Tensor:
        return task.embed(self.for_task(index)[0], images, dtype=torch.float16)

    @torch.no_grad()
    def _imprint(self, task: Task) -> None:
        """Start the head as a nearest-mean classifier, with nothing from the junctions."""
        images = trimmed(task.images, np.full(task.classes, _IMPRINTED_FROM))
        embeddings = task.embed(FinalEmbedding(self.network.backbone), images)
        weight, bias = map(self.network.head.get_parameter, ("weight", "bias"))
        for label, rows in rows_by_class(images.labels).items():
            direction = mean_direction(embeddings[rows], embeddings.shape[1:])
            weight[label], bias[label] = 0, 0
            weight[label, -len(direction) :] = direction

    def _fit(self, index: int) -> None:
        samples = self.archive[index].samples(len(self.labels_of(index)))
        self.predictors[index].discriminant = fit_discriminant(samples)


def _delta_weights(backbone: Backbone) -> list[nn.Parameter]:
    deltas = (layer for layer in backbone.modules() if isinstance(layer, Delta))
    return [weight for delta in deltas for weight in delta.parameters()]


def alice_on_a_delta(settings: AliceSettings, backbone: Backbone) -> Alice:
    return (AliceLora if settings.classifier == "discriminant" else Alice)(settings, backbone)
