"""SRIL: Selective Regularization for Class-Incremental Learning (Han, Na and Hwang, 2023).

Equation numbers are the paper's, arXiv 2305.05175, and docs/methods.md lists each departure.

A student learns the new classes beside its teacher, the network as the last task left it, on the
task's images shuffled with a herded memory. Two things hold it near the teacher:

- gradient-based feature distillation (GFD, eq. 2-4 and 7) holds each channel on the new images
  only where that does not work against classifying them, and otherwise on the exemplars;
- confidence-aware weight interpolation (CWI, eq. 5-6) pulls the weights back whenever the student
  has lost too much confidence in the exemplars.

The head is PODNet's local similarity classifier (eq. 8-9), with several proxies a class.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.func import functional_call

from sril.methods.plugin import Offer, Plugin, PluginSettings
from sril.methods.rehearsal.base import Rehearsal
from sril.methods.rehearsal.imprinting import ImprintingSettings
from sril.networks.heads import Network, Output
from sril.parts.closed_form.adapting import AdaptingSettings
from sril.parts.imprinting import balance, imprint, k_means_centres
from sril.parts.increment import Addition, Increment, OldClassesFrozen, Seen, adaptive_factor
from sril.parts.losses import Distance, channel_distances
from sril.training import ranks
from sril.training.objective import Batch, Signals
from sril.training.task import Task


class CwiSettings(PluginSettings):
    interpolation: bool = True
    interpolate_before: Literal["update", "forward"] = "update"
    alpha: float = Field(0.995, ge=0, le=1)
    lambda_th: float = Field(0.1, ge=0)
    max_delta: float | None = Field(0.2, ge=0)

    tuned = ("lambda_th",)
    benchmark_defaults: ClassVar[dict[str, Any]] = {"max_delta": None}

    def delta(self, classes: int, new_classes: int) -> float:
        """Eq. 6's threshold. Uncapped, it passes 1 for a large task and then never fires."""
        delta = self.lambda_th * new_classes**2 / classes
        return delta if self.max_delta is None else min(delta, self.max_delta)


class SrilSettings(ImprintingSettings, CwiSettings, AdaptingSettings):
    distillation: Literal["gfd", "sfd", "none"] = "gfd"
    distance: Distance = "norm"
    map_floor: float = Field(0.0, ge=0)
    lambda_gfd: float = Field(2.0, ge=0)
    replay_ratio: float = Field(0.5, gt=0)
    """With a delta, the exemplars that are replayed for each new image."""

    tuned = ("lambda_gfd",)
    pretrained_defaults: ClassVar[dict[str, Any]] = {"map_floor": 1.0, "lambda_gfd": 0.5}
    lora_defaults: ClassVar[dict[str, Any]] = {"proxies": 1, "finetune_epochs": 0}

    def unused(self) -> dict[str, str]:
        idle = () if self.lora_rank else ("replay_ratio",)
        return super().unused() | dict.fromkeys(idle, "lora_rank = 0")

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        if self.lora_rank:
            old_images = min(old_images, round(self.replay_ratio * new_images))
        return super().planned_steps(new_images, old_images, old_classes)


class Sril(Rehearsal):
    Settings = SrilSettings
    settings: SrilSettings
    summary = "Selective distillation and weight interpolation, with a herded memory."
    offers = Rehearsal.offers | Offer.IMPRINTED_HEAD

    def train_task(self, task: Task) -> None:
        """The stages of a task. Afterwards its exemplars are herded into the memory."""
        teacher = self.teacher()
        # 1. A new class's proxies start at the k-means centres of its embeddings.
        self.network.head.grow(task.classes)
        if task.known_classes or self.settings.imprint_first_task:
            imprint(self.network, task, k_means_centres)
        # 2. Algorithm 1, on `increment` below. The first task has the classification loss alone.
        task.train(self.main_stage(task, self.objective(task, teacher)))
        # 3. The proxies alone are fine-tuned, on equally many exemplars of each class.
        if task.known_classes and self.settings.finetune_epochs:
            balance(self.network, task, self.exemplars(task), self.settings)

    def increment(self, task: Task, teacher: Network) -> Increment:
        """classification + lambda_gfd * sqrt(classes / new classes) * distillation."""
        objective = OldClassesFrozen(self.network, teacher, task)
        if self.settings.distillation != "none":
            objective = SelectiveDistillation(self.network, teacher, task, self.settings)
            objective.weigh(distillation=self.settings.lambda_gfd * adaptive_factor(task))
        objective.additions.append(Interpolation(self.settings, task))
        return objective


class SelectiveDistillation(OldClassesFrozen):
    """GFD: eq. 2-4 and 7. Without the mask it is the ablation's SFD."""

    def __init__(self, network: Network, teacher: Network, task: Task, settings: SrilSettings):
        super().__init__(network, teacher, task)
        self.masked = settings.distillation == "gfd"
        self.distance, self.floor = settings.distance, settings.map_floor

    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        view = self.network.backbone.by_position
        # A map that comes before every trained weight cannot move.
        maps = [each for each in seen.student.maps if each.requires_grad]
        # For each layer, (batch, channel): how far each unit map lies from the teacher's.
        distances = [
            channel_distances(view(own), view(other), self.distance, self.floor)
            for own, other in zip(maps, seen.teacher.maps[-len(maps) :], strict=True)
        ]
        # For each layer, (channel,): the mean over the new images, and over the exemplars.
        on_new = [(layer * seen.new[:, None]).sum(0) for layer in distances]
        on_old = [(layer * seen.old[:, None]).sum(0) for layer in distances]
        if not self.masked:
            return {"distillation": distillation_loss(on_new, on_old, None, self.distance)}
        masks = agreement_masks((losses * seen.new).sum(), on_new, maps, view)
        loss = distillation_loss(on_new, on_old, masks, self.distance)
        return {"distillation": loss, "mask_on": torch.cat(masks).mean()}


