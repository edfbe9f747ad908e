"""The outline that LUCIR set, and that PODNet, AFC and SRIL follow.

New classes start among their embeddings, old ones stay frozen during the main stage, and then
all are fine-tuned on a balanced memory.
"""

from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from sril.data.images import rows_by_class
from sril.methods.base import Task
from sril.methods.incremental import Increment, Incremental
from sril.methods.rehearsal import RehearsalSettings
from sril.networks.backbone import unit
from sril.training.stage import Objective, Schedule, Stage, paused


class ImprintingSettings(RehearsalSettings):
    head: Literal["lsc"] = "lsc"
    memory: int = Field(20, ge=1)
    finetune_epochs: int = Field(20, ge=0)
    finetune_lr: float = Field(0.05, gt=0)
    imprint_first_task: bool = False

    pretrained_defaults: ClassVar[dict[str, Any]] = {
        **RehearsalSettings.pretrained_defaults,
        "imprint_first_task": True,
        "finetune_epochs": 4,
    }


class OldClassesFrozen(Increment):
    def update_scales(self) -> dict[str, Tensor]:
        axes = self.network.head.get_parameter("weight").ndim
        return {"network.head.weight": self.is_new.float().view(-1, *[1] * (axes - 1))}


def proxy_centres(embeddings: Tensor, proxies: int) -> Tensor:
    """The k-means centres of one class's unit embeddings, repeated if it has too few."""
    from sklearn.cluster import KMeans  # A second to import, which prediction should not pay.

    points = unit(embeddings).numpy()
    clusters = min(proxies, len(np.unique(points.round(4), axis=0)))
    centres = KMeans(clusters, n_init=1, random_state=0).fit(points).cluster_centers_
    return torch.from_numpy(centres[np.arange(proxies) % clusters])


class Imprinting(Incremental):
    settings: ImprintingSettings
    distils_embedding: ClassVar[bool] = False
    """Whether its increment has a term named `embedding`."""

    def imprint(self, embeddings: Tensor) -> Tensor:
        """One class's weights, from its embeddings."""
        return proxy_centres(embeddings, self.settings.proxies)

    @torch.no_grad()
    def add_classes(self, task: Task) -> None:
        super().add_classes(task)
        known = task.known_classes
        images = task.images[task.images.labels >= known]
        if not len(images) or not (known or self.settings.imprint_first_task):
            return
        import sklearn.cluster  # noqa: F401 (its thread pool must be loaded before it is limited)
        from threadpoolctl import threadpool_limits

        weight = self.network.head.get_parameter("weight")
        length = weight[:known].norm(dim=-1).mean() if known else 1.0
        embeddings = self.embed(task, images)
        # k-means adds up its threads' results in whatever order they finish.
        with threadpool_limits(1):
            for label, rows in rows_by_class(images.labels).items():
                weight[label] = length * self.imprint(embeddings[rows])

    def balancing_stage(self, task: Task) -> Stage:
        """PODNet's, in which batch-norm statistics keep moving."""
        chosen = self.settings
        schedule = Schedule(
            chosen.finetune_epochs, chosen.batch_size, chosen.finetune_lr, "constant"
        )
        return self.stage("balancing", Objective(self.network), self.exemplars(task), schedule)

    def after_increment(self, task: Task) -> None:
        if self.settings.finetune_epochs:
            stage, network = self.balancing_stage(task), self.network
            rows = network.head.per_class_parameters().values()
            with paused(set(network.parameters()) - set(rows)):
                task.train(stage)
