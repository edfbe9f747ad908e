"""Networks that grow by whole backbones, as in DER and FOSTER."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from sril.networks.backbone import Backbone, Features
from sril.networks.heads import LinearHead, Network
from sril.networks.sharing import freeze, snapshot


class Concatenated(Backbone):
    """Its members' embeddings end to end, oldest first. Only the newest trains and gives maps."""

    def __init__(self, members: list[Backbone]) -> None:
        super().__init__(members[-1].spec)
        self.members = nn.ModuleList(members)
        self.width = sum(member.width for member in members)
        self.newest_width = members[-1].width
        self.map_width, self.class_tokens = members[-1].map_width, members[-1].class_tokens
        for member in members[:-1]:
            freeze(member)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.members[:-1].eval()
        return self

    def features(self, normalised: Tensor) -> Features:
        outputs = [member.features(normalised) for member in members_of(self)]
        return Features(
            torch.cat([each.embedding.float() for each in outputs], 1), outputs[-1].maps
        )

    def by_position(self, feature_map: Tensor) -> Tensor:
        return members_of(self)[-1].by_position(feature_map)


def members_of(backbone: Backbone) -> list[Backbone]:
    return list(backbone.members) if isinstance(backbone, Concatenated) else [backbone]  # type: ignore[arg-type]


def expanded(network: Network, classes: int) -> Network:
    """A copy with its newest backbone repeated, and a random head that holds the old one."""
    members = [*map(snapshot, members_of(network.backbone))]
    return on_wider_backbone(network, Concatenated([*members, snapshot(members[-1])]), classes)


@torch.no_grad()
def on_wider_backbone(network: Network, backbone: Backbone, classes: int) -> Network:
    """`backbone`, whose embedding begins with `network`'s, and a random head that holds the old."""
    old = network.head
    head, known = LinearHead(backbone.width), old.classes
    head.reserve(len(old.active))
    head.grow(classes)
    head.weight[:known, : network.backbone.width] = old.get_parameter("weight")[:known]
    head.bias[:known] = old.get_parameter("bias")[:known]
    return Network(backbone, head)


def copies_saved(tensors: Mapping[str, Tensor], name: str) -> int:
    """The length of the list of modules that was saved under `name`."""
    inner = (key.removeprefix(f"{name}.") for key in tensors if key.startswith(f"{name}."))
    return len({key.split(".")[0] for key in inner})


def shaped_like(tensors: Mapping[str, Tensor], name: str, model: Backbone) -> Network:
    """A network of as many copies of `model` as the one that was saved under `name`."""
    members = copies_saved(tensors, f"{name}.backbone.members")
    copies = [snapshot(members_of(model)[-1]) for _ in range(max(members, 1))]
    backbone = Concatenated(copies) if members else copies[0]
    return Network(backbone, LinearHead(backbone.width))
