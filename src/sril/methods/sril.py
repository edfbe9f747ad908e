"""SRIL: Selective Regularization for Class-Incremental Learning (Han, Na and Hwang, 2023).

Equation numbers are the paper's, arXiv 2305.05175. docs/methods.md lists each departure.
"""

import math
from copy import deepcopy
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.func import functional_call

from sril.methods import distillation as gfd
from sril.methods.base import Task
from sril.methods.proxies import fine_tune_balanced, imprint_proxies
from sril.methods.rehearsal import Rehearsal, RehearsalSettings
from sril.networks.heads import Network, Output
from sril.training.stage import Batch, Objective, Signals


class SrilSettings(RehearsalSettings):
    head: Literal["lsc"] = "lsc"
    memory: int = Field(20, ge=1)
    distillation: Literal["gfd", "sfd", "none"] = "gfd"
    distance: gfd.Distance = "norm"
    lambda_gfd: float = Field(2.0, ge=0)
    interpolation: bool = True
    interpolate_before: Literal["update", "forward"] = "update"
    alpha: float = Field(0.995, ge=0, le=1)
    lambda_th: float = Field(0.1, ge=0)
    max_delta: float | None = Field(0.2, ge=0)
    finetune_epochs: int = Field(20, ge=0)
    finetune_lr: float = Field(0.05, gt=0)
    imprint_first_task: bool = False

    tuned = ("lambda_gfd", "lambda_th")
    benchmark_defaults: ClassVar[dict[str, Any]] = {
        **RehearsalSettings.benchmark_defaults,
        "max_delta": None,
    }
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        **RehearsalSettings.pretrained_defaults,
        # At the first task's rate, distillation's own gradient shakes a pretrained network apart.
        "first_lr": 0.1,
        "lr": 0.01,
        "imprint_first_task": True,
        "finetune_epochs": 4,
    }

    def distillation_weight(self, classes: int, new_classes: int) -> float:
        return self.lambda_gfd * math.sqrt(classes / new_classes)

    def delta(self, classes: int, new_classes: int) -> float:
        """Eq. 6's threshold. Uncapped, it passes 1 for a large task and then never fires."""
        delta = self.lambda_th * new_classes**2 / classes
        return delta if self.max_delta is None else min(delta, self.max_delta)


class SelectiveRegularisation(Objective):
    """The objective of every task but the first. A class is new if this task has images of it."""

    is_new: Tensor
    weight: Tensor
    delta: Tensor

    def __init__(self, network: Network, teacher: Network, settings: SrilSettings, task: Task):
        super().__init__(network)
        self.teacher = teacher.eval().requires_grad_(False)
        self.settings = settings
        taught = torch.from_numpy(task.taught_classes)
        counts = task.classes, len(taught)
        is_new = torch.zeros_like(network.head.active).index_fill(0, taught, True)
        self.register_buffer("is_new", is_new)
        self.register_buffer("weight", torch.tensor(settings.distillation_weight(*counts)))
        self.register_buffer("delta", torch.tensor(settings.delta(*counts)))

    def forward(self, batch: Batch) -> Signals:
        is_new = self.is_new[batch.labels].float()
        new, old = gfd.group_weights(is_new), gfd.group_weights(1 - is_new)
        with torch.no_grad():
            teacher = self.teacher(batch.images)
            if self.settings.interpolate_before == "forward":
                # Algorithm 1's order. The extra pass must leave batch-norm statistics alone.
                scratch = {name: value.clone() for name, value in self.network.named_buffers()}
                preview = functional_call(self.network, scratch, batch.images)
                signals = self.confidence(preview, teacher, batch.labels, old)
                self.interpolate(signals["interpolated"])
        student = self.network(batch.images)
        if self.settings.interpolate_before == "update":
            signals = self.confidence(student, teacher, batch.labels, old)
        losses = self.network.head.losses(student.logits, batch.labels)
        signals["loss"] = losses.mean()
        if self.settings.distillation != "none":
            signals |= self.distil(student, teacher, (losses * new).sum(), new, old)
            signals["loss"] = signals["loss"] + self.weight * signals["distillation"]
        return signals

    def distil(
        self, student: Output, teacher: Output, new_loss: Tensor, new: Tensor, old: Tensor
    ) -> Signals:
        """Eq. 2-4 and 7: a channel is held on new samples if that helps, else on old ones."""
        view, kind = self.network.backbone.by_position, self.settings.distance
        distances = [
            gfd.channel_distances(view(own), view(other), kind)
            for own, other in zip(student.maps, teacher.maps, strict=True)
        ]
        on_new = [gfd.weighted_sum(layer, new) for layer in distances]
        on_old = [gfd.weighted_sum(layer, old) for layer in distances]
        if self.settings.distillation == "sfd":
            return {"distillation": gfd.distillation_loss(on_new, on_old, None, kind)}
        masks = gfd.agreement_masks(new_loss, on_new, student.maps, view)
        loss = gfd.distillation_loss(on_new, on_old, masks, kind)
        return {"distillation": loss, "mask_on": torch.cat(masks).mean()}

    @torch.no_grad()
    def confidence(self, student: Output, teacher: Output, labels: Tensor, old: Tensor) -> Signals:
        """Eq. 5-6: whether the student has lost too much confidence on old samples."""
        lost = teacher.logits.softmax(1) - student.logits.softmax(1)
        gap = (lost.gather(1, labels[:, None])[:, 0] * old).sum()
        fires = (gap >= self.delta) & (old.sum() > 0) & self.settings.interpolation
        return {"confidence_gap": gap, "interpolated": fires.float()}

    def interpolate(self, fires: Tensor) -> None:
        """Eq. 6. Proxies are left out: old ones are frozen, and new ones have no teacher."""
        if not self.settings.interpolation:
            return
        pull = fires * (1 - self.settings.alpha)
        for name, parameter in self.network.named_parameters():
            if name != "head.weight":
                parameter.add_((self.teacher.get_parameter(name) - parameter) * pull)

    def before_update(self, signals: Signals) -> None:
        if self.settings.interpolate_before == "update":
            self.interpolate(signals["interpolated"])

    def update_scales(self) -> dict[str, Tensor]:
        return {"network.head.weight": self.is_new[:, None, None].float()}


class Sril(Rehearsal):
    Settings = SrilSettings
    settings: SrilSettings
    summary = "Selective distillation and weight interpolation, with a herded memory."

    def train_task(self, task: Task) -> None:
        chosen, network = self.settings, self.network
        network.head.reserve(task.classes)
        teacher = deepcopy(network)
        network.head.grow(task.classes)
        if task.known_classes or chosen.imprint_first_task:
            imprint_proxies(self, task)
        if not task.known_classes:
            task.train(self.main_stage(task, Objective(network)))
            return
        task.train(self.main_stage(task, SelectiveRegularisation(network, teacher, chosen, task)))
        if chosen.finetune_epochs:
            fine_tune_balanced(self, task, chosen.finetune_epochs, chosen.finetune_lr)
