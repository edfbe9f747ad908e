"""A method with its class names and its list of photos: the state that each verb changes."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.images import ImageSet, no_images, split_keys, surviving
from sril.data.names import require_distinct
from sril.data.preprocessing import Preprocessing
from sril.errors import SrilError
from sril.learner import descriptors
from sril.learner.acceptance import Checks, Threshold, fit_threshold
from sril.learner.calibration import Calibration, calibrate
from sril.learner.judging import judge
from sril.learner.ledger import UNMEASURED, Taught
from sril.learner.migrations import without_tasks_but
from sril.learner.state import KnownTask, Record, State, put_tensors, tensors_of
from sril.learner.tensor_files import is_archived
from sril.learner.verdict import Verdict
from sril.methods.base import MethodSettings
from sril.methods.registry import method_named
from sril.networks.backbone import Backbone
from sril.networks.catalogue import empty_backbone, new_backbone
from sril.networks.classifiers import Classifier
from sril.networks.sharing import frozen_weights
from sril.parts.closed_form.samples import Remembered
from sril.parts.validation import Validation
from sril.runtime.tasks import tidy
from sril.training.loop import Trainer
from sril.training.randomness import seeded
from sril.training.task import Identity, Task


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
        self.taught = Taught()
        self.checks = Checks()

    @classmethod
    def new(
        cls,
        method: str,
        settings: MethodSettings,
        seed: int,
        preprocessing: Preprocessing | None = None,
        make_backbone: Callable[[str, str | None, int | None], Backbone] = new_backbone,
    ) -> Model:
        with seeded(seed, "network"):
            backbone = make_backbone(settings.backbone, settings.weights, settings.image_size)
            values = {"method": method, "settings": settings.model_dump(mode="json"), "seed": seed}
            inputs = {"backbone": backbone.spec, "preprocessing": preprocessing or Preprocessing()}
            record = Record.parse({**values, **inputs})
            return cls(record, backbone)

    @classmethod
    def from_state(cls, state: State) -> Model:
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
        return {
            name: t if name in frozen or is_archived(name) else t.clone()
            for name, t in tensors.items()
        }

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
        self,
        images: ImageSet,
        names: list[str],
        trainer: Trainer,
        descriptor: Any = None,
        moves: Mapping[bytes, str] | None = None,
        action: str = "learn",
    ) -> Verdict:
        """One turn of learning. `images` are labelled by position in `names`.

        `moves` gives taught photos a new class. `images` may hold those photos too.
        """
        started, moves = time.monotonic(), moves or {}
        index = self.find_task(descriptor, may_be_new=True)
        known = self._classes_left_after(moves)
        in_task = range(len(known)) if index is None else self.labels_in(index)
        label_of = {known[label]: label for label in in_task}
        added = [name for name in dict.fromkeys([*names, *moves.values()]) if name not in label_of]
        label_of |= {name: label for label, name in enumerate(added, len(known))}
        classes = (*known, *added)
        require_distinct(classes)
        self.method.settings.require_room_for(len(classes))
        images = new = images.relabelled(np.array([label_of[name] for name in names], np.int64))
        if moves:
            new = images[surviving(images.keys, images.labels, set(moves))]
            labels = {key: label_of[name] for key, name in moves.items()}
            images = self._relabel(labels, classes, images, self.task(trainer, len(known)))
        task = self.task(trainer, len(known), images, len(classes))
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
        taught.append(new.keys, new.labels)
        # A class that a relabelling made has no earlier accuracy.
        before = np.where(taught.labels.numpy() < len(known), taught.predicted.numpy(), UNMEASURED)
        self.note(
            action,
            {"classes": classes, "tasks": task.number + 1, "known_tasks": known_tasks},
            **facts,
            **({"relabelled": len(moves)} if moves else {}),
            photos=len(new),
            added_classes=len(added),
            seconds=time.monotonic() - started,
            stages=task.stages,
        )
        self._update_checks(task)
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
            photos=len(new),
            relabelled=len(moves),
            threshold=self.record.threshold.model_dump() if self.record.threshold else None,
            calibrated=self._calibration(index).photos > 0,
            measurable=validation is not None or self.method.can_validate(task.classes),
            could_adapt=not self.method.trains_weights,
            task=facts.get("task"),
            other_tasks=0 if self.method.keeps_tasks_apart else max(len(known_tasks) - 1, 0),
        )

    def _classes_left_after(self, moves: Mapping[bytes, str]) -> tuple[str, ...]:
        if not moves:
            return self.record.classes
        left = set((self.class_of_each_photo() | dict(moves)).values())
        if not (classes := tuple(name for name in self.record.classes if name in left)):
            raise SrilError("that would replace every class; use `rename`, or teach a new model")
        return classes

    def _relabel(
        self, moves: dict[bytes, int], classes: tuple[str, ...], images: ImageSet, task: Task
    ) -> ImageSet:
        """Returns `images`, and the method's own copies of any other moved photos."""
        taught, label_of = self.taught, {name: label for label, name in enumerate(classes)}
        new_label_of = np.array([label_of.get(name, -1) for name in self.record.classes])
        if (held := self.method.held_images()) is not None:
            wanted = moves.keys() - set(split_keys(images.keys))
            held = held[~surviving(held.keys, held.labels, wanted)]
            labels = np.array([moves[key] for key in split_keys(held.keys)], np.int64)
            images = images + replace(held, labels=labels)
        unseen = set(moves.values()) - set(images.labels.tolist())
        if unseen and not self.method.relabels_without_photos:
            raise SrilError(
                f"the method {self.record.method} has no copy of the photos that would move to "
                f"{classes[min(unseen)]!r}; teach their files with --relabel, or `rebuild` it"
            )
        self.method.relabel(new_label_of, moves, task)

        # Whatever named an emptied class now names the one that took most of its photos.
        old, keys = taught.labels.numpy(), taught.key_list()
        labels = np.array(list(map(moves.get, keys, new_label_of[old].tolist(), strict=True)))
        for emptied in np.flatnonzero(new_label_of < 0):
            new_label_of[emptied] = Counter(labels[old == emptied]).most_common(1)[0][0]
        taught.labels = torch.from_numpy(labels)
        taught.predicted = torch.from_numpy(np.append(new_label_of, UNMEASURED))[taught.predicted]
        self.checks.keep(np.ones(len(self.checks), bool), new_label_of)
        return images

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
        left = [i for i in range(len(record.known_tasks)) if kept[self.labels_in(i)].any()]
        tasks = [record.known_tasks[i] for i in left]
        shrunk = [new for new, old in enumerate(left) if not stays[self._photos_in(old)].all()]
        validation = self.method.forget(new_label_of, photos, self.task(trainer, len(classes)))

        self.taught.keep(stays, new_label_of)
        check_labels = new_label_of[self.checks.labels.numpy()]
        self.checks.keep(surviving(self.checks.keys.numpy(), check_labels, photos), new_label_of)
        gone, removed = int((~stays).sum()), int((~kept).sum())
        history = without_tasks_but(record.history, {task.descriptor for task in tasks})
        self.record = record.model_copy(update={"history": history})
        changes = {"classes": classes, "known_tasks": tuple(tasks)}
        self.note("forget", changes, photos=gone, removed_classes=removed)
        if self.method.keeps_tasks_apart:
            renumbered = torch.from_numpy(np.append(new_label_of, UNMEASURED))
            self.taught.predicted = renumbered[self.taught.predicted]
            for index in shrunk:
                self._take_validation(self.method.validate_task(index), index)
        else:
            self._take_validation(validation, None)
        return gone, removed

    def set_threshold(
        self, precision: float, images: ImageSet | None, paths: dict[bytes, str], trainer: Trainer
    ) -> None:
        """`images` replace the check photos. A `precision` of 0 removes those and the threshold."""
        task = self.task(trainer)
        if images is not None or not precision:
            self.checks = Checks()
        if images is not None and precision:
            self.checks.append(images.keys, images.labels)
            self.checks.record_paths(paths)
            self.checks.embeddings = task.embed(self.method.encoder(), images, dtype=torch.float16)
        self.note("threshold", {"threshold": Threshold(precision=precision) if precision else None})
        self._take_validation(self.method.refit_and_validate(task), None)

    def remembered(self, trainer: Trainer) -> Remembered | None:
        return self.method.remembered(self.task(trainer))

    def task(
        self,
        trainer: Trainer,
        known_classes: int | None = None,
        images: ImageSet | None = None,
        classes: int | None = None,
    ) -> Task:
        """By default, one that brings no images and leaves the classes as they are."""
        record, known = self.record, len(self.record.classes)
        known = known if known_classes is None else known_classes
        if images is None:
            images = no_images(record.backbone.image_size)
        task = Task(images, known, classes or known, record.tasks, record.seed, trainer)
        task.largest_batch = self.method.settings.largest_batch
        return task

    def note(self, action: str, changes: dict[str, Any], **facts: Any) -> None:
        """Change the record, and add the event to its history."""
        event = {"action": action, "time": datetime.now(UTC).isoformat(timespec="seconds"), **facts}
        history = (*self.record.history, event)
        self.record = self.record.model_copy(update={**changes, "history": history})

    def _calibration(self, task: int | None) -> Calibration:
        return (self.record if task is None else self.record.known_tasks[task]).calibration

    def _photos_in(self, task: int | None) -> np.ndarray:
        return np.flatnonzero(np.isin(self.taught.labels.numpy(), self.labels_in(task)))

    def _update_checks(self, task: Task) -> None:
        """After learning, some may have been taught, and a trained network sees all anew."""
        checks, record = self.checks, self.record
        if len(checks):
            taught = set(self.taught.key_list())
            untaught = surviving(checks.keys.numpy(), checks.labels.numpy(), taught)
            if not untaught.all():
                checks.keep(untaught, np.arange(task.classes))
        if len(checks) and self.method.trains_weights:
            images = checks.read_again(record.classes, task.images.side, record.preprocessing)
            if len(images):
                checks.embeddings = task.embed(self.method.encoder(), images, dtype=torch.float16)

    def _take_validation(self, validation: Validation | None, task: int | None) -> np.ndarray:
        """Keep its predictions and calibrate on it. Returns each measured photo's group."""
        rows, apart = self._photos_in(task), self.method.keeps_tasks_apart
        predicted = self.taught.predicted.clone()
        predicted[rows if apart else slice(None)] = UNMEASURED
        groups = np.zeros(len(predicted), np.int64)
        if validation is not None:
            row_of = dict(zip(split_keys(self.taught.keys[rows].numpy()), rows, strict=True))
            measured = [int(row_of[key]) for key in split_keys(validation.keys.numpy())]
            predicted[measured], groups[measured] = validation.predicted, validation.groups.numpy()
        self.taught.predicted = predicted
        changes: dict[str, Any] = {}
        if not self.method.needs_identity:
            classifier = next(iter(self.method.classifiers().values()))
            temperatures = classifier.rough_temperature, classifier.most_doubt
            held_out = self.method.trains_weights and not self.method.cross_validates
            calibration = calibrate(validation, *temperatures, held_out)
            if threshold := self.record.threshold:
                evidence = self.checks.validation(classifier), validation
                least, changes["threshold"] = fit_threshold(
                    threshold.precision, calibration, *evidence
                )
                calibration = calibration.model_copy(update={"accept_from": least})
            changes["calibration"] = calibration
        elif task is not None:
            classifier = next(iter(self.method.for_task(task)[1].values()))
            calibration = calibrate(validation, classifier.rough_temperature, classifier.most_doubt)
            # Where held-out photos are not kept, a calibration stands until there are more.
            if calibration.photos or apart:
                tasks = list(self.record.known_tasks)
                tasks[task] = tasks[task].model_copy(update={"calibration": calibration})
                changes["known_tasks"] = tuple(tasks)
        self.record = self.record.model_copy(update=changes)
        return groups
