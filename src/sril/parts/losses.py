"""Distillation losses, as functions of the student's and the teacher's tensors."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from sril.networks.backbone import unit
from sril.networks.heads import ABSENT
from sril.training import ranks

Distance = Literal["norm", "squared_activations", "literal"]
TEMPERATURE = 2
_EMPTY_MAP = 1e-8
_ROUNDING = 1e-6


def cross_entropy_among(logits: Tensor, labels: Tensor, among: Tensor) -> Tensor:
    """(batch,): each sample's loss when only the classes in the mask `among` compete."""
    return F.cross_entropy(logits.masked_fill(~among, ABSENT), labels, reduction="none")


def soft_cross_entropy(
    student: Tensor, teacher: Tensor, among: Tensor, temperature: float = TEMPERATURE
) -> Tensor:
    """Hinton's distillation, without the factor T^2, as a mean over the batch.

    The logits are (batch, capacity), and the mask `among`, (capacity,), picks the classes.
    """
    student, teacher = (z.masked_fill(~among, ABSENT) / temperature for z in (student, teacher))
    return -(teacher.softmax(1) * student.log_softmax(1)).sum(1).mean()


def logit_mse(student: Tensor, teacher: Tensor, among: Tensor) -> Tensor:
    """The mean squared difference of two (batch, capacity) logits, over the classes `among`.

    That mask is (capacity,), or (batch, capacity) to give each sample classes of its own.
    """
    squares = (student - teacher).masked_fill(~among, 0).square()
    return (squares.sum(1) / among.sum(-1).clamp(min=1)).mean()


def cosine_distance(student: Tensor, teacher: Tensor) -> Tensor:
    """One minus the mean cosine between the rows of two (batch, width) embeddings."""
    return 1 - (unit(student) * unit(teacher)).sum(1).mean()


def root(squared: Tensor) -> Tensor:
    """The square root, with a gradient of 0 where only rounding keeps it from 0."""
    return torch.where(squared > _ROUNDING, squared.clamp(min=_ROUNDING).sqrt(), 0.0)


def channel_distances(
    student: Tensor, teacher: Tensor, kind: Distance = "norm", floor: float = 0
) -> Tensor:
    """The distance between unit maps: (batch, position, channel) to (batch, channel).

    `norm` is the Euclidean distance, `literal` its square, and `squared_activations` squares the
    maps first. After a ReLU many maps are nearly empty, and scaling those to length 1 magnifies
    their noise. So `floor` times the teacher's mean squared length is added to each map's.
    """
    student, teacher = student.float(), teacher.float()
    if kind == "squared_activations":
        student, teacher = student.square(), teacher.square()
    # Three sums give the distance in one pass over the maps, without building the unit maps.
    own, other = student.square().sum(1), teacher.square().sum(1)
    least = _EMPTY_MAP + floor * ranks.mean(other.mean()) if floor else _EMPTY_MAP
    own_scale, other_scale = (own + least).rsqrt(), (other + least).rsqrt()
    cosine = (student * teacher).sum(1) * own_scale * other_scale
    squared = own * own_scale.square() + other * other_scale.square() - 2 * cosine
    return squared if kind == "literal" else root(squared)
