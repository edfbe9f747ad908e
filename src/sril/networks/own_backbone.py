"""A user's own network as a backbone, built by a function that they hand over."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn

from sril.code_identity import objects_digest
from sril.errors import SrilError, first_line
from sril.networks.backbone import MAPS, Backbone, BackboneSpec, Features

MakeNetwork = Callable[[], nn.Module]
_PREFIX = "own:"
_MAKERS: dict[str, MakeNetwork] = {}


def is_own(name: str) -> bool:
    return name.startswith(_PREFIX)


def register_network(make: MakeNetwork, name: str | None = None) -> str:
    """Returns the backbone's name, which by default changes with the code that `make` uses."""
    if isinstance(make, nn.Module) or not callable(make):
        raise SrilError("backbone takes a function that builds the network, not the network itself")
    if name is not None and not is_own(name):
        raise SrilError(f"this model's backbone is {name}, which sril builds; leave backbone out")
    name = name or f"{_PREFIX}{getattr(make, '__name__', 'network')}-{objects_digest([make])[:12]}"
    _MAKERS[name] = make
    return name


class OwnBackbone(Backbone):
    """The network returns embeddings, a feature map, or a list of maps. The last is averaged."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec)
        if spec.architecture not in _MAKERS:
            raise SrilError(
                f"the backbone {spec.architecture} comes from a function of yours; "
                "give it in Python, as in sril.load(folder, backbone=make_network)"
            )
        network = _MAKERS[spec.architecture]()
        if not isinstance(network, nn.Module):
            raise SrilError(f"the backbone function gave {type(network).__name__}, not a module")
        self.network = deepcopy(network)  # The function may hand out one object every time.
        shape = 2, 3, spec.image_size, spec.image_size
        try:
            with torch.no_grad():
                self.width = self.map_width = self.eval().features(torch.zeros(shape))[0].shape[1]
        except RuntimeError as error:
            raise SrilError(f"the backbone fails on a batch {shape}: {first_line(error)}") from None

    def features(self, normalised: Tensor) -> Features:
        output = self.network(normalised)
        outputs = output if isinstance(output, list | tuple) else [output]
        if not outputs or not all(isinstance(o, Tensor) and o.ndim in (2, 4) for o in outputs):
            raise SrilError(
                "the backbone must return (batch, width), (batch, channels, height, width), "
                "or a list of those"
            )
        maps = [each if each.ndim == 4 else each[:, :, None, None] for each in outputs[-MAPS:]]
        return Features(maps[-1].mean((2, 3)), maps)
