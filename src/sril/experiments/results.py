"""What `results.json` holds."""

from typing import Any

from sril.experiments import machine, metrics
from sril.experiments.experiment import Experiment
from sril.experiments.online import online_results
from sril.experiments.published import published_for
from sril.experiments.tasks import Tasks
from sril.learner.model import Model
from sril.training.execution import Execution


def results_of(
    experiment: Experiment,
    model: Model,
    tasks: Tasks,
    logged: list[dict[str, Any]],
    execution: Execution,
    initial_weights: str | None,
) -> dict[str, Any]:
    protocol, chosen = experiment.protocol, experiment.settings
    return {
        "recipe": experiment.name,
        **experiment.header,
        "scored_on": "validation" if protocol.validation else "test",
        **metrics.summarise([task["scores"] for task in logged]),
        **(online_results(logged, tasks, chosen) if protocol.online else {}),
        "bytes_kept": [task.get("bytes_kept") for task in logged],
        "published": published_for(
            experiment.recipe,
            experiment.method,
            protocol,
            chosen,
            tasks.training_images,
            tasks.names,
        ),
        "task_identity": protocol.task_identity,
        **_by_task(model),
        **model.method.also_reported(),
        "classes_after_task": tasks.ends,
        "class_order": tasks.order,
        "class_names": tasks.names,
        "images": tasks.images,
        "initial_weights": initial_weights,
        "protocol": protocol.model_dump(),
        "settings": chosen.model_dump(),
        "execution": execution.model_dump(),
        "hardware": machine.hardware(execution),
        "versions": machine.versions(),
        "timings": _timings(logged),
    }


def task_figures(logged: list[dict[str, Any]], tasks: Tasks) -> dict[str, float]:
    """What `on_task_end` is told of the last task: plain numbers, as trackers take them."""
    entry = logged[-1]
    figures = {"task": len(logged), "classes": tasks.ends[len(logged) - 1]}
    for name, score in entry["scores"].items():
        figures |= {f"accuracy/{name}": score["overall"], f"top5_accuracy/{name}": score["top5"]}
    return figures | {key: entry[key] for key in ("bytes_kept", "learn_seconds")}


def _by_task(model: Model) -> dict[str, Any]:
    descriptors = [task.descriptor for task in model.record.known_tasks]
    return {"descriptors": descriptors} if descriptors else {}


def _timings(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    timed = ("learn_seconds", "evaluate_seconds", "stages")
    by_task = [{key: task[key] for key in timed} for task in tasks]
    total = sum(task["learn_seconds"] + task["evaluate_seconds"] for task in tasks)
    return {"seconds": total, "tasks": by_task}
