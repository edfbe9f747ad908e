"""Frozen weights, which every copy of a network shares instead of duplicating."""

from copy import deepcopy

from torch import nn

_MARK = "_is_frozen"


def freeze[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Promise that the weights now in `module` never change. Layers added later may train.

    `requires_grad` cannot say this, since a weight that one stage leaves out may train in the next.
    """
    for layer in module.modules():
        setattr(layer, _MARK, True)
    return module.requires_grad_(False)


def frozen_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that `freeze` covers, by their names in `module`."""
    return {
        name: weight
        for prefix, layer in module.named_modules()
        if getattr(layer, _MARK, False)
        for name, weight in layer.named_parameters(prefix, recurse=False)
        if not weight.requires_grad
    }


def snapshot[ModuleT: nn.Module](module: ModuleT, *, movable: bool = False) -> ModuleT:
    """A copy that later training leaves as it is. Frozen weights are shared, not copied.

    A `movable` copy can change its device or precision without taking the original along.
    """
    shared = {
        id(weight): nn.Parameter(weight.detach(), requires_grad=False) if movable else weight
        for weight in frozen_weights(module).values()
    }
    return deepcopy(module, shared)
