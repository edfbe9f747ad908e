"""A finished run as a table and as an HTML page."""

from io import StringIO
from pathlib import Path
from typing import Any

from sril.pages import write_page

_METRICS = {"average_accuracy": "Average", "last_accuracy": "Last", "forgetting": "Forgetting"}


def summary_table(results: dict[str, Any]) -> list[list[str]]:
    """A heading row, then a row for each classifier."""
    published = results["published"]
    rows = [["Classifier", *_METRICS.values()]]
    for name in results["average_accuracy"]:
        rows.append([name, *(f"{results[metric][name]:.2f}" for metric in _METRICS)])
    if published:
        rows[0].append(
            published["source"] + ("" if published["comparable"] else " (not comparable)")
        )
        for row in rows[1:]:
            mean, spread = (published[key].get(row[0]) for key in ("average_accuracy", "deviation"))
            row.append(
                "" if mean is None else f"{mean:.2f}" + (f" ± {spread:.2f}" if spread else "")
            )
    return rows


def write_report(path: Path, results: dict[str, Any]) -> None:
    write_page(
        path, "run.html", results=results, summary=summary_table(results), curve=_curve(results)
    )


def _curve(results: dict[str, Any]) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    published = results["published"]["average_accuracy"] if results["published"] else {}
    for name, curve in results["accuracy_curve"].items():
        label = f"{name} (average {results['average_accuracy'][name]:.2f})"
        (line,) = axes.plot(results["classes_after_task"], curve, "o-", markersize=4, label=label)
        if name in published:
            label = f"{name}, published average ({published[name]:.2f})"
            axes.axhline(published[name], color=line.get_color(), linestyle="--", label=label)
    axes.set(xlabel="Classes learned", ylabel="Accuracy (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    drawing = StringIO()
    figure.savefig(
        drawing, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )
    return "<svg" + drawing.getvalue().partition("<svg")[2]
