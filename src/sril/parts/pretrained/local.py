"""Local cross-entropy: a task's classes compete only with each other."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sril.networks.backbone import Features
from sril.networks.heads import ABSENT, Head, Network
from sril.networks.steering import Steered
from sril.training.objective import Batch, Objective, Signals
from sril.training.task import Task

_START_DEVIATION = 0.02


@torch.no_grad()
def grown(head: Head, classes: int) -> Head:
    """`head`, with rows for the added classes that start as small as in the papers' code."""
    known = head.classes
    head.grow(classes)
    head.get_parameter("weight")[known:classes].normal_(std=_START_DEVIATION)
    return head


def has_rivals(task: Task) -> bool:
    """The local cross-entropy of a task with one class is zero, so it trains nothing."""
    return len(task.taught_classes) > 1


class TaughtRows(Objective):
    """An objective that moves only the head's rows for the classes that the task has images of."""

    is_taught: Tensor
    """(capacity,)"""

    def __init__(self, network: Network, task: Task) -> None:
        super().__init__(network)
        taught, active = torch.from_numpy(task.taught_classes), network.head.active
        self.register_buffer("is_taught", torch.zeros_like(active).index_fill(0, taught, True))

    def update_scales(self) -> dict[str, Tensor]:
        rows = self.is_taught.float()
        return {"network.head.weight": rows[:, None], "network.head.bias": rows}


class LocalCrossEntropy(TaughtRows):
    """Over the taught classes' logits alone, plus any terms that the steering gives."""

    def __init__(self, steered: Steered, head: Head, task: Task) -> None:
        super().__init__(Network(steered, head), task)

    @property
    def steered(self) -> Steered:
        assert isinstance(self.network.backbone, Steered)
        return self.network.backbone

    def forward(self, batch: Batch) -> Signals:
        embedding, terms = self.steered.with_terms(self.steered.normalised(batch.images))
        logits = self.network.classify(Features(embedding, [])).logits
        local = F.cross_entropy(logits.masked_fill(~self.is_taught, ABSENT), batch.labels)
        return {"loss": sum(terms.values(), local), "classification": local, **terms}

    def update_scales(self) -> dict[str, Tensor]:
        own = self.steered.steering.update_scales().items()
        return super().update_scales() | {f"network.backbone.steering.{n}": s for n, s in own}
