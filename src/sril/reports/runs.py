"""Finished runs, sorted into those that may be averaged and those that may be compared."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from sril import progress
from sril.errors import SrilError, count, listing
from sril.experiments.run_folder import holds_run, read_run

Run = dict[str, Any]
"""A `results.json`, with its `analysis`."""


class Spread(NamedTuple):
    mean: float
    deviation: float | None

    def __str__(self) -> str:
        return f"{self.mean:.2f}" + ("" if self.deviation is None else f" ± {self.deviation:.2f}")


@dataclass(frozen=True)
class Variant:
    """Runs that differ only in class order and seed."""

    label: str
    runs: list[Run]

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def classifiers(self) -> list[str]:
        """The one that predicts comes first."""
        return list(self.first["average_accuracy"])

    def each(self, metric: str, classifier: str | None = None) -> list[Any]:
        return [run[metric][classifier or self.classifiers[0]] for run in self.runs]

    def spread(self, metric: str, classifier: str | None = None) -> Spread:
        values = self.each(metric, classifier)
        return Spread(fmean(values), stdev(values) if values[1:] else None)

    def analysed(self, key: str) -> list[Any]:
        return [run["analysis"][key] for run in self.runs if key in run["analysis"]]


@dataclass(frozen=True)
class Section:
    """Variants on one protocol, one set of classes and one set of images."""

    title: str
    variants: list[Variant]

    @property
    def first(self) -> Run:
        return self.variants[0].first


def find_runs(folders: Iterable[Path]) -> list[Run]:
    found = list(dict.fromkeys(run.resolve() for folder in folders for run in _run_folders(folder)))
    finished = [folder for folder in found if (folder / "results.json").exists()]
    if not finished:
        raise SrilError(
            "there is no finished run there; give the --out of `sril run` or `sril sweep`"
        )
    if unfinished := len(found) - len(finished):
        progress.warn(f"left out {count(unfinished, 'unfinished run')}")
    return [read_run(folder) for folder in finished]


def _run_folders(folder: Path) -> Iterator[Path]:
    if not folder.is_dir():
        raise SrilError(f"{folder} is not a folder")
    for place, inner, files in os.walk(folder):
        inner.sort()
        if "run.json" in files and holds_run(Path(place)):
            inner.clear()
            yield Path(place)


def sections_of(runs: list[Run]) -> list[Section]:
    groups = _grouped(
        runs, lambda run: [run["protocol"], sorted(run["class_names"]), run["images"]]
    )
    sections = []
    for group in groups:
        first = group[0]
        namesakes = [other[0] for other in groups if other[0]["recipe"] == first["recipe"]]
        notes = differences(first["protocol"], [other["protocol"] for other in namesakes])
        twins = [other for other in namesakes if other["protocol"] == first["protocol"]]
        notes += _data_notes(first, twins)
        sections.append(Section(", ".join([first["recipe"], *notes]), _variants(group)))
    return sections


def _data_notes(own: Run, twins: list[Run]) -> list[str]:
    """What tells apart sections of one protocol: their classes, and then their images."""
    subsets = [each[0] for each in _grouped(twins, lambda run: sorted(run["class_names"]))]
    alike = [twin for twin in twins if sorted(twin["class_names"]) == sorted(own["class_names"])]
    notes = []
    if subsets[1:]:
        number, names = subsets.index(alike[0]) + 1, listing(sorted(own["class_names"]), 3)
        notes.append(f"class set {number} ({names})")
    if alike[1:]:
        notes.append(f"images {alike.index(own) + 1}")
    return notes


def differences(own: dict[str, Any], among: list[dict[str, Any]]) -> list[str]:
    """`key=value` wherever `own` is not the commonest of the values that differ."""
    notes = []
    for key, value in own.items():
        values = [other.get(key) for other in among]
        shares = [values.count(each) for each in values]
        if values.count(value) < max(shares) or shares.count(max(shares)) > max(shares):
            notes.append(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    return notes


def _variants(runs: list[Run]) -> list[Variant]:
    def settings(run: Run) -> dict[str, Any]:
        return run["settings"] | {key: run.get(key) for key in ("method_code", "initial_weights")}

    groups = _grouped(runs, lambda run: [run["method"], settings(run)])
    variants, methods = [], [run["method"] for run in runs]
    groups.sort(key=lambda group: methods.index(group[0]["method"]))
    for group in groups:
        method = group[0]["method"]
        siblings = [settings(other[0]) for other in groups if other[0]["method"] == method]
        notes = ", ".join(differences(settings(group[0]), siblings))
        # A copy of a run is no second sample.
        distinct = {(run["order"], run["seed"]): run for run in group}
        label = f"{method} ({notes})" if notes else method
        if len({run["sril_code"] for run in group}) > 1:
            progress.warn(f"the runs of {label} were made by different versions of sril's code")
        variants.append(Variant(label, [distinct[key] for key in sorted(distinct)]))
    return variants


def _grouped(runs: list[Run], key: Callable[[Run], Any]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[json.dumps(key(run), sort_keys=True)].append(run)
    return list(groups.values())
