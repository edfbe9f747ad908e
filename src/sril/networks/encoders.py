"""From a backbone's outputs to the one vector that a classifier reads."""

from torch import Tensor, nn

from sril.networks.backbone import Backbone


class FinalEmbedding(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images).embedding
