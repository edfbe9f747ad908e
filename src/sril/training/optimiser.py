"""The update rules, written over lists of tensors so that a whole step can be traced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

import torch
from torch import Tensor, nn

Algorithm = Literal["sgd", "adamw"]
_ADAM_BETA2 = 0.999
_ADAM_EPSILON = 1e-8
_WEIGHT_SIZE_AT_FULL_LR = 0.25


@dataclass(frozen=True)
class ParameterGroup:
    """A rate and a weight decay for the parameters whose names match `pattern`."""

    pattern: str
    """A shell pattern over names in the objective, such as `network.backbone.*` or `*.bias`."""
    lr_scale: float = 1.0
    weight_decay: float | None = None
    """None takes the optimiser's."""


@dataclass(frozen=True)
class Optimiser:
    """PyTorch's SGD with momentum, or its AdamW, on gradients clamped entry by entry."""

    algorithm: Algorithm = "sgd"
    momentum: float = 0.9
    """For AdamW, its first beta."""
    weight_decay: float = 5e-4
    clamp: float = 5.0
    groups: tuple[ParameterGroup, ...] = ()
    """A parameter belongs to the first group that matches it."""
    muon: float = 0.0
    """If set, Muon trains convolutions: a step is this times the rate times the weight's norm."""

    def rate_and_decay(self, name: str) -> tuple[float, float]:
        """The factor on the learning rate, and the weight decay, of the parameter `name`."""
        matching = (group for group in self.groups if fnmatchcase(name, group.pattern))
        group = next(matching, ParameterGroup("*"))
        decay = self.weight_decay if group.weight_decay is None else group.weight_decay
        return group.lr_scale, decay


def sgd_directions(
    gradients: list[Tensor], momenta: list[Tensor], momentum: float
) -> Sequence[Tensor]:
    """Update `momenta` in place, and return them. `gradients` include the weight decay."""
    torch._foreach_mul_(momenta, momentum)
    torch._foreach_add_(momenta, gradients)
    return momenta


def adam_directions(
    gradients: list[Tensor],
    momenta: list[Tensor],
    squares: list[Tensor],
    beta1: float,
    step: Tensor,
) -> Sequence[Tensor]:
    """Update both running moments in place, and return their bias-corrected ratio."""
    torch._foreach_lerp_(momenta, gradients, 1 - beta1)
    torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - _ADAM_BETA2)
    sizes = torch._foreach_sqrt(torch._foreach_div(squares, 1 - _ADAM_BETA2**step))
    torch._foreach_add_(sizes, _ADAM_EPSILON)
    return torch._foreach_div(torch._foreach_div(momenta, 1 - beta1**step), sizes)


def descend(weights: list[Tensor], directions: Sequence[Tensor], rate: Tensor) -> None:
    """`weight -= rate * direction`, for each weight. `rate` is a scalar, or broadcasts."""
    if rate.is_cuda and not rate.ndim:
        # CUDA fuses `addcmul` only among tensors of one shape, and would launch a kernel for each.
        torch._foreach_sub_(weights, torch._foreach_mul(list(directions), rate))
    else:
        torch._foreach_addcmul_(weights, list(directions), [rate] * len(weights), value=-1)


def suitable_lr_scale(backbone: nn.Module) -> float:
    """A factor on SGD's rate that moves any checkpoint's weights by a like share of their size.

    Under normalisation, SGD's relative step goes as 1 / size^2, and sizes differ 16-fold between
    checkpoints. A power of two stays the same from task to task, so nothing recompiles.
    """
    sizes = [w.detach().square().mean().sqrt() for w in backbone.parameters() if w.ndim > 1]
    ratio = float(torch.stack(sizes).median()) / _WEIGHT_SIZE_AT_FULL_LR
    return min(2.0 ** round(2 * math.log2(ratio)), 1.0)
