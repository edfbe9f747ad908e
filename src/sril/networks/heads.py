"""Trainable heads. Their rows are padded to a capacity, so a new task keeps every shape."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sril.networks.backbone import Backbone, Features, unit

_FIRST_CAPACITY = 128
ABSENT = -1e4
"""The logit of a row that is no class: its softmax is exactly 0, and sums with it stay finite."""


class Head(nn.Module):
    """Maps embeddings to `capacity` logits. Parameters with any axes have one row a class."""

    active: Tensor
    """(capacity,): True for the rows that are classes."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("active", torch.zeros(0, dtype=torch.bool))

    @property
    def classes(self) -> int:
        return int(self.active.sum())

    def forward(self, embedding: Tensor) -> Tensor:
        return self.logits(embedding).masked_fill(~self.active, ABSENT)

    def logits(self, embedding: Tensor) -> Tensor:
        raise NotImplementedError

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The classification loss of each sample."""
        return F.cross_entropy(logits, labels, reduction="none")

    def per_class_parameters(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if value.ndim}

    def reserve(self, classes: int) -> None:
        """Make room for `classes` without activating any."""
        capacity = max(len(self.active), _FIRST_CAPACITY)
        while capacity < classes:
            capacity *= 2
        self._keep_rows(torch.arange(self.classes), capacity)

    @torch.no_grad()
    def grow(self, classes: int) -> None:
        """Add randomly initialised classes until there are `classes`."""
        known = self.classes
        self.reserve(classes)
        self.active[:classes] = True
        weight = self.get_parameter("weight")
        weight[known:classes].normal_(std=weight.shape[-1] ** -0.5)

    def keep_classes(self, kept: Tensor) -> None:
        self._keep_rows(kept, len(self.active))

    def _keep_rows(self, kept: Tensor, capacity: int) -> None:
        for name, parameter in self.per_class_parameters().items():
            rows = parameter.new_zeros(capacity, *parameter.shape[1:])
            rows[: len(kept)] = parameter.detach()[kept]
            setattr(self, name, nn.Parameter(rows, parameter.requires_grad))
        self.active = torch.arange(capacity) < len(kept)


class LinearHead(Head):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(0, width))
        self.bias = nn.Parameter(torch.zeros(0))

    def logits(self, embedding: Tensor) -> Tensor:
        return F.linear(embedding, self.weight, self.bias)


class PresizedHead(LinearHead):
    """Has rows for `planned` classes from the start, which may train before their classes come."""

    started: Tensor
    """How many rows have been given their random start."""

    def __init__(self, width: int, planned: int) -> None:
        super().__init__(width)
        self.planned = planned
        self.register_buffer("started", torch.tensor(0))

    def with_classes_to_come(self, embedding: Tensor) -> Tensor:
        """(batch, capacity): as calling the head, with the planned classes' logits unmasked."""
        with torch.autocast(embedding.device.type, enabled=False):
            logits = self.logits(embedding)
        rows = torch.arange(logits.shape[1], device=logits.device)
        return logits.masked_fill(rows >= self.started, ABSENT)

    def grow(self, classes: int) -> None:
        self.active[: int(self.started)] = True  # Growing keeps only the active rows.
        super().grow(max(classes, self.planned))
        self.started = self.active.sum()
        self.active[classes:] = False

    def keep_classes(self, kept: Tensor) -> None:
        super().keep_classes(kept)
        self.started = self.active.sum()


class SigmoidHead(LinearHead):
    """iCaRL's: a binary cross-entropy for each class."""

    def __init__(self, width: int, averaged: bool = True) -> None:
        super().__init__(width)
        self.averaged = averaged

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.losses_against(logits, one_hot(labels, logits).float())

    def losses_against(self, logits: Tensor, targets: Tensor) -> Tensor:
        summed = (F.softplus(logits) - logits * targets).masked_fill(~self.active, 0).sum(1)
        return summed / self.active.sum() if self.averaged else summed


class CosineHead(Head):
    """LUCIR's: a learned scale times the cosine to each class's weights."""

    def __init__(self, width: int, scale: float = 1, learn_scale: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(0, width))
        self.scale = nn.Parameter(torch.tensor(float(scale)), requires_grad=learn_scale)

    def cosines(self, embedding: Tensor) -> Tensor:
        return F.linear(unit(embedding), unit(self.weight))

    def logits(self, embedding: Tensor) -> Tensor:
        return self.scale * self.cosines(embedding)


class LocalSimilarityHead(Head):
    """PODNet's local similarity classifier, eq. 8 of SRIL: several proxies a class."""

    def __init__(
        self,
        width: int,
        proxies: int,
        radius: float = 1,
        scale: float = 1,
        learn_scale: bool = True,
        margin: float | None = None,
    ) -> None:
        """`margin` selects eq. 9 as printed in place of the loss in PODNet's code."""
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(0, proxies, width))
        self.scale = nn.Parameter(torch.tensor(float(scale)), requires_grad=learn_scale)
        self.radius = radius
        self.margin = margin

    def logits(self, embedding: Tensor) -> Tensor:
        cosines = F.linear(unit(embedding), unit(self.weight).flatten(0, 1))
        similarity = self.radius**2 * (2 * cosines.unflatten(1, self.weight.shape[:2]) - 2)
        return self.scale * (similarity.softmax(-1) * similarity).sum(-1)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.margin is None:
            return released_lsc_losses(logits, labels)
        return printed_lsc_losses(logits, labels, self.scale * self.margin)


def one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    """Unlike `F.one_hot`, this reads no label back from the device."""
    return labels[:, None] == torch.arange(logits.shape[1], device=labels.device)


def _true_and_rivals(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    is_true = one_hot(labels, logits)
    return (logits * is_true).sum(1), logits.masked_fill(is_true, ABSENT)


def released_lsc_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """What PODNet's code computes: no margin, no hinge, the true class a constant 1 below."""
    true, rivals = _true_and_rivals(logits - logits.amax(1, keepdim=True), labels)
    return rivals.exp().sum(1).log1p() - true


def printed_lsc_losses(logits: Tensor, labels: Tensor, margin: Tensor | float) -> Tensor:
    """Eq. 9 of SRIL as printed."""
    true, rivals = _true_and_rivals(logits, labels)
    return (rivals.logsumexp(1) - true + margin).relu()


class Output(NamedTuple):
    logits: Tensor
    """(batch, capacity), in float32. Columns past the last class hold `ABSENT`, -10000."""
    embedding: Tensor
    """(batch, width), in float32: what the head reads."""
    maps: list[Tensor]
    """Some layers' outputs. `Backbone.by_position` views one as (batch, position, channel)."""


class Network(nn.Module):
    """A backbone with a head, which always runs in float32."""

    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def features(self, images: Tensor) -> Features:
        return self.backbone(images)

    def forward(self, images: Tensor) -> Output:
        return self.classify(self.features(images))

    def classify(self, features: Features) -> Output:
        embedding, maps = features.embedding.float(), features.maps
        with torch.autocast(embedding.device.type, enabled=False):
            return Output(self.head(embedding), embedding, maps)
