"""Training a head alone, over all classes, on embeddings that stand in for the old images."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sril.networks.backbone import Backbone
from sril.networks.heads import ABSENT, Head, Network
from sril.parts.closed_form.samples import Samples
from sril.parts.pretrained.local import TaughtRows
from sril.training.objective import Batch, Objective, Signals
from sril.training.optimiser import Optimiser
from sril.training.stage import FeatureSet, Schedule, Stage
from sril.training.task import Task

_TEMPERATURE = 0.1
_LEAST_NORM = 1e-7
_STAND_INS = 32
_ROWS_SCHEDULE = Schedule(epochs=1, batch_size=512, lr=0.05, length=60)


def head_alone(head: Head, like: Backbone) -> Network:
    """A network with no weights but the head's, so that a stage moves and saves nothing else."""
    return Network(Backbone(like.spec), head)


def equally_many(samples: Tensor, labels: np.ndarray) -> FeatureSet:
    """`samples` is (labels, samples of each, width)."""
    return FeatureSet(samples.flatten(0, 1), labels.repeat(samples.shape[1]))


class NormalisedLogits(Objective):
    """SLCA's: cross-entropy on the logits over 0.1 times the mean of each task's logits' norm."""

    in_task: Tensor
    """(capacity, tasks): 1 where the class came with the task."""

    def __init__(self, network: Network, task_of_class: Tensor) -> None:
        super().__init__(network)
        in_task = (task_of_class[:, None] == task_of_class.unique()).float()
        padding = len(network.head.active) - len(in_task)
        self.register_buffer("in_task", F.pad(in_task, (0, 0, 0, padding)))

    def forward(self, batch: Batch) -> Signals:
        head = self.network.head
        with torch.autocast(batch.images.device.type, enabled=False):
            logits = head.logits(batch.images)
            norms = (logits.square() @ self.in_task + _LEAST_NORM**2).sqrt()
            scaled = logits / (_TEMPERATURE * norms.mean(1, keepdim=True))
            return {"loss": F.cross_entropy(scaled.masked_fill(~head.active, ABSENT), batch.labels)}


class _AgainstAllClasses(TaughtRows):
    def forward(self, batch: Batch) -> Signals:
        with torch.autocast(batch.images.device.type, enabled=False):
            return {"loss": F.cross_entropy(self.network.head(batch.images), batch.labels)}


def taught_rows_stage(
    task: Task, network: Network, embeddings: Tensor, labels: np.ndarray, old_means: Tensor
) -> Stage:
    """Fits the head's rows for the taught classes, of which `embeddings` are some photos.

    Each earlier class stands in as its row of `old_means` plus those photos' spread, as in FeTrIL
    (Petit et al., WACV 2023).
    """
    taught, places = np.unique(labels, return_inverse=True)
    means = Samples.of(embeddings, torch.from_numpy(places), len(taught)).class_means()
    offsets = (embeddings - means[places])[torch.randperm(len(labels))[:_STAND_INS]]
    classes = np.concatenate([np.arange(len(old_means)), taught])
    samples = equally_many(torch.cat([old_means, means])[:, None] + offsets, classes)
    optimiser = Optimiser("adamw", weight_decay=0, clamp=math.inf)
    return Stage("rows", _AgainstAllClasses(network, task), samples, _ROWS_SCHEDULE, optimiser)
