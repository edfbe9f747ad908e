"""Regularised least squares through the smaller of a matrix's two Gram matrices."""

from collections.abc import Callable

import torch
from torch import Tensor

_ROWS_AT_ONCE = 2048


def divided(right_side: Tensor, gram: Tensor, penalty: float) -> Tensor:
    """`(gram + penalty I)^-1 right_side`."""
    shifted = gram.clone()
    shifted.diagonal().add_(penalty)
    return torch.cholesky_solve(right_side, torch.linalg.cholesky(shifted))


class Gram:
    """For a matrix `X` that `rows` computes a slice at a time, in memory bounded by its width."""

    def __init__(self, rows: Callable[[slice], Tensor], count: int, width: int) -> None:
        self._rows = rows
        self._slices = [slice(at, at + _ROWS_AT_ONCE) for at in range(0, count, _ROWS_AT_ONCE)]
        self._wide = rows(slice(None)) if count < width else None
        if self._wide is not None:
            self.matrix = self._wide @ self._wide.T
        else:
            self.matrix = rows(slice(0)).new_zeros(width, width)
            for part in map(rows, self._slices):
                self.matrix.addmm_(part.T, part)

    def solve(self, penalty: float, right_side: Tensor) -> Tensor:
        """`(X'X + penalty I)^-1 right_side`."""
        if self._wide is None:
            return divided(right_side, self.matrix, penalty)
        explained = self._wide.T @ divided(self._wide @ right_side, self.matrix, penalty)
        return (right_side - explained) / penalty

    def regress(self, penalty: float, labels: Tensor, classes: int) -> Tensor:
        """The ridge weights, (width, classes), for one-hot targets."""
        if self._wide is not None:
            targets = (labels[:, None] == torch.arange(classes)).to(self.matrix.dtype)
            return self._wide.T @ divided(targets, self.matrix, penalty)
        sums = self.matrix.new_zeros(classes, len(self.matrix))
        for part in self._slices:
            sums.index_add_(0, labels[part], self._rows(part))
        return divided(sums.T, self.matrix, penalty)
