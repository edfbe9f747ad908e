"""A method with its class names and its list of photos: the state that each verb changes."""

import time
from dataclasses import replace
from datetime import UTC, datetime
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.images import KEY_BYTES, ImageSet, split_keys, surviving
from sril.data.names import require_distinct
from sril.data.preprocessing import Preprocessing
from sril.errors import SrilError
from sril.learner import descriptors
from sril.learner.calibration import Calibration, calibrate
from sril.learner.judging import UNMEASURED, judge
from sril.learner.migrations import without_tasks_but
from sril.learner.state import KnownTask, Record, State, put_tensors, tensors_of
from sril.learner.verdict import Verdict
from sril.methods.base import MethodSettings
from sril.methods.registry import method_named
from sril.networks.backbone import Backbone
from sril.networks.catalogue import empty_backbone, new_backbone
from sril.networks.classifiers import Classifier
from sril.networks.sharing import frozen_weights
from sril.parts.validation import Validation
from sril.runtime.tasks import tidy
from sril.training.loop import Trainer
from sril.training.randomness import seeded
from sril.training.task import Identity, Task


class _Taught(nn.Module):
    """Each photo ever taught: its hash, its class, and its last unfitted prediction."""

    keys: Tensor
    labels: Tensor
    predicted: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(0, KEY_BYTES, dtype=torch.uint8))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("predicted", torch.zeros(0, dtype=torch.int64))


class View(NamedTuple):
    """What predicts: the whole model, or one task of it."""

    classes: list[str]
    calibration: Calibration
    encoder: nn.Module
    classifiers: dict[str, Classifier]
    """The first is the one that predicts."""
    image_size: int
    preprocessing: Preprocessing
    descriptor: str | None
    largest_batch: int | None


