"""iCaRL: Incremental Classifier and Representation Learning (Rebuffi et al., CVPR 2017)."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.rehearsal.base import LinearSettings, Rehearsal
from sril.networks.heads import Head, Network, SigmoidHead, one_hot
from sril.parts.increment import Increment, Seen
from sril.parts.optimisation import Share
from sril.training.task import Task


class IcarlSettings(LinearSettings):
    epochs: int = Field(70, ge=1)
    lr: float = Field(2.0, gt=0)
    lr_drops: tuple[Share, ...] = (49 / 70, 63 / 70)
    lr_drop_factor: float = Field(0.2, gt=0, le=1)
    weight_decay: float = Field(1e-5, ge=0)
    over_classes: Literal["mean", "sum"] = "mean"
    classifier: Literal["cnn", "nme", "discriminant"] = "nme"

    # A mean ties the right rate to the number of classes, which users' photos do not fix.
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "over_classes": "sum",
        "lr": 0.02,
    }


class SoftTargets(Increment):
    """The teacher's outputs are the old classes' targets, for exemplars too."""

    def losses(self, seen: Seen) -> Tensor:
        logits, head = seen.student.logits, self.network.head
        assert isinstance(head, SigmoidHead)
        truth = one_hot(seen.labels, logits).float()
        return head.losses_against(
            logits, torch.where(self.is_old, seen.teacher.logits.sigmoid(), truth)
        )


class Icarl(Rehearsal):
    Settings = IcarlSettings
    settings: IcarlSettings
    summary = "Sigmoid outputs distilled from the last network; nearest mean of exemplars."

    def make_head(self, width: int) -> Head:
        return SigmoidHead(width, averaged=self.settings.over_classes == "mean")

    def increment(self, task: Task, teacher: Network) -> Increment:
        return SoftTargets(self.network, teacher, task)
