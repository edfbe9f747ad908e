"""First-session adaptation: adapters train on the first task, and from then on all is frozen."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sril.data.images import KEY_BYTES, split_keys
from sril.methods.frozen.base import Frozen, FrozenSettings
from sril.methods.pretrained.base import AdapterSettings
from sril.networks.adapters import Adapters
from sril.networks.backbone import Backbone
from sril.networks.heads import CosineHead
from sril.parts.base import Part
from sril.parts.hold_out import hold_out
from sril.parts.pretrained.local import grown, has_rivals
from sril.parts.validation import Validation
from sril.training.task import Task


class AdaptedFirstSettings(AdapterSettings, FrozenSettings):
    features: Literal["final"] = "final"

    def most_stored_images(self, classes: int) -> int:
        return 0

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        return 0 if old_classes else super().planned_steps(new_images, 0, 0)


class TrainedOn(Part):
    """The photos that the adapters were trained on. They would flatter the verdict."""

    keys: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(0, KEY_BYTES, dtype=torch.uint8))

    def left_out_of(self, validation: Validation) -> Validation | None:
        others = _not_among(validation.keys, set(split_keys(self.keys.numpy())))
        return Validation(*(each[others] for each in validation)) if others.any() else None

    def forget(self, new_label_of: np.ndarray, photos: set[bytes]) -> None:
        self.keys = self.keys[_not_among(self.keys, photos)]


def _not_among(keys: Tensor, photos: set[bytes]) -> Tensor:
    return torch.tensor([key not in photos for key in split_keys(keys.numpy())], dtype=torch.bool)


class AdaptedFirst(Frozen):
    """A closed-form method whose `encoder` may use `adapters`."""

    settings: AdaptedFirstSettings
    trains_weights = True
    needs_vit = True
    validated_by = "cross-validation on photos that the adapters were not trained on"

    def __init__(self, settings: AdaptedFirstSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.adapters = Adapters(backbone, settings.adapter_width)
        self.trained_on = TrainedOn()

    @property
    def has_settled_encoder(self) -> bool:
        return True

    def learn(self, task: Task) -> Validation | None:
        if not task.number and has_rivals(task):
            # The copy gives up the held-out photos, which the classifier is still fitted on.
            adapting = replace(task)
            hold_out(adapting, self.backbone, np.full(task.classes, self.settings.holdout))
            disposable = grown(CosineHead(self.backbone.width), task.classes)
            task.train(
                self.settings.local_stage(adapting, self.backbone, self.adapters, disposable)
            )
            self.trained_on.keys = torch.tensor(adapting.images.keys)
        return super().learn(task)

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        of_lost_classes = self.keys.numpy()[new_label_of[self.labels.numpy()] < 0]
        self.trained_on.forget(new_label_of, photos | set(split_keys(of_lost_classes)))
        return super().forget(new_label_of, photos, task)

    def refit_and_validate(self, task: Task) -> Validation | None:
        validation = super().refit_and_validate(task)
        return None if validation is None else self.trained_on.left_out_of(validation)
