"""Distillation losses as functions of tensors, SRIL's (eq. 2-4 and 7) among them."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from sril.networks.backbone import unit
from sril.networks.heads import ABSENT
from sril.training import ranks

Distance = Literal["norm", "squared_activations", "literal"]
TEMPERATURE = 2
_EMPTY_MAP = 1e-8
_ROUNDING = 1e-6


def soft_cross_entropy(
    student: Tensor, teacher: Tensor, among: Tensor, temperature: float = TEMPERATURE
) -> Tensor:
    """Hinton's distillation of the logits of the classes `among`, without the factor T^2."""
    student, teacher = (z.masked_fill(~among, ABSENT) / temperature for z in (student, teacher))
    return -(teacher.softmax(1) * student.log_softmax(1)).sum(1).mean()


def cosine_distance(student: Tensor, teacher: Tensor) -> Tensor:
    return 1 - (unit(student) * unit(teacher)).sum(1).mean()


def root(squared: Tensor) -> Tensor:
    """The square root, with a gradient of 0 where only rounding keeps it from 0."""
    return torch.where(squared > _ROUNDING, squared.clamp(min=_ROUNDING).sqrt(), 0.0)


def channel_distances(
    student: Tensor, teacher: Tensor, kind: Distance = "norm", floor: float = 0
) -> Tensor:
    """The distance between unit maps: (sample, position, channel) to (sample, channel).

    After a ReLU many maps are nearly empty, and scaling those to length 1 magnifies their noise and
    its gradient. So `floor` times the teacher's mean squared length is added to each map's.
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


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    """Sum (sample, channel) over samples."""
    return (values * weights[:, None]).sum(0)


def agreement_masks(
    classification: Tensor,
    distances: list[Tensor],
    maps: list[Tensor],
    by_position: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Eq. 2-3: 1 for each channel on which distilling does not work against classifying.

    `classification` and `distances` cover the new-class samples only. Only the cosine's sign
    matters, so an inner product serves.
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
    """Eq. 4 and 7, from each layer's per-channel group means. No masks gives SFD."""
    if masks is None:
        layers = [on_new + on_old for on_new, on_old in zip(new, old, strict=True)]
    else:
        layers = [m * n + (1 - m) * o for m, n, o in zip(masks, new, old, strict=True)]
    # Summed as eq. 4 prints it, the term drowns the classification loss; means are the default.
    reduce = torch.sum if kind == "literal" else torch.mean
    return reduce(torch.stack([reduce(layer) for layer in layers]))
