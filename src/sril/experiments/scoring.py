"""Scoring a run's model on the test images of the tasks so far."""

import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sril.experiments import metrics
from sril.experiments.tasks import Tasks
from sril.learner.model import Model
from sril.training.execution import Execution
from sril.training.inference import Embedder

_MOST_BYTES_KEPT = 2**30


class Scorer:
    def __init__(self, tasks: Tasks, execution: Execution) -> None:
        self._tasks, self._execution = tasks, execution
        self._kept: dict[int, Tensor] = {}

    @torch.no_grad()
    def __call__(self, model: Model) -> dict[str, Any]:
        """The run log's entry for the task that `model` has just learned."""
        started, right = time.monotonic(), defaultdict[str, list[np.ndarray]](list)
        method, among_own = model.method, self._tasks.task_identity
        how = self._execution, method.settings.largest_batch
        for index, task in enumerate(self._tasks.data[: model.record.tasks]):
            if index == 0 or method.needs_identity:
                view = model.view(index if method.needs_identity else None)
                scored = [(Embedder(view.encoder, *how), view.classifiers)]
                for name, (encoder, classifier) in method.also_scored().items():
                    scored.append((Embedder(encoder, *how), {name: classifier}))
                column_of = {name: column for column, name in enumerate(view.classes)}
            columns = torch.tensor([column_of[name] for name in task.names])
            for embedder, classifiers in scored:
                embeddings = self._kept[index] if index in self._kept else embedder(task.test)
                # A frozen encoder would give the same again after every later task.
                if not method.trains_weights:
                    self._keep(index, embeddings)
                for name, classifier in classifiers.items():
                    predicted = classifier.labels(embeddings, columns if among_own else None)
                    right[name].append((predicted == columns[task.test.labels]).numpy())
        event = model.record.history[-1]
        return {
            "scores": {name: metrics.score(each, among_own) for name, each in right.items()},
            "learn_seconds": event["seconds"],
            "evaluate_seconds": time.monotonic() - started,
            "stages": event["stages"],
        }

    def _keep(self, index: int, embeddings: Tensor) -> None:
        if sum(each.nbytes for each in (*self._kept.values(), embeddings)) <= _MOST_BYTES_KEPT:
            self._kept[index] = embeddings
