"""A finished run as a table and as an HTML page."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from sril.experiments.published import caveat
from sril.pages import write_page
from sril.plots import as_svg, new_figure, styled, whole_ticks

METRICS = {"average_accuracy": "Average", "last_accuracy": "Last", "forgetting": "Forgetting"}
ONLINE_METRICS = {"anytime_accuracy": "Anytime"}
_METRICS_BY_TASK = {
    "last_accuracy": "Final mean, task known",
    "backward_transfer": "Backward transfer",
    "forgetting": "Forgetting",
}
_LONGEST_DESCRIPTOR = 48


def summary_table(results: dict[str, Any]) -> list[list[str]]:
    """A heading row, then a row for each classifier."""
    published = results["published"]
    metrics = _METRICS_BY_TASK if results["task_identity"] else METRICS
    metrics = metrics | (ONLINE_METRICS if results["protocol"]["online"] else {})
    rows = [["Classifier", *metrics.values()]]
    for name in results["average_accuracy"]:
        rows.append([name, *(f"{results[metric][name]:.2f}" for metric in metrics)])
    if _published_averages(results):
        rows[0].append(
            published["source"] + ("" if published["comparable"] else " (not comparable)")
        )
        for row in rows[1:]:
            mean, spread = (published[key].get(row[0]) for key in ("average_accuracy", "deviation"))
            row.append(
                "" if mean is None else f"{mean:.2f}" + (f" ± {spread:.2f}" if spread else "")
            )
    return rows


def summary_notes(results: dict[str, Any]) -> list[str]:
    """To go under `summary_table`."""
    shown = _published_averages(results).keys() & results["average_accuracy"].keys()
    notes = (caveat(results["published"], name) for name in sorted(shown))
    return [f"Note: {note}." for note in notes if note]


def task_table(results: dict[str, Any]) -> list[list[str]]:
    """For a method that works by task: a heading row, a row a task, and the shared weights."""
    matrix, parameters = results["accuracy_matrix"]["cnn"], results["parameters"]
    rows = [["Task", "When learned", "Final", "Parameters"]]
    for task, descriptor in enumerate(results["descriptors"]):
        accuracies = f"{matrix[task][task]:.1f}", f"{matrix[-1][task]:.1f}"
        name = shorten(descriptor, _LONGEST_DESCRIPTOR, placeholder=" ...")
        rows.append([name, *accuracies, f"{parameters['per_task'][task]:,}"])
    return [*rows, ["shared by all", "", "", f"{parameters['shared']:,}"]]


@styled()
def write_report(path: Path, results: dict[str, Any]) -> None:
    write_page(
        path,
        "run.html",
        results=results,
        summary=summary_table(results),
        notes=summary_notes(results),
        tasks=task_table(results) if results.get("parameters") else None,
        curve=_curve(results),
        anytime=_anytime(results) if results["protocol"]["online"] else None,
        channels=_channels(results["channel_gains"]) if results.get("channel_gains") else None,
    )


def progress_axis(results: dict[str, Any]) -> tuple[Sequence[int], str]:
    """Where each task stands on an accuracy curve, and that axis's label."""
    classes = results["classes_after_task"]
    if results["task_identity"] or len(set(classes)) < len(classes):
        return range(1, len(classes) + 1), "Tasks learned"
    return classes, "Classes learned"


def _published_averages(results: dict[str, Any]) -> dict[str, float]:
    """They are for prediction without task identity."""
    published = None if results["task_identity"] else results["published"]
    return published["average_accuracy"] if published else {}


def _curve(results: dict[str, Any]) -> str:
    axes, published = new_figure(4).subplots(), _published_averages(results)
    steps, label = progress_axis(results)
    axes.set(xlabel=label, ylabel="Accuracy (%)")
    for name, curve in results["accuracy_curve"].items():
        label = f"{name} (average {results['average_accuracy'][name]:.2f})"
        (line,) = axes.plot(steps, curve, "o-", markersize=4, label=label)
        if name in published:
            label = f"{name}, published average ({published[name]:.2f})"
            axes.axhline(published[name], color=line.get_color(), linestyle="--", label=label)
    whole_ticks(axes.xaxis)
    axes.legend()
    return as_svg(axes.figure)


def _anytime(results: dict[str, Any]) -> str:
    axes = new_figure(4).subplots()
    axes.plot(results["images_seen"], results["anytime_curve"]["cnn"], "o-", markersize=3)
    axes.set(xlabel="Images seen", ylabel="Accuracy (%)")
    return as_svg(axes.figure)


def _channels(gains: list[list[float]]) -> str:
    axes, table = new_figure(min(1.2 + 0.25 * len(gains), 8)).subplots(), np.array(gains)
    order = np.lexsort((-table.max(0), table.argmax(0)))
    reach = max(abs(table - 1).max(), 1e-3)
    picture = axes.imshow(
        table[:, order],
        cmap="RdBu",
        vmin=1 - reach,
        vmax=1 + reach,
        aspect="auto",
        interpolation="none",
        extent=(0, table.shape[1], len(table) + 0.5, 0.5),
    )
    axes.set(xlabel="Channels, grouped by the task that raises each most", ylabel="Task", xticks=[])
    whole_ticks(axes.yaxis)
    axes.grid(False)
    axes.figure.colorbar(picture, label="Mean gain")
    return as_svg(axes.figure)
