"""The objective of a network that has grown by a backbone."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sril.networks.branching import Branched
from sril.networks.expansion import Concatenated
from sril.networks.heads import LinearHead, Network, Output
from sril.training.objective import Batch, Objective, Signals
from sril.training.task import Task


def auxiliary_targets(task: Task) -> Tensor:
    """(classes,): the auxiliary head's labels: 0 for every old class, and one for each new."""
    targets, taught = torch.zeros(task.classes, dtype=torch.int64), task.taught_classes
    targets[taught] = torch.arange(1, len(taught) + 1)
    return targets


class WithAuxiliaryHead(Objective):
    """A second head, which reads the newest backbone alone, makes that one learn for itself."""

    targets: Tensor

    def __init__(self, network: Network, targets: Tensor) -> None:
        """`targets` gives, for each class, the auxiliary head's label."""
        super().__init__(network)
        assert isinstance(network.backbone, Concatenated | Branched)
        self.newest_width = network.backbone.newest_width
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
