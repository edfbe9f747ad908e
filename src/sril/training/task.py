"""What a method is given for one turn of learning."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sril.data.images import ImageSet
from sril.errors import SrilError
from sril.networks.backbone import as_images
from sril.training.inference import Preparation
from sril.training.loop import Trainer
from sril.training.stage import Stage


@dataclass(frozen=True)
class Identity:
    """Which task the images belong to, for a method that is told so at prediction too."""

    index: int
    descriptor: str
    names: np.ndarray
    """For each class, a number that stands for its name. Tasks may share names."""


@dataclass
class Task:
    """One turn of learning, and a method's only way to train or embed."""

    images: ImageSet
    """The images that arrived. They may add to known classes as well as bring new ones."""
    known_classes: int
    """How many classes there were before. Labels from this one up are new."""
    classes: int
    """How many classes there are, with this task's."""
    number: int
    """From 0."""
    seed: int
    trainer: Trainer
    identity: Identity | None = None
    largest_batch: int | None = None
    """The most images that `embed` passes through a network at once."""
    stages: list[dict[str, Any]] = field(default_factory=list)
    """What the trainer reported of each stage so far."""

    @property
    def taught_classes(self) -> np.ndarray:
        """The labels that this task has images of, in order."""
        return np.unique(self.images.labels)

    @property
    def online(self) -> bool:
        """Whether this is an online run's, which allows one stage: a single pass over `images`."""
        return self.trainer.online is not None

    def train(self, stage: Stage) -> None:
        """Run `stage` to its end, or from its checkpoint if the task was interrupted."""
        one_pass = len(stage.images) == len(self.images) and stage.steps == stage.steps_per_epoch
        if self.online and (self.stages or not one_pass):
            raise SrilError(
                f"online = true allows one pass over a task's images; the stage {stage.name} "
                "is another"
            )
        self.stages.append(self.trainer.train(stage, self.number, self.seed))

    def train_nested(self, stage: Stage) -> None:
        """A short stage between another's epochs, whose checkpoints cover it. It runs eagerly."""
        eager = self.trainer.execution.model_copy(update={"compile": False})
        Trainer(eager).train(stage, self.number, self.seed)

    def embed(
        self,
        encoder: nn.Module,
        images: ImageSet,
        prepare: Preparation = as_images,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """(images, width), on the CPU: `encoder`'s outputs in evaluation mode."""
        return self.trainer.embedder(encoder, self.largest_batch)(images, prepare, dtype)
