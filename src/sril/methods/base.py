"""What a method is: parts, and the order of its stages."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import add
from os import PathLike, fspath
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from sril.data.images import ImageSet
from sril.methods.plugin import Offer, Plugin
from sril.networks.backbone import LARGEST_IMAGE_SIZE, Backbone
from sril.networks.classifiers import Classifier
from sril.parts.base import Part, PartSettings
from sril.parts.closed_form.samples import Remembered, Samples
from sril.parts.hold_out import HoldOutSettings
from sril.parts.memory import Memory
from sril.parts.optimisation import TrainingSettings
from sril.parts.validation import Validation
from sril.training.task import Task


class MethodSettings(PartSettings):
    backbone: str
    weights: str | None = None
    """A local file of the backbone's weights, in place of the model hub's."""
    image_size: int | None = Field(None, ge=8, le=LARGEST_IMAGE_SIZE)

    learns_online: ClassVar[bool] = False
    """Whether one stage, a single pass, can teach a task and keep its head and memory current."""

    @field_validator("backbone", "weights", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return fspath(value) if isinstance(value, PathLike) else value

    @property
    def largest_batch(self) -> int | None:
        """The most images to embed at once. None leaves it to the device."""
        return None

    def most_stored_images(self, classes: int) -> int:
        """The most images that a model of this many classes may hold."""
        return 0

    def require_room_for_tasks(self, tasks: int) -> None:
        """Raise a `SrilError` if the method is sized in advance for fewer tasks."""

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        """About how many steps a task spends on training the backbone."""
        return 0


class TrainedSettings(HoldOutSettings, TrainingSettings, MethodSettings):
    """The settings of any method that trains a network."""

    backbone: str = "resnet18.a1_in1k"

    @property
    def largest_batch(self) -> int:
        return self.batch_size


class Method(nn.Module):
    """Its parameters and buffers are all that it remembers, and all that is saved."""

    Settings: ClassVar[type[MethodSettings]]
    summary: ClassVar[str] = ""
    trains_weights: ClassVar[bool]
    """Whether it edits tensors in place by training, which leaves a trace of each photo."""
    validated_by: ClassVar[str]
    """How `learn` gets its `Validation`, in words."""
    cross_validates: ClassVar[bool] = False
    """Whether that covers most photos, in folds, and not a few that are held out."""
    relabels_without_photos: ClassVar[bool] = False
    """Whether `relabel` does all that is needed, with no images for the `learn` after it."""
    needs_identity: ClassVar[bool] = False
    """Whether each task has a descriptor and classes of its own."""
    needs_vit: ClassVar[bool] = False
    """Whether its backbone must be a plain ViT."""
    keeps_tasks_apart: ClassVar[bool] = False
    """Whether each task is measured afresh at any time, and is unchanged when another learns."""
    offers: ClassVar[Offer] = Offer(0)
    """Which of its parts plug-ins may add to or wrap."""

    def __init__(self, settings: Any, backbone: Backbone) -> None:
        super().__init__()
        self.settings = settings
        self.plugins: list[Plugin] = []

    def learn(self, task: Task) -> Validation | None:
        """Learn `task`, and return the outputs on photos that it was not fitted on, if any."""
        raise NotImplementedError

    def can_validate(self, classes: int) -> bool:
        """Whether `learn` would return a `Validation`, given photos enough."""
        return True

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        """Drop `photos` and the classes whose new label is -1. `task` brings no images."""
        for part in self.parts():
            part.forget(new_label_of, photos)
        return None

    def relabel(self, new_label_of: np.ndarray, moves: Mapping[bytes, int], task: Task) -> None:
        """Renumber the classes as `forget` does, and give photos the labels in `moves`.

        `learn` follows. By default the photos are forgotten, and `learn` is given those that are
        still to be had.
        """
        self.forget(new_label_of, set(moves), task)

    def refit_and_validate(self, task: Task) -> Validation | None:
        """What `learn` would return now, if the photos that it rests on are kept."""
        return None

    def held_images(self) -> ImageSet | None:
        """The images in all of its memories, once each."""
        held = [part.images for part in self.parts() if isinstance(part, Memory) and len(part)]
        if not held:
            return None
        images = reduce(add, held)
        return images[np.unique(images.keys, axis=0, return_index=True)[1]]

    def remembered(self, task: Task) -> Remembered | None:
        """What `encoder` gives for the taught photos that it has kept something of."""
        if (images := self.held_images()) is None:
            return None
        embeddings = task.embed(self.encoder(), images)
        samples = Samples.of(embeddings, torch.from_numpy(images.labels), task.classes)
        return Remembered(images.keys, samples)

    def make_room(self, tensors: Mapping[str, Tensor]) -> None:
        """Before saved `tensors` are put in, build the modules that learning would have added."""

    def encoder(self) -> nn.Module:
        """The module from images to the embeddings that the classifiers read."""
        raise NotImplementedError

    def classifiers(self) -> dict[str, Classifier]:
        """Its classifiers by name. The first is the one that predicts."""
        raise NotImplementedError

    def for_task(self, index: int | None) -> tuple[nn.Module, dict[str, Classifier]]:
        """The encoder and the classifiers of one task, or with None, of every class."""
        return self.encoder(), self.classifiers()

    def labels_of(self, index: int) -> Tensor:
        """One task's classes, for a method that needs identity."""
        raise NotImplementedError

    def validate_task(self, index: int) -> Validation | None:
        """What `learn` would return now for one task, for a method that keeps tasks apart."""
        raise NotImplementedError

    @property
    def known_tasks(self) -> int:
        return 0

    @property
    def has_settled_encoder(self) -> bool:
        """Whether no task after the first changes what `encoder` gives."""
        return not self.trains_weights

    def trained_backbone(self) -> Backbone | None:
        """The backbone that its stages train, if any do."""
        return None

    def also_scored(self) -> dict[str, tuple[nn.Module, Classifier]]:
        """By name, other encoders and their classifiers, which a run reports and nothing ships."""
        return {}

    def also_reported(self) -> dict[str, Any]:
        """More entries for a run's `results.json`."""
        return {}

    def parts(self) -> list[Part]:
        return [module for module in self.modules() if isinstance(module, Part)]

    @property
    def stored_images(self) -> int:
        """The images that its parts count, and the rows of any other buffer shaped like images."""
        loose = (t for t in self.uncounted_buffers().values() if _looks_like_images(t))
        return sum(part.stored_images for part in self.parts()) + sum(map(len, loose))

    @property
    def stored_embeddings(self) -> int:
        return sum(part.stored_embeddings for part in self.parts())

    @property
    def bytes_kept(self) -> int:
        """Of every tensor that it carries to the next task. A shared one counts once."""
        return sum(
            {(t.data_ptr(), t.nbytes): t.nbytes for t in self.state_dict().values()}.values()
        )

    def uncounted_buffers(self) -> dict[str, Tensor]:
        """What a user's own code keeps outside a `Part` that counts it. It could be anything."""
        return {name: tensor for name, tensor in _uncounted(self, "") if tensor.numel() > 1}


def _uncounted(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    kind = type(module)
    counts_itself = issubclass(kind, Part) and kind.stored_images is not Part.stored_images
    if counts_itself or isinstance(module, Backbone):
        return
    if not kind.__module__.startswith(("sril.", "torch.nn.modules.batchnorm")):
        yield from module.named_buffers(prefix, recurse=False)
    for name, child in module.named_children():
        yield from _uncounted(child, f"{prefix}.{name}" if prefix else name)


def _looks_like_images(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and 3 in (tensor.shape[1], tensor.shape[3])
