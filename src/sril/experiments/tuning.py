"""Choosing a method's loss weights on a short sequence of tasks cut from training images."""

import json
from collections.abc import Callable, Iterator, Mapping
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
from sril.methods.registry import METHODS, MethodChoice, as_choice
from sril.parts.base import Search
from sril.parts.optimisation import FIRST_TASK_TWINS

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
    order: int | None = None,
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
    experiment = {key: value for key, value in changes.items() if key not in HOW_TO_RUN}
    protocol, start = loaded.resolve(method, experiment)
    searches = {k: each for k, each in start.searches().items() if k not in start.unused()}
    if not searches:
        others = listing(name for name, kind in METHODS.items() if kind.Settings.searches())
        raise SrilError(f"{method} has no loss weights to tune; these have: {others}")
    for key, each in searches.items():
        if getattr(start, key) == each.origin:
            raise SrilError(f"the search only scales {key}, so it may not start at {each.origin:g}")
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

    def is_allowed(point: Point) -> bool:
        try:
            start.parse(dict(start) | point)
        except SrilError:
            return False
        return True

    first = {key: getattr(start, key) for key in searches}
    best = search(first, searches, accuracy, trials, is_allowed)
    file = folder / "tuned.toml"
    write_bytes(file, _as_recipe(str(recipe), loaded, method, experiment | best).encode())
    return {"trials": tried, "best": best, "recipe": str(file)}


def search(
    start: Point,
    searches: Mapping[str, Search],
    score: Callable[[Point], float],
    trials: int,
    is_allowed: Callable[[Point], bool] = lambda _: True,
) -> Point:
    """Pattern search: multiply or divide one value by a factor, which shrinks when none helps."""
    best, factor, seen = start, _FIRST_FACTOR, [start]
    highest = score(start)

    def is_fresh(point: Point) -> bool:
        return is_allowed(point) and not any(_alike(point, old, searches) for old in seen)

    while len(seen) < trials and factor > _FINEST_FACTOR:
        point = next(filter(is_fresh, _neighbours(best, searches, factor)), None)
        if point is None:
            factor **= 0.5
            continue
        seen.append(point)
        if (found := score(point)) > highest:
            best, highest = point, found
    return best


def _neighbours(point: Point, searches: Mapping[str, Search], factor: float) -> Iterator[Point]:
    for key, value in point.items():
        origin = searches[key].origin
        for change in (1 / factor, factor):
            moved = origin + float(f"{(value - origin) * change:.3g}")
            yield {**point, key: round(moved) if isinstance(value, int) else float(f"{moved:.12g}")}


def _alike(point: Point, other: Point, searches: Mapping[str, Search]) -> bool:
    """Rounding can bring the search back beside a point that it has tried."""
    return all(
        isclose(point[key] - each.origin, other[key] - each.origin, rel_tol=0.02)
        for key, each in searches.items()
    )


def _as_recipe(source: str, loaded: Recipe, method: str, changes: dict[str, Any]) -> str:
    parent = source if source in built_in_names() else str(Path(source).resolve())
    protocol = {key: value for key, value in changes.items() if key in Protocol.model_fields}
    own = {key: value for key, value in changes.items() if key not in protocol}
    for key, twin in FIRST_TASK_TWINS.items():  # In a recipe they must be spelled out.
        if key in own and twin in loaded.settings | loaded.settings_for(method):
            own.setdefault(twin, own[key])

    def lines(values: dict[str, Any]) -> str:
        pairs = ((key, value) for key, value in values.items() if value is not None)
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in pairs)

    head = lines({"extends": parent, "method": as_choice(method), **protocol})
    return f"{head}\n[methods.{json.dumps(method)}]\n{lines(own)}"
