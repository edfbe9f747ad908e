"""Suites: grids of runs, as TOML."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from pydantic import Field

from sril.errors import SrilError, listing, unknown
from sril.experiments.experiment import HOW_TO_RUN, Experiment
from sril.experiments.recipe import Protocol, built_in_names, load_recipe, read_toml
from sril.methods.registry import choose_method, method_named
from sril.settings import Settings

_BUILT_IN = Path(__file__).with_name("suites")
MOST_RUNS = 10_000


class Grid(Settings):
    recipes: list[str] = Field(min_length=1)
    methods: list[str | None] = Field([None], min_length=1)
    """None is the recipe's own."""
    orders: list[int | None] = Field([None], min_length=1)
    """None is the recipe's own."""
    seeds: list[int] = Field([1], min_length=1)
    set: dict[str, Any] = Field(default_factory=dict)
    vary: dict[str, list[Any]] = Field(default_factory=dict)

    @property
    def size(self) -> int:
        axes: list[Any] = [self.recipes, self.methods, self.orders, self.seeds, *self.vary.values()]
        return prod(map(len, axes))


class Suite(Grid):
    description: str = ""
    also: list[dict[str, Any]] = Field(default_factory=list)
    """More grids, each the first with some keys replaced."""

    def grids(self) -> list[Grid]:
        first = self.model_dump(exclude={"description", "also"})
        others = (
            {**first, **more, "set": {**self.set, **more.get("set", {})}} for more in self.also
        )
        return [Grid.parse(values, "suite key") for values in (first, *others)]


@dataclass(frozen=True)
class Job:
    """One run, and the name or path by which another process finds its recipe."""

    experiment: Experiment
    recipe: str


def suite_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_suite(name: str) -> tuple[Suite, Path]:
    """The suite, and the folder that its paths start from."""
    path = _BUILT_IN / f"{name}.toml" if name in suite_names() else Path(name).expanduser()
    if not path.is_file():
        if path.suffix == ".toml":
            raise SrilError(f"the suite file {path} does not exist")
        raise unknown("suite", name, suite_names())
    return Suite.parse(read_toml(path), "suite key"), path.parent.resolve()


def jobs_of(
    name: str, methods: Sequence[str], orders: Sequence[int], changes: Mapping[str, Any]
) -> list[Job]:
    """The suite's distinct runs, narrowed to any `methods` and `orders`, with `changes` on top."""
    suite, folder = load_suite(name)
    grids = suite.grids()
    if sum(grid.size for grid in grids) > MOST_RUNS:
        raise SrilError(f"{name} has more than {MOST_RUNS:,} runs; split it")
    if empty := [key for grid in grids for key, values in grid.vary.items() if not values]:
        raise SrilError(f"vary.{empty[0]} lists no values")
    jobs = [job for grid in grids for job in _expanded(grid, folder, changes)]
    taken = {key for job in jobs for key in _keys_of(job.experiment.method)}
    for key in {key for grid in grids for key in (*grid.set, *grid.vary, *changes)} - taken:
        raise unknown("setting", key, taken)
    for kind, wanted in (("method", [*map(choose_method, methods)]), ("order", orders)):
        present = {getattr(job.experiment, kind) for job in jobs}
        for absent in {*wanted} - present:
            raise SrilError(
                f"{name} has no {kind} {absent}; it has {listing(map(str, sorted(present)))}"
            )
        jobs = [job for job in jobs if not wanted or getattr(job.experiment, kind) in wanted]
    distinct: dict[str, Job] = {}
    for job in jobs:
        distinct.setdefault(repr(job.experiment.identity), job)
    names = [job.experiment.folder_name for job in distinct.values()]
    if len({*names}) < len(names):
        raise SrilError(f"{name} has different recipes or methods of the same name; rename one")
    return list(distinct.values())


def _keys_of(method: str) -> set[str]:
    settings = method_named(method).Settings
    return {*settings.model_fields, *Protocol.model_fields, *HOW_TO_RUN} - settings.fixed()


def _expanded(grid: Grid, folder: Path, changes: Mapping[str, Any]) -> Iterator[Job]:
    for recipe, method, values in product(grid.recipes, grid.methods, product(*grid.vary.values())):
        if recipe not in built_in_names() and (
            recipe.endswith(".toml") or (folder / recipe).is_file()
        ):
            recipe = str(folder / recipe)
        method = method and choose_method(method, folder)
        asked = {**grid.set, **dict(zip(grid.vary, values, strict=True)), **changes}
        keys = _keys_of(load_recipe(recipe, method).method_for(method, asked))
        experiment = _plainest(recipe, method, {k: v for k, v in asked.items() if k in keys})
        for order, seed in product(grid.orders, grid.seeds):
            chosen = experiment.order if order is None else order
            yield Job(replace(experiment, order=chosen, seed=seed), recipe)


def _plainest(recipe: str, method: str | None, changes: dict[str, Any]) -> Experiment:
    """Without changes that change nothing, so that suites share the folder of a common run."""
    experiment = Experiment.of(recipe, method, None, 1, changes)
    for key in [key for key in changes if key not in HOW_TO_RUN]:
        try:
            plainer = Experiment.of(
                recipe, method, None, 1, {k: v for k, v in experiment.changes.items() if k != key}
            )
        except SrilError:  # The other changes need this one.
            continue
        if (plainer.identity, plainer.protocol) == (experiment.identity, experiment.protocol):
            experiment = plainer
    return experiment
