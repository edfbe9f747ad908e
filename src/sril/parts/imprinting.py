"""The two stages around the main one in LUCIR, PODNet, AFC and SRIL, which have cosine heads.

Before it, new classes' weights are imprinted: they start among their own embeddings. After it,
every class's weights are fine-tuned on exemplars, of which each class has equally many.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from sril.data.images import ImageSet, rows_by_class
from sril.networks.backbone import unit
from sril.networks.encoders import FinalEmbedding
from sril.networks.heads import Network
from sril.parts.optimisation import TrainingSettings
from sril.training.objective import Objective, paused
from sril.training.stage import Schedule
from sril.training.task import Task


class BalancingSettings(TrainingSettings):
    finetune_epochs: int = Field(20, ge=0)
    finetune_lr: float = Field(0.05, gt=0)

    pretrained_defaults: ClassVar[dict[str, Any]] = {"finetune_epochs": 4}

    def balancing_schedule(self) -> Schedule:
        return Schedule(self.finetune_epochs, self.batch_size, self.finetune_lr, "constant")


def k_means_centres(embeddings: Tensor, shape: torch.Size) -> Tensor:
    """(proxies, width): the centres of one class's unit embeddings, repeated if it has too few."""
    # These take a second to import, which prediction should not pay.
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    points, proxies = unit(embeddings).numpy(), shape[0]
    clusters = min(proxies, len(np.unique(points.round(4), axis=0)))
    # k-means adds up its threads' results in whatever order they finish.
    with threadpool_limits(1):
        centres = KMeans(clusters, n_init=1, random_state=0).fit(points).cluster_centers_
    return torch.from_numpy(centres[np.arange(proxies) % clusters])


def mean_direction(embeddings: Tensor, shape: torch.Size) -> Tensor:
    """(width,): the direction of the mean of one class's unit embeddings."""
    return unit(unit(embeddings).mean(0))


@torch.no_grad()
def imprint(
    network: Network, task: Task, weights_from: Callable[[Tensor, torch.Size], Tensor]
) -> None:
    """Set each added class's weights from its embeddings, at the old classes' mean length."""
    known, weight = task.known_classes, network.head.get_parameter("weight")
    images = task.images[task.images.labels >= known]
    if not len(images):
        return
    length = weight[:known].norm(dim=-1).mean() if known else 1.0
    embeddings = task.embed(FinalEmbedding(network.backbone), images)
    for label, rows in rows_by_class(images.labels).items():
        weight[label] = length * weights_from(embeddings[rows], weight.shape[1:])


def balance(
    network: Network,
    task: Task,
    exemplars: ImageSet,
    settings: BalancingSettings,
    batch_norm: Literal["moving", "fixed"] = "moving",
) -> None:
    """Train the classes' weights, and nothing else, on `exemplars`."""
    stage = settings.stage(
        "balancing", Objective(network), exemplars, settings.balancing_schedule()
    )
    if batch_norm == "fixed":
        network.eval()
    with paused(set(network.parameters()) - set(network.head.per_class_parameters().values())):
        task.train(stage)
