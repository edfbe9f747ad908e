"""CWI: SRIL's confidence-aware weight interpolation, eq. 5-6 of arXiv 2305.05175."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.func import functional_call

from sril.methods.base import Task
from sril.methods.incremental import Addition, Increment, Incremental, Seen
from sril.methods.plugins.base import Plugin, PluginSettings
from sril.networks.heads import Network, Output
from sril.training import ranks
from sril.training.stage import Batch, Signals


class CwiSettings(PluginSettings):
    interpolation: bool = True
    interpolate_before: Literal["update", "forward"] = "update"
    alpha: float = Field(0.995, ge=0, le=1)
    lambda_th: float = Field(0.1, ge=0)
    max_delta: float | None = Field(0.2, ge=0)

    benchmark_defaults: ClassVar[dict[str, Any]] = {"max_delta": None}

    def delta(self, classes: int, new_classes: int) -> float:
        """Eq. 6's threshold. Uncapped, it passes 1 for a large task and then never fires."""
        delta = self.lambda_th * new_classes**2 / classes
        return delta if self.max_delta is None else min(delta, self.max_delta)


class Interpolation(Addition):
    delta: Tensor
    decision: Tensor
    """The confidence gap, and whether it fired, when that is decided before the forward pass."""

    def __init__(self, settings: CwiSettings, task: Task) -> None:
        super().__init__()
        self.enabled, self.alpha = settings.interpolation, settings.alpha
        self.early = settings.interpolate_before == "forward"
        self.register_buffer(
            "delta", torch.tensor(settings.delta(task.classes, len(task.taught_classes)))
        )
        self.register_buffer("decision", torch.zeros(2))

    @torch.no_grad()
    def decide(self, student: Output, teacher: Output, labels: Tensor, old: Tensor) -> Tensor:
        """Eq. 5-6: whether the student has lost too much confidence on old samples."""
        lost = teacher.logits.softmax(1) - student.logits.softmax(1)
        gap = (lost.gather(1, labels[:, None])[:, 0] * old).sum()
        gap, any_old = ranks.mean(torch.stack([gap, old.sum()]))
        fires = (gap >= self.delta) & (any_old > 0) & self.enabled
        return torch.stack([gap, fires.float()])

    def interpolate(self, objective: Increment, fires: Tensor) -> None:
        """Eq. 6. New classes' weights are left out, since they have no teacher."""
        if not self.enabled:
            return
        pull = fires * (1 - self.alpha)
        rows = {f"head.{name}" for name in objective.network.head.per_class_parameters()}
        for name, weight in objective.network.named_parameters():
            share = (
                pull * objective.is_old.view(-1, *[1] * (weight.ndim - 1)) if name in rows else pull
            )
            weight.add_((objective.teacher.get_parameter(name) - weight) * share)

    def before_forward(self, objective: Increment, batch: Batch, teacher: Output) -> None:
        if self.early:
            # Algorithm 1's order. The extra pass must leave batch-norm statistics alone.
            scratch = {name: value.clone() for name, value in objective.network.named_buffers()}
            preview = functional_call(objective.network, scratch, batch.images)
            _, old = objective.groups(batch.labels)
            self.decision.copy_(self.decide(preview, teacher, batch.labels, old))
            self.interpolate(objective, self.decision[1])

    def terms(self, objective: Increment, seen: Seen) -> Signals:
        gap, fires = (
            self.decision.clone()
            if self.early
            else self.decide(seen.student, seen.teacher, seen.labels, seen.old)
        )
        return {"confidence_gap": gap, "threshold": self.delta.clone(), "interpolated": fires}

    def before_update(self, objective: Increment, signals: Signals) -> None:
        if not self.early:
            self.interpolate(objective, signals["interpolated"])


class Cwi(Plugin, Incremental):
    Options = CwiSettings
    settings: Any
    summary = "SRIL's pull towards the old weights, whenever confidence in old classes falls."

    def increment(self, task: Task, teacher: Network) -> Increment:
        objective = super().increment(task, teacher)
        objective.additions.append(Interpolation(self.settings, task))
        return objective
