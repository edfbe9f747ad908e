"""ALICE-85JJ: gradient-modulated consolidation. Its network is in `networks/junctions.py`.

docs/tasks.md separates what the method's description fixes from what this project chose.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from sril.methods.by_task.base import TaskMethod, TaskSettings
from sril.methods.by_task.tethered import Tethered
from sril.networks.backbone import Backbone
from sril.parts.base import Search
from sril.parts.by_task.axes import Axes, Matrices, as_block, unfolded
from sril.parts.by_task.consolidation import Importance
from sril.parts.closed_form.adapting import AdaptingSettings
from sril.training.objective import Signals
from sril.training.task import Task


class AliceSettings(TaskSettings, AdaptingSettings):
    lambda_gmc: float = Field(3.0, ge=0)
    beta: Annotated[float, Search(origin=1)] = Field(0.9, ge=0, lt=1)
    rotate: bool = True
    literal: bool = False
    classifier: Literal["cnn", "discriminant"] = "cnn"
    """What predicts: the head that trains, or with a delta, the default method's."""

    tuned = ("lambda_gmc", "beta")
    lora_plus = True
    lora_defaults: ClassVar[dict[str, Any]] = {
        "classifier": "discriminant",
        "least_steps": 96,
        "holdout": 5,
    }
    # On photos nothing can measure what earlier tasks lose, so the default holds them firmly.
    benchmark_defaults: ClassVar[dict[str, Any]] = {
        "lambda_gmc": 0.1,
        "classifier": "cnn",
        "training_size": None,
    }

    @model_validator(mode="after")
    def _discriminant_has_a_delta(self) -> Self:
        if self.classifier == "discriminant" and not self.lora_rank:
            raise ValueError("alice's discriminant needs a LoRA delta; set lora_rank too")
        return self

    @classmethod
    def kept_from_recipes(cls) -> set[str]:
        """A recipe's `classifier` is meant for the methods that store images."""
        return super().kept_from_recipes() | {"classifier"}

    def unused(self) -> dict[str, str]:
        idle = {"adapt_below": "classifier = 'cnn'"} if self.classifier == "cnn" else {}
        return idle | super().unused()


class Gauge(nn.Module):
    """One weight tensor's running importance `I`, and the scatter of its gradients."""

    running: Tensor

    def __init__(self, importance: Importance) -> None:
        super().__init__()
        self.register_buffer("running", torch.zeros(importance.omega.shape))
        self.axes = Axes({d: rotation.clone() for d, rotation in importance.axes.items()})
        self.scatter = Matrices({d: torch.zeros_like(m) for d, m in self.axes.items()})

    def observe(self, gradient: Tensor, beta: Tensor) -> None:
        """Update the running mean of the gradient's size along each axis."""
        self.running.lerp_(self.axes.coordinates(as_block(gradient)).abs(), 1 - beta)

    def survey(self, gradient: Tensor) -> None:
        """Add the gradient to the scatter from which `rotate` takes its axes."""
        for dimension, total in self.scatter.items():
            rows = unfolded(as_block(gradient), dimension)
            total.add_(rows @ rows.T)

    def rotate(self, importance: Importance, tasks: int) -> None:
        """Change to the principal axes of this task's gradients and the earlier `tasks`'."""
        axes = self.axes.rotated(importance.omega, tasks, self.scatter)
        self.running = self.axes.carry(self.running.square(), axes).sqrt().contiguous()
        self.axes = axes

    def omega(self) -> Tensor:
        """This task's importance: `I` over its mean, squared."""
        return (self.running / self.running.mean().clamp(min=1e-30)).square()


class GradientModulated(Tethered):
    beta: Tensor
    gauges: Any

    def __init__(self, method: Alice, index: int) -> None:
        super().__init__(method, index, method.settings.lambda_gmc)
        self.literal = method.settings.literal
        self.register_buffer("beta", torch.tensor(method.settings.beta))
        self.gauges = nn.ModuleList(map(Gauge, method.importances))

    def before_update(self, signals: Signals) -> None:
        if self.literal:  # Penalise each update alone, not the drift since the task began.
            for _, weight, tether in self.each(self.tethers):
                tether.anchor.copy_(weight)

    def after_update(self, gradients: dict[str, Tensor], lr: Tensor) -> None:
        super().after_update(gradients, lr)
        for name, _, gauge in self.each(self.gauges):
            gauge.observe(gradients[name], self.beta)
            if not self.network.training:
                gauge.survey(gradients[name])


class Alice(TaskMethod):
    Settings = AliceSettings
    settings: AliceSettings
    summary = "By task, no stored images: inhibition, junctions and consolidation."

    def __init__(self, settings: AliceSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.hold_importances(settings.rotate)

    def train_task(self, task: Task, index: int) -> None:
        objective, settling = GradientModulated(self, index), self.settings.settling
        pairs = list(zip(objective.gauges, self.importances, strict=True))
        self.train_part(task, "main", objective, (0, 1 - settling))
        # Batch statistics hide any shift of a channel's mean from the gradient. Stored statistics
        # do not follow such a shift, so importance must be measured with them in place.
        self.network.eval()
        self.train_part(task, "survey", objective, (1 - settling, 1 - settling / 2))
        for gauge, importance in pairs:
            gauge.rotate(importance, int(self.consolidated))
        self.train_part(task, "settling", objective, (1 - settling / 2, 1))
        for gauge, importance in pairs:
            importance.omega = importance.axes.carry(importance.omega, gauge.axes)
            importance.axes = gauge.axes
        self.consolidate([gauge.omega() for gauge, _ in pairs])
