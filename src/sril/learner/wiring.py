"""Telling the runtime which of a model's stored tensors predict, and how."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sril.learner.model import Model
from sril.learner.state import tensors_of
from sril.networks import classifiers
from sril.networks.portable import portable
from sril.runtime.classifiers import CLASSIFIERS
from sril.runtime.model_folder import Wiring


def wiring_of(model: Model) -> dict[str, Any] | None:
    """A `Wiring` as JSON, or None if only PyTorch can predict as this model does."""
    method, precision = model.method, model.record.precision
    if method.needs_identity or precision == "bfloat16":
        return None
    view = model.view(None)
    classifier = next(iter(view.classifiers.values()))
    kind = type(classifier)
    if kind.__module__ != classifiers.__name__ or kind.__name__ not in CLASSIFIERS:
        return None
    network = portable(view.encoder, precision is None)
    if network is None:
        return None
    stored = {_identity(tensor): name for name, tensor in tensors_of(model).items()}

    def names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
        return {role: stored[_identity(tensor)] for role, tensor in tensors.items()}

    try:
        encoder_tensors, classifier_tensors = names(network.tensors), names(classifier.state_dict())
    except KeyError:  # The method computes them when asked, and does not store them.
        return None
    return Wiring(
        encoder=network.encoder,
        encoder_tensors=encoder_tensors,
        classifier=kind.__name__,
        classifier_tensors=classifier_tensors,
    ).model_dump(mode="json")


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
