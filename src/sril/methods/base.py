"""What a method is, and what it is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, ClassVar, Literal, get_args, get_origin

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from sril.data.images import ImageSet
from sril.methods.validation import Validation
from sril.networks.backbone import LARGEST_IMAGE_SIZE, Backbone, as_images
from sril.networks.classifiers import Classifier
from sril.settings import Settings
from sril.training.inference import Embedder, Preparation
from sril.training.loop import Trainer
from sril.training.stage import Stage


class MethodSettings(Settings):
    backbone: str
    weights: str | None = None
    """A local file of the backbone's weights, in place of the model hub's."""
    image_size: int | None = Field(None, ge=8, le=LARGEST_IMAGE_SIZE)

    pretrained_defaults: ClassVar[dict[str, Any]] = {}
    """Replace the defaults when the backbone comes trained."""
    benchmark_defaults: ClassVar[dict[str, Any]] = {}
    """Replace the defaults in a benchmark run, which follows a paper's protocol."""
    tuned: ClassVar[tuple[str, ...]] = ()
    """The loss weights, and `beta`, that `sril tune` chooses."""

    @classmethod
    def fixed(cls) -> set[str]:
        """The settings that this method allows only one value of, as `finetune` does `memory`."""
        return {
            key
            for key, setting in cls.model_fields.items()
            if setting.annotation is NoneType
            or (
                get_origin(setting.annotation) is Literal and len(get_args(setting.annotation)) == 1
            )
        }

    def require_room_for(self, classes: int) -> None:
        """Raise a `SrilError` if these settings cannot serve that many classes."""

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        """About how many steps a task spends on training the backbone."""
        return 0


@dataclass(frozen=True)
class Identity:
    """Which task the images belong to, for a method that is told so at prediction too."""

    index: int
    descriptor: str
    names: np.ndarray
    """For each class, a number that stands for its name. Tasks may share names."""


@dataclass
class Task:
    """One turn of learning, and the method's only way to train or embed."""

    images: ImageSet
    """The images that arrived. They may add to known classes as well as bring new ones."""
    known_classes: int
    classes: int
    """How many classes there are, with this task's."""
    number: int
    """From 0."""
    seed: int
    trainer: Trainer
    identity: Identity | None = None
    stages: list[dict[str, Any]] = field(default_factory=list)

    @property
    def taught_classes(self) -> np.ndarray:
        return np.unique(self.images.labels)

    def train(self, stage: Stage) -> None:
        self.stages.append(self.trainer.train(stage, self.number, self.seed))

    def train_interlude(self, stage: Stage) -> None:
        """A short stage inside another, whose checkpoints cover it. Its SGD starts afresh."""
        eager = self.trainer.execution.model_copy(update={"compile": False})
        Trainer(eager).train(stage, self.number, self.seed)

    def embed(
        self,
        encoder: nn.Module,
        images: ImageSet,
        prepare: Preparation = as_images,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        return Embedder(encoder, self.trainer.execution)(images, prepare, dtype)


class Method(nn.Module):
    """Its parameters and buffers are all that it remembers, and all that is saved."""

    Settings: ClassVar[type[MethodSettings]]
    summary: ClassVar[str]
    trains_weights: ClassVar[bool]
    """Whether it edits tensors in place by training, which leaves a trace of each photo."""
    validated_by: ClassVar[str]
    """How `learn` gets its `Validation`, in words."""
    needs_identity: ClassVar[bool] = False
    """Whether each task has a descriptor and classes of its own."""

    def __init__(self, settings: Any, backbone: Backbone) -> None:
        super().__init__()
        self.settings = settings

    def learn(self, task: Task) -> Validation | None:
        raise NotImplementedError

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        """Drop `photos` and the classes whose new label is -1. `task` brings no images."""
        raise NotImplementedError

    def make_room(self, tensors: Mapping[str, Tensor]) -> None:
        """Before saved `tensors` are put in, build the modules that learning would have added."""

    def encoder(self) -> nn.Module:
        """The module from images to the embeddings that the classifiers read."""
        raise NotImplementedError

    def classifiers(self) -> dict[str, Classifier]:
        """By name. The first is the one that predicts."""
        raise NotImplementedError

    def also_scored(self) -> dict[str, tuple[nn.Module, Classifier]]:
        """By name, other encoders and their classifiers, which a run reports and nothing ships."""
        return {}

    def for_task(self, index: int | None) -> tuple[nn.Module, dict[str, Classifier]]:
        """The encoder and the classifiers of one task, or with None, of every class."""
        return self.encoder(), self.classifiers()

    def labels_of(self, index: int) -> Tensor:
        """One task's classes, for a method that needs identity."""
        raise NotImplementedError

    @property
    def known_tasks(self) -> int:
        return 0

    @property
    def stored_images(self) -> int:
        return 0

    @property
    def stored_embeddings(self) -> int:
        return 0
