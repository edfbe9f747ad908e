"""A method with its class names and its list of photos: the state that each verb changes."""

import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.images import KEY_BYTES, ImageSet, split_keys, surviving
from sril.data.names import require_distinct
from sril.learner.calibration import calibrate
from sril.learner.state import Record, State, put_tensors, tensors_of
from sril.learner.verdict import UNMEASURED, Verdict, judge
from sril.methods.base import MethodSettings, Task, Validation
from sril.methods.registry import method_named
from sril.networks.backbone import Backbone
from sril.networks.catalogue import empty_backbone, is_pretrained, new_backbone
from sril.networks.classifiers import Classifier
from sril.training.loop import Trainer
from sril.training.randomness import seeded


def resolve_settings(
    method: str, given: Mapping[str, Any], benchmark: bool = False
) -> MethodSettings:
    """The method's settings: the paper's, then those that suit the use, then the caller's."""
    kind = method_named(method).Settings
    backbone = given.get("backbone", kind.model_fields["backbone"].default)
    defaults = dict(kind.pretrained_defaults) if is_pretrained(str(backbone)) else {}
    if "epochs" in given:  # Asking for a number of epochs means the first task too.
        defaults.pop("first_epochs", None)
    if benchmark:
        defaults |= kind.benchmark_defaults
    defaults = {key: value for key, value in defaults.items() if key not in kind.fixed()}
    return kind.parse({**defaults, **given}, f"{method} setting")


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


class Model(nn.Module):
    def __init__(self, record: Record, backbone: Backbone) -> None:
        super().__init__()
        kind = method_named(record.method)
        self.record = record
        self.method = kind(kind.Settings.parse(record.settings), backbone)
        self.taught = _Taught()

    @classmethod
    def new(cls, method: str, settings: MethodSettings, seed: int) -> "Model":
        with seeded(seed, "network"):
            backbone = new_backbone(settings.backbone, settings.weights, settings.image_size)
            values = {"method": method, "settings": settings.model_dump(), "seed": seed}
            record = Record.parse({**values, "backbone": backbone.spec})
            return cls(record, backbone)

    @classmethod
    def from_state(cls, state: State) -> "Model":
        with seeded():
            model = cls(state.record, empty_backbone(state.record.backbone))
        model.restore(state)
        if len(model.taught.labels.unique()) != len(state.record.classes):
            raise ValueError("its class names do not match its tensors")
        return model

    def state(self) -> State:
        """A view that later learning leaves as it is."""
        return State(self.record, self._safe_from_training(tensors_of(self)))

    def restore(self, state: State) -> None:
        put_tensors(self, self._safe_from_training(state.tensors))
        self.record = state.record

    def _safe_from_training(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.method.trains_weights:
            return tensors
        return {name: tensor.clone() for name, tensor in tensors.items()}

    @property
    def classifier(self) -> Classifier:
        return next(iter(self.method.classifiers().values()))

    def class_of_each_photo(self) -> dict[bytes, str]:
        names = [self.record.classes[label] for label in self.taught.labels.tolist()]
        return dict(zip(split_keys(self.taught.keys.numpy()), names, strict=True))

    def learn(self, images: ImageSet, names: list[str], trainer: Trainer) -> Verdict:
        """One task. `images` are labelled by position in `names`."""
        started, known = time.monotonic(), self.record.classes
        classes = list(dict.fromkeys([*known, *names]))
        require_distinct(classes)
        self.method.settings.require_room_for(len(classes))
        label_of = {name: label for label, name in enumerate(classes)}
        images = images.relabelled(np.array([label_of[name] for name in names]))
        task = Task(images, len(known), len(classes), self.record.tasks, self.record.seed, trainer)
        with seeded(task.seed, task.number):
            validation = self.method.learn(task)

        taught = self.taught
        taught.keys = torch.cat([taught.keys, torch.from_numpy(images.keys)])
        taught.labels = torch.cat([taught.labels, torch.from_numpy(images.labels)])
        before = np.concatenate([taught.predicted.numpy(), np.full(len(images), UNMEASURED)])
        self._take_validation(validation)
        self.note(
            "learn",
            {"classes": tuple(classes), "tasks": task.number + 1},
            photos=len(images),
            added_classes=len(classes) - len(known),
            seconds=time.monotonic() - started,
            stages=task.stages,
        )
        labels, after = taught.labels.numpy(), taught.predicted.numpy()
        verdict = judge(labels, before, after, classes, len(known), self.method.validated_by)
        return replace(verdict, photos=len(images))

    def forget(self, names: set[str], photos: set[bytes], trainer: Trainer) -> int:
        """Remove classes and photos; returns how many photos went."""
        kept = np.array([name not in names for name in self.record.classes])
        new_label_of = np.where(kept, kept.cumsum() - 1, -1)
        classes = tuple(name for name in self.record.classes if name not in names)
        no_images = ImageSet.of(np.zeros((0, 1, 1, 3), np.uint8), np.zeros(0))
        record = self.record
        task = Task(no_images, len(classes), len(classes), record.tasks, record.seed, trainer)
        validation = self.method.forget(new_label_of, photos, task)

        labels = new_label_of[self.taught.labels.numpy()]
        stays = surviving(self.taught.keys.numpy(), labels, photos)
        self.taught.keys = self.taught.keys[stays]
        self.taught.labels = torch.from_numpy(labels[stays])
        self._take_validation(validation)
        gone = int((~stays).sum())
        self.note("forget", {"classes": classes}, photos=gone, removed_classes=len(names))
        return gone

    def note(self, action: str, changes: dict[str, Any], **facts: Any) -> None:
        """Change the record, and add the event to its history."""
        event = {"action": action, "time": datetime.now(UTC).isoformat(timespec="seconds"), **facts}
        history = (*self.record.history, event)
        self.record = self.record.model_copy(update={**changes, "history": history})

    def _take_validation(self, validation: Validation | None) -> None:
        predicted = torch.full_like(self.taught.labels, UNMEASURED)
        if validation is not None:
            row_of = {key: row for row, key in enumerate(split_keys(self.taught.keys.numpy()))}
            predicted[[row_of[key] for key in split_keys(validation.keys.numpy())]] = (
                validation.predicted
            )
        self.taught.predicted = predicted
        calibration = calibrate(validation, self.classifier.rough_temperature)
        self.record = self.record.model_copy(update={"calibration": calibration})
