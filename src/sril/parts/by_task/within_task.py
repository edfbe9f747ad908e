"""Classifying within a task."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sril.networks.heads import ABSENT, Network
from sril.training.objective import Batch, Objective, Signals


class WithinTask(Objective):
    """Cross-entropy among the classes of each sample's own task."""

    task_of_row: Tensor
    trained_rows: Tensor

    def __init__(self, network: Network, task_of_class: Tensor, trained_task: int | None) -> None:
        """Only `trained_task`'s rows of the head move; with None, every task's."""
        super().__init__(network)
        padding = len(network.head.active) - len(task_of_class)
        rows = F.pad(task_of_class, (0, padding), value=-1)
        self.register_buffer("task_of_row", rows)
        trained = rows >= 0 if trained_task is None else rows == trained_task
        self.register_buffer("trained_rows", trained.float())

    def forward(self, batch: Batch) -> Signals:
        return {"loss": self.losses(self.network(batch.images).logits, batch.labels).mean()}

    def within_task(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.masked_fill(self.task_of_row != self.task_of_row[labels][:, None], ABSENT)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.within_task(logits, labels), labels, reduction="none")

    def update_scales(self) -> dict[str, Tensor]:
        rows = self.trained_rows
        return {"network.head.weight": rows[:, None], "network.head.bias": rows}


class BesideClassMeans(WithinTask):
    """Adds a few photos to a known task without losing the classes that they leave out.

    Each known class is stood in for by its mean embedding plus the scatter of the batch, as in
    FeTrIL (Petit et al., 2023). All classes weigh alike.
    """

    known: Tensor
    known_means: Tensor
    known_weights: Tensor
    arrived_means: Tensor
    arrived_weights: Tensor

    def __init__(
        self,
        network: Network,
        task_of_class: Tensor,
        index: int,
        before: tuple[Tensor, Tensor],
        arrived: tuple[Tensor, Tensor],
    ) -> None:
        """`before` and `arrived` are each class's mean embedding and its count of photos."""
        super().__init__(network, task_of_class, index)
        (means, counts), (arrived_means, arrived_counts) = before, arrived
        members = task_of_class == index
        share = 1 / ((counts + arrived_counts).clamp(min=1) * members.sum())
        known = (members & (counts > 0)).nonzero()[:, 0]
        self.register_buffer("known", known)
        self.register_buffer("known_means", means[known])
        self.register_buffer("known_weights", (counts * share)[known])
        self.register_buffer("arrived_means", arrived_means)
        self.register_buffer("arrived_weights", share * arrived_counts.sum())

    def forward(self, batch: Batch) -> Signals:
        logits, embeddings, _ = self.network(batch.images)
        real = (self.losses(logits, batch.labels) * self.arrived_weights[batch.labels]).mean()
        scatter = embeddings - self.arrived_means[batch.labels]
        borrowed = torch.arange(len(self.known), device=scatter.device) % len(scatter)
        stand_ins = self.network.head(self.known_means + scatter[borrowed]).float()
        return {"loss": real + (self.losses(stand_ins, self.known) * self.known_weights).sum()}