def agreement_masks(
    classification: Tensor,
    distances: list[Tensor],
    maps: list[Tensor],
    by_position: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Eq. 2-3. For each layer, (channel,): 1 where the two losses' gradients do not conflict.

    `classification` and `distances` cover the new images only. Only the sign of the gradients'
    cosine matters, so their inner product serves.
    """
    masks = []
    wanted = torch.autograd.grad(classification, maps, retain_graph=True)
    for feature_map, distance, to_classify in zip(maps, distances, wanted, strict=True):
        (to_distil,) = torch.autograd.grad(distance.sum(), feature_map, retain_graph=True)
        product = by_position(to_classify).float() * by_position(to_distil).float()
        masks.append((ranks.mean(product.sum(1).sum(0)) >= 0).float())
    return masks


def distillation_loss(
    new: list[Tensor], old: list[Tensor], masks: list[Tensor] | None, kind: Distance = "norm"
) -> Tensor:
    """Eq. 4 and 7: a channel is held on the new images where its mask is 1, else on the old."""
    if masks is None:
        layers = [on_new + on_old for on_new, on_old in zip(new, old, strict=True)]
    else:
        layers = [m * n + (1 - m) * o for m, n, o in zip(masks, new, old, strict=True)]
    # Summed as eq. 4 prints it, the term drowns the classification loss; means are the default.
    reduce = torch.sum if kind == "literal" else torch.mean
    return reduce(torch.stack([reduce(layer) for layer in layers]))


class Interpolation(Addition):
    """CWI: eq. 5-6.

    Algorithm 1 decides before the forward pass, which takes a pass of its own. By default the
    training pass decides instead, and the weights are pulled just before the update.
    """

    delta: Tensor
    decision: Tensor
    """What `decide` gave, when that comes before the forward pass."""

    def __init__(self, settings: CwiSettings, task: Task) -> None:
        super().__init__()
        self.enabled, self.alpha = settings.interpolation, settings.alpha
        self.early = settings.interpolate_before == "forward"
        delta = settings.delta(task.classes, len(task.taught_classes))
        self.register_buffer("delta", torch.tensor(delta))
        self.register_buffer("decision", torch.zeros(2))

    @torch.no_grad()
    def decide(self, student: Output, teacher: Output, labels: Tensor, old: Tensor) -> Tensor:
        """Eq. 5: the mean confidence lost on exemplars; and 1 if that reaches `delta`, else 0."""
        lost = teacher.logits.softmax(1) - student.logits.softmax(1)
        gap = (lost.gather(1, labels[:, None])[:, 0] * old).sum()
        gap, any_old = ranks.mean(torch.stack([gap, old.sum()]))
        fires = (gap >= self.delta) & (any_old > 0) & self.enabled
        return torch.stack([gap, fires.float()])

    def interpolate(self, objective: Increment, fires: Tensor) -> None:
        """Eq. 6: weight = alpha * weight + (1 - alpha) * the teacher's, if `fires` is 1."""
        if not self.enabled:
            return
        pull = fires * (1 - self.alpha)
        rows = {f"head.{name}" for name in objective.network.head.per_class_parameters()}
        for name, weight in objective.network.named_parameters():
            anchor, share = objective.teacher.get_parameter(name), pull
            if name in rows:  # New classes have no teacher to return to.
                share = pull * objective.is_old.view(-1, *[1] * (weight.ndim - 1))
            if anchor is not weight:  # The two share any frozen weights.
                weight.add_((anchor - weight) * share)

    def before_forward(self, objective: Increment, batch: Batch, teacher: Output) -> None:
        if self.early:
            # The extra pass must leave batch norm's statistics alone.
            scratch = {name: value.clone() for name, value in objective.network.named_buffers()}
            preview = functional_call(objective.network, scratch, batch.images)
            _, old = objective.groups(batch.labels)
            self.decision.copy_(self.decide(preview, teacher, batch.labels, old))
            self.interpolate(objective, self.decision[1])

    def terms(self, objective: Increment, seen: Seen) -> Signals:
        if self.early:
            gap, fires = self.decision.clone()
        else:
            gap, fires = self.decide(seen.student, seen.teacher, seen.labels, seen.old)
        return {"confidence_gap": gap, "threshold": self.delta.clone(), "interpolated": fires}

    def before_update(self, objective: Increment, signals: Signals) -> None:
        if not self.early:
            self.interpolate(objective, signals["interpolated"])


class Cwi(Plugin):
    """The interpolation alone, as a plug-in for other methods."""

    Options = CwiSettings
    summary = "SRIL's pull towards the old weights, whenever confidence in old classes falls."

    def add_to_objective(self, task: Task, objective: Increment) -> None:
        objective.additions.append(Interpolation(self.settings, task))
