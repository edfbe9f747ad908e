"""PODNet's handling of proxies, which SRIL inherits: imprinting and balanced fine-tuning."""

import numpy as np
import torch
from torch import Tensor

from sril.data.images import rows_by_class
from sril.methods.base import Task
from sril.methods.rehearsal import Rehearsal
from sril.networks.backbone import unit
from sril.training.stage import Objective, Schedule, paused


def proxy_centres(embeddings: Tensor, proxies: int) -> Tensor:
    """The k-means centres of one class's unit embeddings, repeated if it has too few."""
    from sklearn.cluster import KMeans  # A second to import, which prediction should not pay.

    points = unit(embeddings).numpy()
    clusters = min(proxies, len(np.unique(points.round(4), axis=0)))
    centres = KMeans(clusters, n_init=1, random_state=0).fit(points).cluster_centers_
    return torch.from_numpy(centres[np.arange(proxies) % clusters])


@torch.no_grad()
def imprint_proxies(method: Rehearsal, task: Task) -> None:
    """Start each new class's proxies among its embeddings, at the old proxies' mean length."""
    import sklearn.cluster  # noqa: F401 (its thread pool must be loaded before it is limited)
    from threadpoolctl import threadpool_limits

    weight = method.network.head.get_parameter("weight")
    images = task.images[task.images.labels >= task.known_classes]
    if not len(images):
        return
    length = weight[: task.known_classes].norm(dim=-1).mean() if task.known_classes else 1.0
    embeddings = method.embed(task, images)
    # k-means adds up its threads' results in whatever order they finish.
    with threadpool_limits(1):
        for label, rows in rows_by_class(images.labels).items():
            weight[label] = length * proxy_centres(embeddings[rows], weight.shape[1])


def fine_tune_balanced(method: Rehearsal, task: Task, epochs: int, lr: float) -> None:
    """Train every class's weights on the exemplars alone. Batch-norm statistics keep moving."""
    network = method.network
    schedule = Schedule(epochs, method.settings.batch_size, lr, "constant")
    stage = method.stage("balancing", Objective(network), method.exemplars(task), schedule)
    with paused(set(network.parameters()) - set(network.head.per_class_parameters().values())):
        task.train(stage)
