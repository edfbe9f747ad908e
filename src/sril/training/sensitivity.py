"""Gradients taken image by image, so that their signs do not cancel."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from sril import progress
from sril.data.images import ImageSet
from sril.networks.backbone import as_images
from sril.networks.heads import Network
from sril.networks.sharing import snapshot
from sril.training.execution import Execution

Score = Callable[[Tensor, Tensor], Tensor]
"""A scalar from one image's logits and the mask of its true class."""
_GRADIENT_ENTRIES_AT_ONCE = 2**26
_PIXELS_AT_ONCE = 2**16


def mean_sensitivity(
    network: Network,
    names: list[str],
    classes: Tensor,
    images: ImageSet,
    score: Score,
    power: int,
    execution: Execution,
    largest_batch: int,
) -> list[Tensor]:
    """The mean of |d score / d weight| ** power, for each named weight. `classes` are scored."""
    network = snapshot(network, movable=True).eval().requires_grad_(False).to(execution.place)
    weights = {name: network.get_parameter(name).contiguous() for name in names}
    classes = classes.to(execution.place)

    def scored(weights: dict[str, Tensor], pixels: Tensor, label: Tensor) -> Tensor:
        logits = functional_call(network, weights, as_images(pixels[None])).logits
        return score(logits[0, classes], classes == label)

    entries = sum(weight.numel() for weight in weights.values())
    fitting = min(_GRADIENT_ENTRIES_AT_ONCE // entries, _PIXELS_AT_ONCE // images.side**2)
    size = max(min(fitting, largest_batch), 1)
    totals = [torch.zeros_like(weight) for weight in weights.values()]
    with progress.bar("Measuring importance", len(images)) as advance, warnings.catch_warnings():
        # A note to PyTorch's developers, about operators that it loops over.
        warnings.filterwarnings("ignore", "There is a performance drop")
        for start in range(0, len(images), size):
            part = images[start : start + size]
            batch = (torch.from_numpy(a).to(execution.place) for a in (part.read(), part.labels))
            gradients = vmap(grad(scored), (None, 0, 0))(weights, *batch)
            for total, gradient in zip(totals, gradients.values(), strict=True):
                total += gradient.abs().pow(power).sum(0)
            advance(len(part))
    return [total.cpu() / len(images) for total in totals]
