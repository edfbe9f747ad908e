"""The closed-form classifiers of `networks/classifiers.py` in NumPy. A test holds them together.

Each takes embeddings, (batch, width), and its tensors by name. It returns a logit for each class,
and a familiarity.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray as Array

Scores = tuple[Array, Array]


def discriminant(
    embedding: Array,
    *,
    means: Array,
    weights: Array,
    biases: Array,
    axes: Array,
    typical: Array,
    powers: Array,
) -> Scores:
    logits = _product(embedding, weights.T) + biases
    best = np.argsort(-logits, kind="stable")[:, :2]
    mean = means[best[:, 0]]
    offset, gap = embedding - mean, means[best[:, -1]] - mean
    along_axes, to_rival = (
        np.square(_product(each, axes)).sum(1) + axes.shape[1] for each in (offset, gap)
    )
    plain = np.square(offset).sum(1)
    distance = np.sqrt(along_axes) * plain ** powers[0] / to_rival ** powers[1]
    return logits, -distance / typical[best[:, 0]]


def nearest_mean(embedding: Array, *, prototypes: Array) -> Scores:
    logits = _product(embedding / np.linalg.norm(embedding, axis=1, keepdims=True), prototypes.T)
    return logits, logits.max(1)


def random_ridge(embedding: Array, *, projection: Array, weights: Array) -> Scores:
    logits = _product(np.maximum(_product(embedding, projection), 0), weights)
    return logits, logits.max(1)


def _product(rows: Array, matrix: Array) -> Array:
    """Not `@`, whose BLAS threads would spin on the cores that other photos are using."""
    return np.einsum("ij,jk->ik", rows, matrix)


CLASSIFIERS: dict[str, Callable[..., Scores]] = {
    "Discriminant": discriminant,
    "NearestMean": nearest_mean,
    "RandomRidge": random_ridge,
}
"""By the name of the PyTorch class."""