class Model(nn.Module):
    """Where a method takes `task`, it is an index from `find_task`, and None means every class."""

    def __init__(self, record: Record, backbone: Backbone) -> None:
        super().__init__()
        kind = method_named(record.method)
        self.record = record
        self.method = kind(kind.Settings.parse(record.settings), backbone)
        self.taught = _Taught()

    @classmethod
    def new(
        cls,
        method: str,
        settings: MethodSettings,
        seed: int,
        preprocessing: Preprocessing | None = None,
    ) -> "Model":
        with seeded(seed, "network"):
            backbone = new_backbone(settings.backbone, settings.weights, settings.image_size)
            values = {"method": method, "settings": settings.model_dump(mode="json"), "seed": seed}
            inputs = {"backbone": backbone.spec, "preprocessing": preprocessing or Preprocessing()}
            record = Record.parse({**values, **inputs})
            return cls(record, backbone)

    @classmethod
    def from_state(cls, state: State) -> "Model":
        with seeded():
            model = cls(state.record, empty_backbone(state.record.backbone))
        model.restore(state)
        if len(model.taught.labels.unique()) != len(state.record.classes):
            raise ValueError("its class names do not match its tensors")
        if model.method.known_tasks != len(state.record.known_tasks):
            raise ValueError("its tasks do not match its tensors")
        return model

    def state(self) -> State:
        """A view that later learning leaves as it is."""
        return State(self.record, self._safe_from_training(tensors_of(self)))

    def restore(self, state: State) -> None:
        self.method.make_room({n.removeprefix("method."): t for n, t in state.tensors.items()})
        put_tensors(self, self._safe_from_training(state.tensors))
        self.record = state.record

    def _safe_from_training(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.method.trains_weights:
            return tensors
        frozen = frozen_weights(self)
        return {name: t if name in frozen else t.clone() for name, t in tensors.items()}

    def find_task(self, descriptor: Any, may_be_new: bool = False) -> int | None:
        """A new task's index is the one that it will get."""
        return descriptors.find(self.record, descriptor, may_be_new)

    def labels_in(self, task: int | None) -> list[int]:
        if task is None:
            return list(range(len(self.record.classes)))
        return self.method.labels_of(task).tolist()

    def classes_in(self, task: int | None) -> list[str]:
        return [self.record.classes[label] for label in self.labels_in(task)]

    def view(self, task: int | None) -> View:
        return View(
            self.classes_in(task),
            self._calibration(task),
            *self.method.for_task(task),
            self.record.backbone.image_size,
            self.record.preprocessing,
            None if task is None else self.record.known_tasks[task].descriptor,
            self.method.settings.largest_batch,
        )

    def class_of_each_photo(self, task: int | None = None) -> dict[bytes, str]:
        rows = self._photos_in(task)
        names = [self.record.classes[label] for label in self.taught.labels[rows].tolist()]
        return dict(zip(split_keys(self.taught.keys[rows].numpy()), names, strict=True))

    def learn(
        self, images: ImageSet, names: list[str], trainer: Trainer, descriptor: Any = None
    ) -> Verdict:
        """One turn of learning. `images` are labelled by position in `names`."""
        started, known = time.monotonic(), self.record.classes
        index = self.find_task(descriptor, may_be_new=True)
        label_of = {known[label]: label for label in self.labels_in(index)}
        added = [name for name in names if name not in label_of]
        label_of |= {name: label for label, name in enumerate(added, len(known))}
        classes = (*known, *added)
        require_distinct(classes)
        self.method.settings.require_room_for(len(classes))
        images = images.relabelled(np.array([label_of[name] for name in names]))
        task = Task(images, len(known), len(classes), self.record.tasks, self.record.seed, trainer)
        task.largest_batch = self.method.settings.largest_batch
        known_tasks, facts = self.record.known_tasks, {}
        if index is not None:
            if index == len(known_tasks):
                known_tasks += (KnownTask(descriptor=tidy(descriptor)),)
            facts["task"] = known_tasks[index].descriptor
            names_as_numbers = np.unique(classes, return_inverse=True)[1]
            task.identity = Identity(index, facts["task"], names_as_numbers)
        with seeded(task.seed, task.number):
            validation = self.method.learn(task)

        taught = self.taught
        taught.keys = torch.cat([taught.keys, torch.from_numpy(images.keys)])
        taught.labels = torch.cat([taught.labels, torch.from_numpy(images.labels)])
        before = np.concatenate([taught.predicted.numpy(), np.full(len(images), UNMEASURED)])
        self.note(
            "learn",
            {"classes": classes, "tasks": task.number + 1, "known_tasks": known_tasks},
            **facts,
            photos=len(images),
            added_classes=len(added),
            seconds=time.monotonic() - started,
            stages=task.stages,
        )
        groups = self._take_validation(validation, index)
        verdict = judge(
            taught.labels.numpy(),
            before,
            taught.predicted.numpy(),
            groups,
            {label: name for name, label in label_of.items()},
            len(known),
            self.method.validated_by,
        )
        return replace(
            verdict,
            photos=len(images),
            calibrated=self._calibration(index).photos > 0,
            task=facts.get("task"),
            other_tasks=max(len(known_tasks) - 1, 0),
        )

    def forget(self, labels: set[int], photos: set[bytes], trainer: Trainer) -> tuple[int, int]:
        """Remove classes, photos, and whatever that empties; returns how many of the first two."""
        keys, taught_labels = self.taught.keys.numpy(), self.taught.labels.numpy()
        stays = surviving(keys, taught_labels, photos) & ~np.isin(taught_labels, list(labels))
        if not stays.any():
            raise SrilError("that would leave no class; delete the model instead")
        record = self.record
        kept = np.bincount(taught_labels[stays], minlength=len(record.classes)) > 0
        new_label_of = np.where(kept, kept.cumsum() - 1, -1)
        classes = tuple(compress(record.classes, kept))
        tasks = [t for i, t in enumerate(record.known_tasks) if kept[self.labels_in(i)].any()]
        no_images = ImageSet.of(np.zeros((0, 1, 1, 3), np.uint8), np.zeros(0))
        task = Task(no_images, len(classes), len(classes), record.tasks, record.seed, trainer)
        task.largest_batch = self.method.settings.largest_batch
        validation = self.method.forget(new_label_of, photos, task)

        self.taught.keys = self.taught.keys[stays]
        self.taught.labels = torch.from_numpy(new_label_of[taught_labels[stays]])
        gone, removed = int((~stays).sum()), int((~kept).sum())
        history = without_tasks_but(record.history, {task.descriptor for task in tasks})
        self.record = record.model_copy(update={"history": history})
        changes = {"classes": classes, "known_tasks": tuple(tasks)}
        self.note("forget", changes, photos=gone, removed_classes=removed)
        self._take_validation(validation, None)
        return gone, removed

    def note(self, action: str, changes: dict[str, Any], **facts: Any) -> None:
        """Change the record, and add the event to its history."""
        event = {"action": action, "time": datetime.now(UTC).isoformat(timespec="seconds"), **facts}
        history = (*self.record.history, event)
        self.record = self.record.model_copy(update={**changes, "history": history})

    def _calibration(self, task: int | None) -> Calibration:
        return (self.record if task is None else self.record.known_tasks[task]).calibration

    def _photos_in(self, task: int | None) -> np.ndarray:
        return np.flatnonzero(np.isin(self.taught.labels.numpy(), self.labels_in(task)))

    def _take_validation(self, validation: Validation | None, task: int | None) -> np.ndarray:
        """Keep its predictions and calibrate on it. Returns each measured photo's group."""
        predicted = torch.full_like(self.taught.labels, UNMEASURED)
        groups = np.zeros(len(predicted), np.int64)
        if validation is not None:
            rows = self._photos_in(task)
            row_of = dict(zip(split_keys(self.taught.keys[rows].numpy()), rows, strict=True))
            measured = [int(row_of[key]) for key in split_keys(validation.keys.numpy())]
            predicted[measured], groups[measured] = validation.predicted, validation.groups.numpy()
        self.taught.predicted = predicted
        changes: dict[str, Any] = {}
        if not self.method.needs_identity:
            rough = next(iter(self.method.classifiers().values())).rough_temperature
            changes["calibration"] = calibrate(validation, rough)
        # A task's held-out photos are not kept, so its calibration stands until there are more.
        elif task is not None and (calibration := calibrate(validation, 1.0)).photos:
            tasks = list(self.record.known_tasks)
            tasks[task] = tasks[task].model_copy(update={"calibration": calibration})
            changes["known_tasks"] = tuple(tasks)
        self.record = self.record.model_copy(update=changes)
        return groups
