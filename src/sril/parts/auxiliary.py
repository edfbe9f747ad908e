"""The objective of a network that has grown by a backbone."""

from torch import Tensor
from torch.nn import functional as F

from sril.networks.expansion import members_of
from sril.networks.heads import LinearHead, Network, Output
from sril.training.objective import Batch, Objective, Signals


class WithAuxiliaryHead(Objective):
    """A second head, which reads the newest backbone alone, makes that one learn for itself."""

    targets: Tensor

    def __init__(self, network: Network, targets: Tensor) -> None:
        """`targets` gives, for each class, the auxiliary head's label."""
        super().__init__(network)
        self.newest_width = members_of(network.backbone)[-1].width
        self.auxiliary = LinearHead(self.newest_width)
        self.auxiliary.grow(int(targets.max()) + 1)
        self.register_buffer(
            "targets", F.pad(targets, (0, len(network.head.active) - len(targets)))
        )

    def auxiliary_loss(self, output: Output, labels: Tensor) -> Tensor:
        logits = self.auxiliary(output.embedding[:, -self.newest_width :])
        return F.cross_entropy(logits.float(), self.targets[labels])

    def forward(self, batch: Batch) -> Signals:
        output = self.network(batch.images)
        auxiliary = self.auxiliary_loss(output, batch.labels)
        return {
            "loss": F.cross_entropy(output.logits, batch.labels) + auxiliary,
            "auxiliary": auxiliary,
        }
