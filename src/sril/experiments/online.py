"""Online learning: one pass over each task, with the accuracy measured along the way."""

from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor, nn

from sril.experiments import metrics
from sril.experiments.tasks import Tasks
from sril.networks.heads import Network
from sril.training.execution import Execution
from sril.training.inference import Embedder


class _Logits(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).logits


class EvenIntervals:
    """Scores the head on the tasks begun so far, at points spread evenly over a run's steps."""

    def __init__(self, tasks: Tasks, steps: list[int], count: int, execution: Execution) -> None:
        """`steps` has each task's number of steps. The last point is the run's last step."""
        self._tasks, self._execution = tasks, execution
        self._starts = np.cumsum([0, *steps]).tolist()
        count = min(count, sum(steps))
        self._points = {sum(steps) * point // count for point in range(1, count + 1)}

    def is_due(self, task: int, step: int) -> bool:
        return self._starts[task] + step in self._points

    def accuracy(self, network: Network, task: int) -> float:
        tasks, logits_of, right = self._tasks, Embedder(_Logits(network), self._execution), []
        label_of = {name: label for label, name in enumerate(tasks.names)}
        for each in tasks.data[: task + 1]:
            own = np.array([label_of[name] for name in each.names])
            choices = own if tasks.task_identity else np.arange(tasks.ends[task])
            chosen = choices[logits_of(each.test).numpy()[:, choices].argmax(1)]
            right.append(chosen == own[each.test.labels])
        return metrics.score(right, tasks.task_identity)["overall"]


def online_results(logged: list[dict[str, Any]], tasks: Tasks, settings: Any) -> dict[str, Any]:
    """The entries of `results.json` that only an online run has."""
    seen, curve, before = [], [], 0
    for entry, task in zip(logged, tasks.data, strict=True):
        for step, accuracy in entry["stages"][0]["accuracies"]:
            seen.append(before + min(step * settings.batch_size, len(task.train)))
            curve.append(accuracy)
        before += len(task.train)
    return {
        "anytime_accuracy": {"cnn": fmean(curve)},
        "anytime_curve": {"cnn": curve},
        "images_seen": seen,
    }
