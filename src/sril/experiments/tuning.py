"""Choosing a method's loss weights on a short sequence of tasks cut from training images."""

import json
from collections.abc import Callable, Iterator
from math import isclose
from os import PathLike
from pathlib import Path
from typing import Any

from sril import progress
from sril.errors import SrilError, listing
from sril.experiments.experiment import HOW_TO_RUN, changes_mark
from sril.experiments.recipe import Protocol, Recipe, built_in_names, load_recipe
from sril.experiments.runner import run
from sril.files import write_bytes
from sril.methods.registry import METHODS, MethodChoice, as_choice, method_named
from sril.methods.trained import first_task_twins

Point = dict[str, float]
_VALIDATION_SHARE = 0.2
_FIRST_FACTOR = 4.0
_FINEST_FACTOR = 1.05


def tune(
    recipe: str | PathLike[str],
    method: MethodChoice | None = None,
    *,
    data: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    trials: int = 6,
    tasks: int = 5,
    order: int = 0,
    seed: int = 1,
    device: str | None = None,
    overrides: dict[str, Any] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Try `trials` settings on the recipe's first `tasks`, and write the best as a recipe.

    Returns `trials`, `best` and that `recipe`'s path. The same call again resumes.
    """
    changes, loaded = {**(overrides or {}), **settings}, load_recipe(str(recipe), method)
    method = loaded.method_for(method, changes)
    if trials < 1 or tasks < 2:
        raise SrilError("tuning needs a trial or more, and two tasks or more to show forgetting")
    keys = method_named(method).Settings.tuned
    if not keys:
        others = listing(name for name, kind in METHODS.items() if kind.Settings.tuned)
        raise SrilError(f"{method} has no loss weights to tune; these have: {others}")
    experiment = {key: value for key, value in changes.items() if key not in HOW_TO_RUN}
    protocol, start = loaded.resolve(method, experiment)
    if not all(_size(key, getattr(start, key)) for key in keys):
        raise SrilError(f"the search multiplies {listing(keys)}, so none may start at 0")
    name = Path(recipe).name.removesuffix(".toml")
    folder = Path(out or f"runs/{name}-{method}-tuning{changes_mark(changes)}").expanduser()
    if (folder.is_file() or any(folder.glob("[!.]*"))) and not (folder / "trial-1").is_dir():
        raise SrilError(f"{folder} is in use and holds no tuning; choose another --out")
    short = {"validation": protocol.validation or _VALIDATION_SHARE, "tasks": tasks}
    tried: list[dict[str, Any]] = []

    def accuracy(point: Point) -> float:
        number = len(tried) + 1
        progress.note(f"Trial {number} of {trials}: {point}")
        where = {"data": data, "out": folder / f"trial-{number}", "order": order, "seed": seed}
        trial = {**changes, **short, **point}
        results = run(recipe, method, device=device, overrides=trial, **where)  # type: ignore[arg-type]
        figures = ("last_accuracy", "backward_transfer")
        tried.append({"settings": point, **{k: next(iter(results[k].values())) for k in figures}})
        return tried[-1]["last_accuracy"]

    best = search({key: getattr(start, key) for key in keys}, accuracy, trials)
    file = folder / "tuned.toml"
    write_bytes(file, _as_recipe(str(recipe), loaded, method, experiment | best).encode())
    return {"trials": tried, "best": best, "recipe": str(file)}


def search(start: Point, score: Callable[[Point], float], trials: int) -> Point:
    """Pattern search: multiply or divide one value by a factor, which shrinks when none helps."""
    best, factor, seen = start, _FIRST_FACTOR, [start]
    highest = score(start)
    while len(seen) < trials and factor > _FINEST_FACTOR:
        fresh = (p for p in _neighbours(best, factor) if not any(_alike(p, old) for old in seen))
        point = next(fresh, None)
        if point is None:
            factor **= 0.5
            continue
        seen.append(point)
        if (found := score(point)) > highest:
            best, highest = point, found
    return best


def _neighbours(point: Point, factor: float) -> Iterator[Point]:
    for key, value in point.items():
        for change in (1 / factor, factor):
            yield {**point, key: _moved(key, value, change)}


def _size(key: str, value: float) -> float:
    """What the search scales: for `beta`, its distance from 1. This map is its own inverse."""
    return round(max(1 - value, 0), 10) if key == "beta" else value


def _moved(key: str, value: float, factor: float) -> float:
    return _size(key, float(f"{_size(key, value) * factor:.3g}"))


def _alike(point: Point, other: Point) -> bool:
    """Rounding can bring the search back beside a point that it has tried."""
    return all(isclose(_size(k, point[k]), _size(k, other[k]), rel_tol=0.02) for k in point)


def _as_recipe(source: str, loaded: Recipe, method: str, changes: dict[str, Any]) -> str:
    parent = source if source in built_in_names() else str(Path(source).resolve())
    protocol = {key: value for key, value in changes.items() if key in Protocol.model_fields}
    own = {key: value for key, value in changes.items() if key not in protocol}
    for key, value in first_task_twins(own).items():  # In a recipe they must be spelled out.
        if key in loaded.settings | loaded.settings_for(method):
            own.setdefault(key, value)

    def lines(values: dict[str, Any]) -> str:
        pairs = ((key, value) for key, value in values.items() if value is not None)
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in pairs)

    head = lines({"extends": parent, "method": as_choice(method), **protocol})
    return f"{head}\n[methods.{json.dumps(method)}]\n{lines(own)}"
