"""The tensors that each task has a copy of. The network holds one task's at a time."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from sril.networks.heads import Network
from sril.networks.junctions import JunctionNetwork

_NORMALISATIONS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class TaskLayers(nn.Module):
    """One buffer for each of those tensors, with a row a task."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.names = _own_tensors(network) if isinstance(network, JunctionNetwork) else []
        live = network.state_dict()
        for name in self.names:
            self.register_buffer(_stored(name), live[name].new_zeros(0, *live[name].shape))

    def stacks(self) -> dict[str, Tensor]:
        return {name: self.get_buffer(_stored(name)) for name in self.names}

    def take_from(self, network: Network, index: int) -> None:
        live = network.state_dict()
        for name, stack in self.stacks().items():
            rows = [stack[:index], live[name][None], stack[index + 1 :]]
            setattr(self, _stored(name), torch.cat(rows))

    def put_into(self, network: Network, index: int) -> None:
        live = network.state_dict()
        for name, stack in self.stacks().items():
            live[name].copy_(stack[index])

    def keep_tasks(self, kept: Tensor) -> None:
        for name, stack in self.stacks().items():
            setattr(self, _stored(name), stack[kept])


def _stored(name: str) -> str:
    return name.replace(".", "/")


def _own_tensors(network: JunctionNetwork) -> list[str]:
    owners = {"own": network.own} | {
        name: module
        for name, module in network.backbone.named_modules(prefix="backbone")
        if isinstance(module, _NORMALISATIONS)
    }
    return [f"{owner}.{name}" for owner, module in owners.items() for name in module.state_dict()]
