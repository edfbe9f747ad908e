"""The analyses of the SRIL paper. Each draws what its section's runs allow, or nothing."""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np

from sril.experiments.report import progress_axis
from sril.plots import new_figure, whole_ticks
from sril.reports.runs import Run, Section, Variant

_PANELS_ACROSS = 4
_MOST_PANELS = 12
_MOST_MAPPED = 4


class Analysis(NamedTuple):
    name: str
    title: str
    caption: str
    draw: Callable[[Section], Any]


def _look(section: Section, variant: Variant) -> dict[str, Any]:
    """A variant has one colour and marker in every figure."""
    index = section.variants.index(variant)
    return {
        "color": f"C{index % 10}",
        "marker": "os^Dv"[index // 10 % 5],
        "label": fill(variant.label, 36),
    }


def _with_legend(figure: Any, axes: Any) -> Any:
    handles, labels = axes.get_legend_handles_labels()
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(max(figure.get_figheight(), 0.2 * lines + 0.4))
    figure.legend(handles, labels, loc="outside right upper")
    return figure


def _panels(count: int, height: float) -> tuple[Any, list[Any]]:
    rows = math.ceil(count / _PANELS_ACROSS)
    figure = new_figure(height * rows)
    return figure, [
        figure.add_subplot(rows, max(min(count, _PANELS_ACROSS), 3), n + 1) for n in range(count)
    ]


def accuracy_curves(section: Section) -> Any:
    steps, label = progress_axis(section.first)
    return _curves(section, "accuracy_curve", label, lambda _: steps)


def anytime_curves(section: Section) -> Any:
    if not section.first["protocol"]["online"]:
        return None
    return _curves(section, "anytime_curve", "Images seen", lambda run: run["images_seen"])


def _curves(section: Section, key: str, label: str, steps_of: Callable[[Run], Any]) -> Any:
    axes = new_figure(4).subplots()
    for variant in section.variants:
        # Online runs of very few steps measure after each, so their lengths may differ by seed.
        curves = np.array([*zip(*variant.each(key), strict=False)]).T
        steps, look = steps_of(variant.first)[: curves.shape[1]], _look(section, variant)
        axes.plot(steps, curves.mean(0), markevery=max(len(steps) // 10, 1), **look)
        axes.fill_between(
            steps, curves.min(0), curves.max(0), color=look["color"], alpha=0.12, linewidth=0
        )
    axes.set(xlabel=label, ylabel="Accuracy (%)")
    whole_ticks(axes.xaxis)
    return _with_legend(axes.figure, axes)


def accuracy_matrices(section: Section) -> Any:
    variants, tasks = section.variants[:_MOST_PANELS], len(section.first["classes_after_task"])
    figure, panels = _panels(len(variants), 2.5)
    for variant, axes in zip(variants, panels, strict=True):
        padded = [
            [row + [np.nan] * (tasks - len(row)) for row in m]
            for m in variant.each("accuracy_matrix")
        ]
        edges = np.arange(tasks + 1) + 0.5
        picture = axes.pcolormesh(
            edges, edges, np.mean(padded, 0), vmin=0, vmax=100, rasterized=tasks > 12
        )
        axes.set(xlabel="Tested task", aspect=1, ylim=edges[[-1, 0]])
        axes.set_title(fill(variant.label, 26), fontsize="small")
        axes.grid(False)
        whole_ticks(axes.xaxis)
        whole_ticks(axes.yaxis)
    for axes in panels[::_PANELS_ACROSS]:
        axes.set_ylabel("After task")
    figure.colorbar(picture, ax=panels, label="Accuracy (%)", shrink=0.8)
    return figure


def channel_change(section: Section) -> Any:
    changes = [
        (v, np.concatenate(found))
        for v in section.variants
        if (found := v.analysed("channel_change"))
    ]
    if not changes:
        return None
    axes = new_figure(3.4).subplots()
    bins = np.linspace(0, max(values.max() for _, values in changes) + 1e-3, 31)
    for variant, values in changes:
        look = _look(section, variant)
        shares = np.histogram(values, bins)[0] * 100 / len(values)
        axes.stairs(shares, bins, color=look["color"], label=look["label"], linewidth=1.5)
    axes.set(xlabel="Change of a channel's unit map", ylabel="Channels (%)")
    return _with_legend(axes.figure, axes)


def confidence_gap(section: Section) -> Any:
    axes = new_figure(3.4).subplots()
    for variant in section.variants:
        later = variant.first["timings"]["tasks"][1:2]
        curves = later[0]["stages"][0].get("curves", {}) if later and later[0]["stages"] else {}
        if "confidence_gap" in curves:
            look, done = (
                _look(section, variant),
                100 * np.array(curves["step"]) / curves["step"][-1],
            )
            axes.plot(done, curves["confidence_gap"], markevery=8, **look)
            if variant.first["settings"].get("interpolation"):
                axes.axhline(
                    curves["threshold"][0], color=look["color"], linestyle="--", linewidth=1
                )
    axes.set(
        xlabel="Share of the second task's training (%)", ylabel="Confidence lost on old classes"
    )
    return _with_legend(axes.figure, axes) if axes.lines else None


def cka(section: Section) -> Any:
    variants = [variant for variant in section.variants if variant.analysed("cka")]
    if not variants:
        return None
    by_map, against = new_figure(3.4).subplots(1, 2)
    for variant in variants:
        values, look = np.mean(variant.analysed("cka"), 0), _look(section, variant)
        by_map.plot(range(1, len(values) + 1), values, **look)
        against.scatter(
            values[-1], fmean(m[-1][0] for m in variant.each("accuracy_matrix")), s=50, **look
        )
    by_map.set(xlabel="Map", ylabel="CKA, first against last network")
    against.set(xlabel="CKA of the last map", ylabel="Final accuracy on the first task (%)")
    whole_ticks(by_map.xaxis)
    return _with_legend(by_map.figure, by_map)


def intransigence(variant: Variant, reference: Variant) -> float | None:
    """How much less of each later task it learned than the reference did, on the same orders."""
    theirs = {
        run["order"]: m
        for run, m in zip(reference.runs, reference.each("accuracy_matrix"), strict=True)
    }
    losses = [
        theirs[run["order"]][task][task] - matrix[task][task]
        for run, matrix in zip(variant.runs, variant.each("accuracy_matrix"), strict=True)
        if run["order"] in theirs
        for task in range(1, len(matrix))
    ]
    return fmean(losses) if losses else None


def _unregularised(section: Section) -> Variant | None:
    def is_bare(settings: dict[str, Any]) -> bool:
        return settings.get("distillation") == "none" and not settings.get("interpolation")

    bare = [variant for variant in section.variants if is_bare(variant.first["settings"])]
    return next(iter(bare + [v for v in section.variants if v.first["method"] == "replay"]), None)


def forgetting_against_intransigence(section: Section) -> Any:
    reference, axes = _unregularised(section), new_figure(3.6).subplots()
    if reference is None or len(section.variants) < 2:
        return None
    for variant in section.variants:
        if (lost := intransigence(variant, reference)) is not None:
            axes.scatter(lost, variant.spread("forgetting").mean, s=50, **_look(section, variant))
    axes.set(
        xlabel=fill(f"Intransigence (points), against {reference.label}", 70),
        ylabel="Forgetting (points)",
    )
    return _with_legend(axes.figure, axes) if axes.collections else None


def _series(section: Section) -> list[tuple[str, list[Variant]]]:
    """Each set of three or more variants that differ in one number alone."""
    alike = defaultdict(list)
    for variant in section.variants:
        settings = variant.first["settings"]
        for key in (key for key, value in settings.items() if type(value) in (int, float)):
            alike[key, variant.first["method"], repr({**settings, key: None})].append(variant)
    return [
        (key, sorted(variants, key=lambda variant: variant.first["settings"][key]))
        for (key, *_), variants in alike.items()
        if len(variants) >= 3
    ]


def sensitivity(section: Section) -> Any:
    series = _series(section)[:_MOST_PANELS]
    if not series:
        return None
    figure, panels = _panels(len(series), 2.8)
    for (key, variants), axes in zip(series, panels, strict=True):
        values = [f"{variant.first['settings'][key]:g}" for variant in variants]
        for metric, label in (
            ("average_accuracy", "Average accuracy"),
            ("forgetting", "Forgetting"),
        ):
            means, deviations = zip(*(variant.spread(metric) for variant in variants), strict=True)
            axes.errorbar(
                range(len(values)), means, [d or 0 for d in deviations], marker="o", label=label
            )
        axes.set_xticks(range(len(values)), values)
        axes.set(xlabel=key, ylabel="%", title=variants[0].first["method"])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def embedding_map(section: Section) -> Any:
    usable = [v for v in section.variants if len(v.first["analysis"].get("labels", ())) > 3]
    by_accuracy = sorted(usable, key=lambda variant: -variant.spread("average_accuracy").mean)
    best_of_each = {variant.first["method"]: variant for variant in reversed(by_accuracy)}.values()
    variants = [variant for variant in by_accuracy if variant in best_of_each][:_MOST_MAPPED]
    if not variants:
        return None
    from sklearn.manifold import TSNE

    figure, panels = _panels(len(variants), 2.8)
    for variant, axes in zip(variants, panels, strict=True):
        points, labels = (
            np.array(variant.first["analysis"][key]) for key in ("embeddings", "labels")
        )
        mapper = TSNE(
            perplexity=min(30, len(points) / 4), max_iter=500, init="random", random_state=0
        )
        axes.scatter(
            *mapper.fit_transform(points).T,
            c=labels,
            cmap="tab10",
            vmin=0,
            vmax=9,
            s=6,
            linewidths=0,
        )
        axes.set(xticks=[], yticks=[])
        axes.set_title(fill(variant.label, 26), fontsize="small")
    return figure


ANALYSES = [
    Analysis(
        "accuracy",
        "Accuracy after each task",
        "On all classes seen so far. A band spans the runs.",
        accuracy_curves,
    ),
    Analysis(
        "anytime",
        "Accuracy along the way",
        "At even intervals of the single pass, on the tasks begun by then.",
        anytime_curves,
    ),
    Analysis(
        "matrix",
        "Accuracy on each task's classes",
        f"The mean over runs, for up to {_MOST_PANELS} variants.",
        accuracy_matrices,
    ),
    Analysis(
        "change",
        "How far each channel moves",
        "From the first task's network to the second's, on the first task's test images.",
        channel_change,
    ),
    Analysis(
        "confidence",
        "The confidence gap",
        "The teacher's probability of the true old class, less the student's, in one run each. "
        "Above its dashed threshold, a run pulls its weights back.",
        confidence_gap,
    ),
    Analysis(
        "cka",
        "How much of the first network remains",
        "Linear CKA of the maps, on the first task's test images. 1 is unchanged.",
        cka,
    ),
    Analysis(
        "intransigence",
        "Forgetting against intransigence",
        "Intransigence is what regularising costs the new classes. Lower left is better.",
        forgetting_against_intransigence,
    ),
    Analysis("sensitivity", "Sensitivity", "Runs that differ in one setting alone.", sensitivity),
    Analysis(
        "tsne",
        "The first task's classes in the last network",
        f"t-SNE of ten classes' test embeddings, for the best {_MOST_MAPPED} methods.",
        embedding_map,
    ),
]
