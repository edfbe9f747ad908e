"""Regularised least squares through the smaller of a matrix's two Gram matrices."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_ROWS_AT_ONCE = 2048


def ridge_factor(gram: Tensor, penalty: float) -> Tensor:
    """The lower Cholesky factor of `gram + penalty I`."""
    shifted = gram.clone()
    shifted.diagonal().add_(penalty)
    return torch.linalg.cholesky(shifted)


def solve_ridge(right_side: Tensor, gram: Tensor, penalty: float) -> Tensor:
    """`(gram + penalty I)^-1 right_side`."""
    return torch.cholesky_solve(right_side, ridge_factor(gram, penalty))


class Ridge:
    """Regression of one-hot labels on a matrix that `rows` computes a few rows at a time.

    Its memory is bounded by the matrix's width, and leaving rows out costs no second pass.
    """

    def __init__(
        self, rows: Callable[[Tensor], Tensor], labels: Tensor, classes: int, width: int
    ) -> None:
        self._rows, self._labels, self._classes, self._width = rows, labels, classes, width
        everything = torch.arange(len(labels))
        self._wide = rows(everything) if len(labels) < width else None
        if self._wide is None:
            self._gram, self._sums = self._totals(everything)
        else:
            self._gram = self._wide @ self._wide.T

    def without(self, held: np.ndarray) -> Callable[[float], Tensor]:
        """From a penalty to the weights, (width, classes), fitted on the rows not `held`."""
        if (wide := self._wide) is None:
            gram, sums = self._totals(torch.from_numpy(np.flatnonzero(held)))
            gram, sums = gram.neg_().add_(self._gram), self._sums - sums
            return lambda penalty: solve_ridge(sums.T, gram, penalty)
        kept = torch.from_numpy(np.flatnonzero(~held))
        gram, targets = self._gram[kept[:, None], kept], F.one_hot(self._labels, self._classes)

        def weights(penalty: float) -> Tensor:
            shares = torch.zeros(targets.shape, dtype=wide.dtype)
            shares[kept] = solve_ridge(targets[kept].to(wide.dtype), gram, penalty)
            return wide.T @ shares

        return weights

    def _totals(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The Gram matrix of the `chosen` rows, and their sum in each class."""
        gram = torch.zeros(self._width, self._width, dtype=torch.float64)
        sums = gram.new_zeros(self._classes, self._width)
        for part in chosen.split(_ROWS_AT_ONCE):
            rows = self._rows(part)
            gram.addmm_(rows.T, rows)
            sums.index_add_(0, self._labels[part], rows)
        return gram, sums
