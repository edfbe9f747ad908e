"""Orthogonal axes for a weight tensor: one rotation for each of its dimensions.

A loss that is steep along a mix of weights looks steep along each of them, so holding weights
one by one holds far more than it needs to. Along the principal axes of the gradients, a few
coordinates take nearly all the importance and the rest stay free.
"""

import torch
from torch import Tensor, nn

_LONGEST_ROTATED = 1024


def as_block(weight: Tensor) -> Tensor:
    """A convolution as (output, kernel position, input); anything else as it is."""
    return weight.permute(0, 2, 3, 1).flatten(1, 2) if weight.ndim == 4 else weight


def like_weight(block: Tensor, weight: Tensor) -> Tensor:
    """The inverse of `as_block`."""
    return block.unflatten(1, weight.shape[2:]).permute(0, 3, 1, 2) if weight.ndim == 4 else block


def _multiplied(block: Tensor, matrices: dict[int, Tensor]) -> Tensor:
    """`block`, multiplied along each listed dimension by that dimension's matrix."""
    shape = block.shape
    for dimension, size in enumerate(shape if matrices else ()):
        block = block.reshape(size, -1).T  # The dimension moves to the end, without a copy.
        if dimension in matrices:
            block = block @ matrices[dimension]
    return block.reshape(shape)


def unfolded(block: Tensor, dimension: int) -> Tensor:
    """The block as a matrix with a row for each index of `dimension`."""
    return block.movedim(dimension, 0).flatten(1)


class Matrices(nn.Module):
    """A square matrix for each of some dimensions."""

    def __init__(self, matrices: dict[int, Tensor]) -> None:
        super().__init__()
        for dimension, matrix in matrices.items():
            self.register_buffer(f"dimension{dimension}", matrix.contiguous())
        self.dimensions = list(matrices)

    def __getitem__(self, dimension: int) -> Tensor:
        return getattr(self, f"dimension{dimension}")

    def items(self) -> list[tuple[int, Tensor]]:
        return [(dimension, self[dimension]) for dimension in self.dimensions]


class Axes(Matrices):
    @classmethod
    def identity(cls, shape: torch.Size, rotatable: bool) -> Axes:
        sizes = shape if rotatable and len(shape) > 1 else ()
        return cls({d: torch.eye(n) for d, n in enumerate(sizes) if 1 < n <= _LONGEST_ROTATED})

    def coordinates(self, block: Tensor) -> Tensor:
        return _multiplied(block, dict(self.items()))

    def block(self, coordinates: Tensor) -> Tensor:
        return _multiplied(coordinates, {d: rotation.T for d, rotation in self.items()})

    def carry(self, omega: Tensor, other: Axes) -> Tensor:
        """`omega`, an importance for each of these axes, as one for each of the `other` axes."""
        return _multiplied(omega, {d: (own.T @ other[d]).square() for d, own in self.items()})

    def rotated(self, omega: Tensor, tasks: int, scatter: Matrices) -> Axes:
        """The principal axes of two things together, with each task weighing the same.

        `omega` is the importance from the earlier `tasks`, and `scatter` the new task's gradients.
        """
        rotations = {}
        for dimension, own in self.items():
            earlier = own * unfolded(omega, dimension).sum(1) @ own.T
            total = tasks * _of_unit_trace(earlier) + _of_unit_trace(scatter[dimension])
            rotations[dimension] = torch.linalg.eigh(total).eigenvectors.float()
        return Axes(rotations)


def _of_unit_trace(matrix: Tensor) -> Tensor:
    return matrix.double() / matrix.double().trace().clamp(min=1e-60)
