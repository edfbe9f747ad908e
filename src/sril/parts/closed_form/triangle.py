"""A symmetric matrix stored as its lower triangle, row by row, which takes half the bytes."""

import math

import numpy as np
import torch
from torch import Tensor


def packed(symmetric: Tensor) -> Tensor:
    return torch.from_numpy(symmetric.numpy()[np.tri(len(symmetric), dtype=bool)])


def packed_gram(rows: Tensor) -> Tensor:
    """`packed(rows.T @ rows)`, without working out the other triangle."""
    from scipy.linalg import blas, lapack

    # LAPACK packs the upper triangle column by column, which is the same order.
    return torch.from_numpy(lapack.strttp(blas.ssyrk(1, rows.numpy().T))[0])


def unpacked(triangle: Tensor) -> Tensor:
    width = math.isqrt(2 * len(triangle))
    symmetric, lower = np.empty((width, width), np.float32), np.tri(width, dtype=bool)
    symmetric[lower] = symmetric.T[lower] = triangle.numpy()
    return torch.from_numpy(symmetric)
