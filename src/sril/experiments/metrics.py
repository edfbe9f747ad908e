"""The papers' metrics, in per cent."""

from itertools import pairwise
from statistics import fmean
from typing import Any, TypedDict

import numpy as np


class TaskScore(TypedDict):
    overall: float
    """Over all classes seen so far, without task identity."""
    by_task: list[float]


def score(labels: np.ndarray, predicted: np.ndarray, task_ends: list[int]) -> TaskScore:
    """Labels count classes in the order they were learned."""
    right = labels == predicted
    spans = pairwise([0, *task_ends])
    by_task = [
        100 * float(right[(start <= labels) & (labels < end)].mean()) for start, end in spans
    ]
    return {"overall": 100 * float(right.mean()), "by_task": by_task}


def forgetting(matrix: list[list[float]]) -> float:
    """The mean, over earlier tasks, of the best earlier accuracy minus the final one."""
    *earlier, final = matrix
    drops = [max(row[task] for row in earlier[task:]) - final[task] for task in range(len(earlier))]
    return fmean(drops) if drops else 0.0


def summarise(scores: list[dict[str, TaskScore]]) -> dict[str, dict[str, Any]]:
    """From each task's scores by classifier, each metric by classifier."""
    names = [name for name in scores[0] if all(name in task for task in scores)]
    curves = {name: [task[name]["overall"] for task in scores] for name in names}
    matrices = {name: [task[name]["by_task"] for task in scores] for name in names}
    return {
        "average_accuracy": {name: fmean(curve) for name, curve in curves.items()},
        "last_accuracy": {name: curve[-1] for name, curve in curves.items()},
        "forgetting": {name: forgetting(matrix) for name, matrix in matrices.items()},
        "accuracy_curve": curves,
        "accuracy_matrix": matrices,
    }
