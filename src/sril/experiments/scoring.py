"""Scoring a run's model on the test images of the tasks so far."""

import time
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sril.experiments import metrics
from sril.experiments.tasks import Tasks
from sril.learner.model import Model
from sril.networks.classifiers import ROWS_AT_ONCE, Classifier
from sril.training.loop import Trainer

_MOST_BYTES_KEPT = 2**30
_TOP = 5


class Scorer:
    def __init__(self, tasks: Tasks, trainer: Trainer) -> None:
        self._tasks, self._trainer = tasks, trainer
        self._kept: dict[int, Tensor] = {}

    @torch.no_grad()
    def __call__(self, model: Model) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The run log's entry for the task that `model` has just learned, and its predictions.

        Those have a row for each test image so far: `labels`, `tasks` (from 1), and under each
        classifier's name, its best five classes. A class is a position in the run's class names.
        """
        started, ranked = time.monotonic(), defaultdict[str, list[np.ndarray]](list)
        position_of = {name: position for position, name in enumerate(self._tasks.names)}
        labels = []
        method, among_own = model.method, self._tasks.task_identity
        embedder_of = partial(self._trainer.embedder, largest_batch=method.settings.largest_batch)
        for index, task in enumerate(self._tasks.data[: model.record.tasks]):
            if index == 0 or method.needs_identity:
                view = model.view(index if method.needs_identity else None)
                scored = [(embedder_of(view.encoder), view.classifiers)]
                for name, (encoder, classifier) in method.also_scored().items():
                    scored.append((embedder_of(encoder), {name: classifier}))
                column_of = {name: column for column, name in enumerate(view.classes)}
            choices = task.names if among_own else view.classes
            columns = torch.tensor([column_of[name] for name in choices])
            positions = torch.tensor([position_of[name] for name in choices], dtype=torch.int32)
            labels.append(np.array([position_of[name] for name in task.names])[task.test.labels])
            for embedder, classifiers in scored:
                embeddings = self._kept[index] if index in self._kept else embedder(task.test)
                # A frozen encoder would give the same again after every later task.
                if method.has_settled_encoder:
                    self._keep(index, embeddings)
                for name, classifier in classifiers.items():
                    ranked[name].append(_best(classifier, embeddings, columns, positions))
        event = model.record.history[-1]
        entry = {
            "scores": {name: _score(each, labels, among_own) for name, each in ranked.items()},
            "bytes_kept": method.bytes_kept,
            "learn_seconds": event["seconds"],
            "evaluate_seconds": time.monotonic() - started,
            "stages": event["stages"],
        }
        predictions = {name: np.concatenate(each) for name, each in ranked.items()}
        tasks = np.arange(1, len(labels) + 1).repeat([*map(len, labels)])
        return entry, predictions | {"labels": np.concatenate(labels), "tasks": tasks}

    def _keep(self, index: int, embeddings: Tensor) -> None:
        if sum(each.nbytes for each in (*self._kept.values(), embeddings)) <= _MOST_BYTES_KEPT:
            self._kept[index] = embeddings


def _best(
    classifier: Classifier, embeddings: Tensor, columns: Tensor, positions: Tensor
) -> np.ndarray:
    """(images, 5): the `positions` of the best `columns`, best first, and -1 if there are fewer."""
    # A stable sort breaks a tie as argmax does, and so as `predict` does.
    best = (
        classifier.logits(rows)[:, columns].argsort(dim=1, descending=True, stable=True)[:, :_TOP]
        for rows in embeddings.split(ROWS_AT_ONCE)
    )
    found = torch.cat([positions[rows] for rows in best])
    return F.pad(found, (0, _TOP - found.shape[1]), value=-1).numpy()


def _score(
    ranked: list[np.ndarray], labels: list[np.ndarray], task_identity: bool
) -> metrics.TaskScore:
    hits = [best == right[:, None] for best, right in zip(ranked, labels, strict=True)]
    score = metrics.score([each[:, 0] for each in hits], task_identity)
    score["top5"] = metrics.score([each.any(1) for each in hits], task_identity)["overall"]
    return score
