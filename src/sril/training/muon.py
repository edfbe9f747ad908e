"""Muon (Jordan et al., 2024) for convolutions: each step has all its singular values alike."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_ROUNDS = 5
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)


def _to_unit_norm(matrices: Tensor) -> Tensor:
    return matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz on a stack: singular vectors stay, and singular values come near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _POLYNOMIAL
    matrices = _to_unit_norm(matrices)
    for _ in range(_ROUNDS):
        gram = matrices @ matrices.mT
        odd_terms = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, odd_terms, matrices, beta=linear)
    return matrices


def update(filters: Iterable[tuple[Tensor, Tensor, Tensor]]) -> None:
    """Move each (weight, direction, share) by that share of its length, which stays the same.

    Batch norm makes the length irrelevant, so holding it takes the place of weight decay.
    """
    by_shape = defaultdict(list)
    for weight, direction, share in filters:
        by_shape[weight.shape].append((weight, direction, share))
    for shape, group in by_shape.items():
        weights, directions, shares = zip(*group, strict=True)
        before = torch.stack(weights).flatten(2)
        steps = _to_unit_norm(orthogonalised(torch.stack(directions).flatten(2)))
        moved = _to_unit_norm(before) - torch.stack(shares).view(-1, 1, 1) * steps
        after = _to_unit_norm(moved) * torch.linalg.matrix_norm(before, keepdim=True)
        for weight, value in zip(weights, after.reshape(-1, *shape), strict=True):
            weight.copy_(value)
