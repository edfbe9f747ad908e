"""Classifiers over embeddings: what predicts, is evaluated and is exported."""

import math
from itertools import zip_longest

import torch
from torch import Tensor, nn

from sril.networks.backbone import unit
from sril.networks.heads import Head

ROWS_AT_ONCE = 1024
_CLASSES_AT_ONCE = 32


class Classifier(nn.Module):
    rough_temperature: float = 1.0
    """What divides the logits while there are too few photos to calibrate on."""
    most_doubt: float = math.inf
    """The highest temperature that calibration sets without mistakes to call for it. A few easy
    photos would otherwise set it so high that ordinary new ones got low scores."""

    def forward(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """A logit for each class, and a familiarity that is low for things never taught."""
        logits = self.logits(embedding)
        return logits, logits.amax(1)

    def logits(self, embedding: Tensor) -> Tensor:
        raise NotImplementedError

    def labels(self, embeddings: Tensor, among: Tensor | None = None) -> Tensor:
        """The best class for each row, of all or of those listed in `among`."""
        chunks = map(self.logits, embeddings.split(ROWS_AT_ONCE))
        if among is None:
            return torch.cat([logits.argmax(1) for logits in chunks])
        return torch.cat([among[logits[:, among].argmax(1)] for logits in chunks])


class TrainedHead(Classifier):
    """A network's own head, without its padding."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head
        self.classes = head.classes

    def logits(self, embedding: Tensor) -> Tensor:
        return self.head.logits(embedding)[:, : self.classes]


class Linear(Classifier):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(t.detach(), False) for t in (weight, bias))

    def logits(self, embedding: Tensor) -> Tensor:
        return embedding @ self.weight.T + self.bias


class OnColumns(Classifier):
    """A classifier that reads part of each embedding."""

    def __init__(self, classifier: Classifier, columns: slice) -> None:
        super().__init__()
        self.classifier = classifier
        self.columns = columns
        self.rough_temperature = classifier.rough_temperature
        self.most_doubt = classifier.most_doubt

    def forward(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        return self.classifier(embedding[:, self.columns])

    def logits(self, embedding: Tensor) -> Tensor:
        return self.classifier.logits(embedding[:, self.columns])


class Sum(Classifier):
    """One classifier's logits, plus a share of another's."""

    rough_temperature = 0.5

    def __init__(self, first: Classifier, second: Classifier, share: float) -> None:
        super().__init__()
        self.first, self.second, self.share = first, second, share

    def logits(self, embedding: Tensor) -> Tensor:
        return self.first.logits(embedding) + self.share * self.second.logits(embedding)


class _Fitted(Classifier):
    """Fitted in closed form. Without tensors it is empty, for saved ones to be put into."""

    def __init__(self, **tensors: Tensor | None) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, torch.zeros(0) if tensor is None else tensor.contiguous())


class NearestMean(_Fitted):
    """The cosine to each class's mean."""

    rough_temperature = 0.05
    prototypes: Tensor

    def __init__(self, means: Tensor | None = None) -> None:
        super().__init__(prototypes=None if means is None else unit(means))

    def logits(self, embedding: Tensor) -> Tensor:
        return unit(embedding) @ self.prototypes.T


class Discriminant(_Fitted):
    """Linear logits, and a familiarity that falls with the distance from the chosen class."""

    rough_temperature = 0.1
    most_doubt = 0.04
    means: Tensor
    """(classes, width)"""
    weights: Tensor
    biases: Tensor
    axes: Tensor
    """(width, axes): the directions that separate classes, in units of within-class spread."""
    typical: Tensor
    """(classes,): how far a new photo tends to lie, in proportion. Small classes have more room."""
    powers: Tensor
    """The exponents on the squared plain distance, and on the squared gap to the runner-up."""

    def __init__(self, *tensors: Tensor) -> None:
        """Takes the six tensors in the order above, or none."""
        names = ("means", "weights", "biases", "axes", "typical", "powers")
        super().__init__(**dict(zip_longest(names, tensors)))

    def forward(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """The distance from the chosen class's mean is measured two ways.

        Along the axes it exposes a look-alike, the more so where the runner-up's mean is close.
        With few classes there are few axes, and only the plain distance exposes something
        altogether different.
        """
        logits, floor = self.logits(embedding), self.axes.shape[1]
        best = logits.topk(min(2, len(self.means))).indices
        mean = self.means[best[:, 0]]
        offset, gap = embedding - mean, self.means[best[:, -1]] - mean
        along_axes, to_rival = (
            (each @ self.axes).square().sum(1) + floor for each in (offset, gap)
        )
        plain = offset.square().sum(1)
        distance = along_axes.sqrt() * plain ** self.powers[0] / to_rival ** self.powers[1]
        return logits, -distance / self.typical[best[:, 0]]

    def logits(self, embedding: Tensor) -> Tensor:
        return embedding @ self.weights.T + self.biases


class RandomRidge(_Fitted):
    """A linear map of random ReLU features."""

    rough_temperature = 0.1
    projection: Tensor
    weights: Tensor

    def __init__(self, projection: Tensor | None = None, weights: Tensor | None = None) -> None:
        super().__init__(projection=projection, weights=weights)

    def logits(self, embedding: Tensor) -> Tensor:
        return (embedding @ self.projection).relu() @ self.weights


class Mahalanobis(_Fitted):
    """Minus the squared distance to each class's mean, under that class's own covariance.

    With `x` the offset from the mean, the distance is `sum(precisions * x^2) - |axes @ x|^2`.
    """

    rough_temperature = 0.05
    means: Tensor
    """(classes, width)"""
    precisions: Tensor
    """(classes, width)"""
    axes: Tensor
    """(classes, axes, width). A class with fewer axes is padded with zeros."""

    def __init__(self, *tensors: Tensor) -> None:
        """Takes the three tensors in the order above, or none."""
        super().__init__(**dict(zip_longest(("means", "precisions", "axes"), tensors)))

    def logits(self, embedding: Tensor) -> Tensor:
        weighted = self.precisions * self.means
        plain = embedding.square() @ self.precisions.T - 2 * embedding @ weighted.T
        explained = []
        for start in range(0, len(self.means), _CLASSES_AT_ONCE):
            axes, means = (t[start : start + _CLASSES_AT_ONCE] for t in (self.axes, self.means))
            along = (embedding @ axes.flatten(0, 1).T).unflatten(1, axes.shape[:2])
            explained.append((along - (axes @ means[..., None])[..., 0]).square().sum(2))
        return torch.cat(explained, 1) - plain - (weighted * self.means).sum(1)


class Quadratic(_Fitted):
    """The log-likelihood of the embedding's direction under each class's own Gaussian."""

    whitenings: Tensor
    """(classes, width, width): the inverse of each covariance's Cholesky factor."""
    centres: Tensor
    """(classes, width): each mean, whitened."""
    biases: Tensor

    def __init__(self, means: Tensor, covariances: Tensor) -> None:
        whitenings = torch.linalg.cholesky(covariances).inverse()
        super().__init__(
            whitenings=whitenings,
            centres=(whitenings @ means[..., None])[..., 0],
            biases=whitenings.diagonal(dim1=1, dim2=2).log().sum(1),
        )

    def logits(self, embedding: Tensor) -> Tensor:
        whitened = unit(embedding) @ self.whitenings.flatten(0, 1).T
        offsets = whitened.unflatten(1, self.centres.shape) - self.centres
        return self.biases - offsets.square().sum(2) / 2
