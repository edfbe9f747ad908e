"""AFC: Adaptive Feature Consolidation (Kang et al., CVPR 2022), as its code has it."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.plugin import Offer
from sril.methods.rehearsal.base import Rehearsal
from sril.methods.rehearsal.imprinting import ImprintingSettings
from sril.networks.backbone import Backbone
from sril.networks.heads import Network
from sril.parts.imprinting import balance, imprint, k_means_centres
from sril.parts.increment import Increment, OldClassesFrozen, Seen, adaptive_factor
from sril.parts.losses import channel_distances
from sril.training.objective import Batch, Objective, Signals
from sril.training.stage import Schedule
from sril.training.task import Task


class AfcSettings(ImprintingSettings):
    lambda_maps: float = Field(4.0, ge=0)
    map_floor: float = Field(0.0, ge=0)

    tuned = ("lambda_maps",)
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "map_floor": 1.0,
        "lambda_maps": 1.0,
    }


def weighted_distance(
    students: list[Tensor], teachers: list[Tensor], importance: Tensor, floor: float = 0
) -> Tensor:
    """Maps are (sample, position, channel). `importance` has every stage's channels end to end."""
    weights = importance.split([own.shape[2] for own in students])
    stages = [
        (weight * channel_distances(own, other, "squared_activations", floor)).mean()
        for own, other, weight in zip(students, teachers, weights, strict=True)
    ]
    return torch.stack(stages).mean()


class WeightedDistillation(OldClassesFrozen):
    importance: Tensor

    def __init__(
        self, network: Network, teacher: Network, task: Task, importance: Tensor, floor: float
    ) -> None:
        super().__init__(network, teacher, task)
        self.register_buffer("importance", importance)
        self.floor = floor

    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        view = self.network.backbone.by_position
        own, other = ([*map(view, output.maps)] for output in (seen.student, seen.teacher))
        return {"distillation": weighted_distance(own, other, self.importance, self.floor)}


class ImportanceMeter(Objective):
    """Adds up each channel's squared gradient. Batch-norm statistics keep moving."""

    totals: Tensor

    def __init__(self, network: Network) -> None:
        backbone = network.backbone.eval()
        with torch.no_grad():
            maps = backbone(torch.zeros(1, 3, *[backbone.spec.image_size] * 2)).maps
        super().__init__(network)
        self.widths = [backbone.by_position(each).shape[2] for each in maps]
        self.register_buffer("totals", torch.zeros(sum(self.widths)))

    def forward(self, batch: Batch) -> Signals:
        logits, _, maps = self.network(batch.images)
        loss = self.network.head.losses(logits, batch.labels).mean()
        # Maps that come before every trained weight have no gradient, and cannot move.
        gradients = torch.autograd.grad(loss, [m for m in maps if m.requires_grad], None, True)
        views = map(self.network.backbone.by_position, gradients)
        squares = torch.cat([view.float().square().sum(1).mean(0) for view in views])
        self.totals[-len(squares) :] += squares
        return {"loss": loss}

    def importance(self) -> Tensor:
        """Each stage's has a mean of 1, even if one class alone left no gradient."""
        stages = (self.totals + torch.finfo().tiny).split(self.widths)
        return torch.cat([stage / stage.mean() for stage in stages])


class Afc(Rehearsal):
    Settings = AfcSettings
    settings: AfcSettings
    summary = "Distil each channel as much as the last task's loss depends on it."
    offers = Rehearsal.offers | Offer.IMPRINTED_HEAD
    importance: Tensor
    """Each map's channels end to end: how much the last task's loss depended on each."""

    def __init__(self, settings: AfcSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.register_buffer("importance", torch.zeros(0))

    def train_task(self, task: Task) -> None:
        teacher = self.teacher()
        self.network.head.grow(task.classes)
        if task.known_classes or self.settings.imprint_first_task:
            imprint(self.network, task, k_means_centres)
        task.train(self.main_stage(task, self.objective(task, teacher)))
        if task.known_classes and self.settings.finetune_epochs:
            balance(self.network, task, self.exemplars(task), self.settings)
        meter, one_pass = ImportanceMeter(self.network), Schedule(1, self.settings.batch_size, lr=0)
        task.train(self.stage("importance", meter, task.images + self.memory.images, one_pass))
        self.importance = meter.importance()

    def increment(self, task: Task, teacher: Network) -> Increment:
        chosen = self.settings
        objective = WeightedDistillation(
            self.network, teacher, task, self.importance, chosen.map_floor
        )
        objective.weigh(distillation=chosen.lambda_maps * adaptive_factor(task))
        return objective
