"""MEMO's backbone: a ResNet's early stages, and several copies of its last one."""

from typing import Self

import torch
from torch import Tensor, nn

from sril.errors import SrilError
from sril.networks.backbone import Backbone, BackboneSpec, Features
from sril.networks.sharing import freeze, snapshot


def _outputs(parts: nn.Module, x: Tensor) -> list[Tensor]:
    return [x := part(x) for part in parts.children()]


class Branched(Backbone):
    """Its branches' embeddings end to end, oldest first. The trunk and the newest branch train."""

    def __init__(
        self, spec: BackboneSpec, trunk: nn.Module, branches: list[nn.Module], branch_width: int
    ) -> None:
        super().__init__(spec)
        self.trunk, self.branches = trunk, nn.ModuleList(branches)
        self.width = branch_width * len(branches)
        self.newest_width = self.map_width = branch_width
        for branch in branches[:-1]:
            freeze(branch)

    @classmethod
    @torch.no_grad()
    def of(cls, resnet: Backbone) -> Branched:
        """With one branch: the parts of `resnet` whose maps are as wide as its last."""
        parts, spec = nn.Sequential(*resnet.residual_stages()).eval(), resnet.spec
        if not parts:
            raise SrilError(f"memo needs a ResNet backbone, and {spec.architecture} is none")
        maps = _outputs(parts, torch.zeros(1, 3, spec.image_size, spec.image_size))
        shared = [each.shape[1] for each in maps].index(resnet.map_width)
        return cls(spec, parts[:shared], [parts[shared:]], resnet.map_width)

    def with_branches(self, count: int) -> Branched:
        """A copy with that many. Its newest branch, and any added, start as this one's newest."""
        sources = [*self.branches, *[self.branches[-1]] * count][: count - 1]
        branches = [snapshot(branch) for branch in (*sources, self.branches[-1])]
        return Branched(self.spec, snapshot(self.trunk), branches, self.map_width)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.branches[:-1].eval()
        return self

    def features(self, normalised: Tensor) -> Features:
        shared = _outputs(self.trunk, normalised)
        own = [_outputs(branch, shared[-1]) for branch in self.branches]
        pooled = [self.by_position(maps[-1]).float().mean(1) for maps in own]
        return Features(torch.cat(pooled, 1), [*shared, *own[-1]])
