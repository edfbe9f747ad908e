"""The papers' metrics, in per cent."""

from statistics import fmean
from typing import Any, NotRequired, TypedDict

import numpy as np


class TaskScore(TypedDict):
    overall: float
    """Over all images of the tasks so far; with task identity, the mean over those tasks."""
    by_task: list[float]
    top5: NotRequired[float]
    """As `overall`, for the right class among the best five. Runs from 0.1.0 lack it."""


def score(right: list[np.ndarray], task_identity: bool) -> TaskScore:
    """From whether each image was classified rightly, an array a task."""
    by_task = [100 * float(flags.mean()) for flags in right]
    overall = fmean(by_task) if task_identity else 100 * float(np.concatenate(right).mean())
    return {"overall": overall, "by_task": by_task}


def backward_transfer(matrix: list[list[float]]) -> float:
    """The mean, over earlier tasks, of the final accuracy minus that when the task was learned."""
    changes = [matrix[-1][task] - row[task] for task, row in enumerate(matrix[:-1])]
    return fmean(changes) if changes else 0.0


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
    top5 = {
        name: [task[name]["top5"] for task in scores]
        for name in names
        if all("top5" in task[name] for task in scores)
    }
    return {
        "average_accuracy": {name: fmean(curve) for name, curve in curves.items()},
        "last_accuracy": {name: curve[-1] for name, curve in curves.items()},
        "forgetting": {name: forgetting(matrix) for name, matrix in matrices.items()},
        "backward_transfer": {name: backward_transfer(m) for name, m in matrices.items()},
        "accuracy_curve": curves,
        "accuracy_matrix": matrices,
        "average_top5_accuracy": {name: fmean(curve) for name, curve in top5.items()},
        "last_top5_accuracy": {name: curve[-1] for name, curve in top5.items()},
        "top5_accuracy_curve": top5,
    }
