"""ER: Experience Replay from a reservoir (Chaudhry et al., 2019), as in Mammoth."""

import torch

from sril.methods.rehearsal.replaying import Replaying
from sril.training.objective import Batch, Objective, Signals
from sril.training.task import Task


class JoinedBatches(Objective):
    """The task's batch and the memory's pass through the network as one."""

    def forward(self, batch: Batch) -> Signals:
        (replayed,) = batch.replayed
        logits = self.network(torch.cat([batch.images, replayed.images])).logits
        losses = self.network.head.losses(logits, torch.cat([batch.labels, replayed.labels]))
        new, old = losses.tensor_split([len(batch.labels)])
        counted = len(new) + replayed.weight * len(old)
        return {"loss": (new.sum() + replayed.weight * old.sum()) / counted}


class Er(Replaying):
    summary = "Experience replay: each batch is joined by one from a reservoir."

    def replay_objective(self, task: Task) -> Objective:
        return JoinedBatches(self.network)
