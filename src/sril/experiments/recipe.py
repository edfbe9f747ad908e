"""Recipes: a protocol and settings, as TOML."""

import tomllib
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from sril.data.benchmarks import DATA_SETS
from sril.data.conditions import Condition
from sril.errors import SrilError, listing, unknown
from sril.methods.base import MethodSettings
from sril.methods.registry import (
    METHODS,
    PLUGINS,
    MethodChoice,
    choose_method,
    method_named,
    setting_names,
    under_identity,
)
from sril.methods.resolver import RecipeSettings, resolve_settings
from sril.parts.optimisation import TrainingSettings
from sril.settings import Settings

_BUILT_IN = Path(__file__).with_name("recipes")
_MEASUREMENTS = 50
_SCHEDULE = {*TrainingSettings.online_defaults, "lr_drops", "lr_drop_factor", "first_lr_drops"}


class Protocol(Settings):
    data: str
    first_classes: int | None = Field(None, ge=1)
    increment: PositiveInt | tuple[PositiveInt, ...] | None = None
    """The size of every later task, or of each."""
    conditions: tuple[Condition, ...] = ()
    """In place of those two: a task for each, with every class and its own share of the images."""
    domains: tuple[str, ...] = ()
    """In place of those two: a task for each of these folders, which all hold every class."""
    class_order: tuple[int | str, ...] = ()
    """The classes in the order taught, by name or by their number in the data set."""
    shots: int | None = Field(None, ge=1)
    """How many training images a class keeps in each task after the first."""
    imbalance: float | None = Field(None, gt=0, le=1)
    """The share of its training images that the rarest class keeps."""
    imbalance_ranks: Literal["shuffled", "ordered"] = "shuffled"
    """Whether the seed picks the rare classes, or they are the last to be taught."""
    task_identity: bool = False
    """Whether prediction is told the task."""
    online: bool = False
    """Whether each image is seen once."""
    measurements: int = Field(_MEASUREMENTS, ge=1)
    """How many times an online run measures its accuracy."""
    tasks: int | None = Field(None, ge=1)
    """Stop after this many tasks."""
    classes: int | None = Field(None, ge=1)
    """Stop after this many classes."""
    validation: float = Field(0.0, ge=0, lt=1)
    """Score on this share of the training images, in place of the test images."""
    stream: bool = False
    """Decode class folders' photos as they are needed, and crop them as ImageNet's are."""
    bicubic_crop: bool = False
    """Resize and crop images as the papers on pretrained ViTs do."""
    normalise: bool = True
    """False gives the backbone pixels from 0 to 1, whatever it was pretrained with."""
    keep_models: bool = Field(False, exclude=True)
    """Keep the model after each task. It changes no result, so is no part of an identity."""
    class_level: int | None = Field(None, ge=1, exclude=True)
    """Which level of folders holds the classes. A run records the labels that this leads to."""

    @field_validator("data")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in DATA_SETS:
            raise unknown("data set", name, DATA_SETS)
        return name

    @model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if self.conditions and self.domains:
            raise ValueError("give conditions or domains, not both")
        kind, listed = ("domain", self.domains) if self.domains else ("condition", self.conditions)
        if len(set(listed)) < len(listed):
            raise ValueError(f"a {kind} is listed twice")
        for key in ("first_classes", "increment"):
            if listed and getattr(self, key):
                raise ValueError(f"each {kind} is a task with every class, so leave {key} out")
            if not listed and not getattr(self, key):
                raise ValueError(f"recipe key {key!r} is missing")
        if self.imbalance_ranks != "shuffled" and not self.imbalance:
            raise ValueError("imbalance_ranks has no effect without imbalance")
        if self.measurements != _MEASUREMENTS and not self.online:
            raise ValueError("measurements has no effect without online")
        return self

    @property
    def scenario(self) -> str:
        """What changes from task to task."""
        return next((key for key in ("conditions", "domains") if getattr(self, key)), "classes")

    def task_ends(self, available: int) -> list[int]:
        """How many classes are known after each task. The last task may be smaller."""
        last = self.classes or available
        first = self.first_classes or last
        if not first <= last <= available:
            raise SrilError(
                f"the data has {available} classes, which does not suit "
                f"first_classes = {first} and classes = {last}"
            )
        if not self.increment:
            ends = [last] * len(self.conditions or self.domains)
        elif isinstance(self.increment, int):
            ends = [*range(first, last, self.increment), last]
        else:
            ends = list(accumulate(self.increment, initial=first))
            if ends[-1] > available:
                raise SrilError(
                    f"first_classes and increment add up to {ends[-1]} classes, "
                    f"but the data has {available}"
                )
            ends = list(dict.fromkeys(min(end, last) for end in ends))
        return ends[: self.tasks]


class Published(Settings):
    source: str
    recipe: str
    """The recipe whose method, protocol and settings the figures hold for."""
    training_images: int | None
    average_accuracy: dict[str, float] = Field(default_factory=dict)
    deviation: dict[str, float] = Field(default_factory=dict)
    rivals: dict[str, float] = Field(default_factory=dict)
    """Other methods' final accuracy."""


class Recipe(Protocol):
    description: str = ""
    extends: str | None = None
    method: str = "sril"
    order: int = Field(0, ge=0)
    """The class order of a run that asks for none."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """For every method that has them."""
    methods: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For one method each."""
    published: Published | None = None

    def method_for(self, asked: MethodChoice | None, overrides: Mapping[str, Any]) -> str:
        """The version of the method that suits the protocol, as `task-joint` or `class-lwf` do."""
        name = choose_method(asked or self.method)
        if overrides.get("online", self.online):
            return method_named(name).when_online or under_identity(name, False)
        stated = self.task_identity if "task_identity" in self.model_fields_set else None
        return under_identity(name, overrides.get("task_identity", stated))

    def settings_for(self, method: str) -> dict[str, Any]:
        """The host's table, each plug-in's, and then that of the very combination."""
        host, *plugins = method.split("+")
        names = method_named(host).shares_table_with or host, host, *plugins, method
        tables = (self.methods.get(name, {}) for name in names)
        return {key: value for table in tables for key, value in table.items()}

    def resolve(self, method: str, overrides: Mapping[str, Any]) -> tuple[Protocol, MethodSettings]:
        """The protocol and the method's settings, each with its share of `overrides`."""
        kind = method_named(method)
        own = kind.Settings.model_fields
        for key in overrides.keys() - own.keys() - Protocol.model_fields.keys():
            raise unknown(f"{method} setting", key, [*own, *Protocol.model_fields])
        protocol = {key: overrides.get(key, getattr(self, key)) for key in Protocol.model_fields}
        if overrides.get("domains") or overrides.get("conditions"):  # They replace the split.
            protocol |= {key: overrides.get(key) for key in ("first_classes", "increment")}
        if kind.needs_identity:
            if not overrides.get("task_identity", True):
                raise SrilError(f"{method} is always told the task; leave task_identity out")
            protocol["task_identity"] = True
        asked = {key: value for key, value in overrides.items() if key in own}
        parsed, shared, tables = Protocol.parse(protocol), self.settings, self.settings_for(method)
        if parsed.online and not self.online:
            shared, tables = _without_schedule(shared), _without_schedule(tables)
        settings = resolve_settings(method, asked, RecipeSettings(shared, tables, parsed.online))
        if parsed.online:
            _require_one_pass(method, settings)
        return parsed, settings


def _without_schedule(table: dict[str, Any]) -> dict[str, Any]:
    """A schedule that was written for many epochs gives way to an online run's."""
    return {
        key: _without_schedule(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if key not in _SCHEDULE
    }


def _require_one_pass(method: str, settings: MethodSettings) -> None:
    if not settings.learns_online:
        able = (name for name, kind in METHODS.items() if kind.Settings.learns_online)
        raise SrilError(
            f"{method} needs a task's images all at once, so it cannot run with online = true; "
            f"these can: {listing(able)}"
        )
    for key, needed in (("epochs", 1), ("first_epochs", 1), ("holdout", 0), ("classifier", "cnn")):
        if (value := getattr(settings, key)) not in (None, needed):
            raise SrilError(
                f"online = true trains the head on each image once, so leave {key} = {value} out"
            )


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_recipe(name: str, method: MethodChoice | None = None) -> Recipe:
    """A built-in recipe by name, or a TOML file. It may have settings for an outside `method`."""
    if method:
        choose_method(method)
    recipe = Recipe.parse(_values(name, Path(), ()), "recipe key")
    tables = {}
    for key, values in recipe.methods.items():
        full_name = key if key in PLUGINS else choose_method(key)
        kind = PLUGINS[key].Options if key in PLUGINS else method_named(full_name).Settings
        kind.parse(values, f"{key} setting")
        tables[full_name] = values
    for key in recipe.settings.keys() - setting_names():
        raise unknown("setting", key, setting_names())
    return recipe.model_copy(update={"methods": tables})


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise SrilError(f"{path} is not valid TOML in UTF-8: {error}") from None


def _values(name: str, folder: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    path = _BUILT_IN / f"{name}.toml" if name in built_in_names() else folder / name
    if not path.is_file():
        if path.suffix == ".toml":
            raise SrilError(f"the recipe file {path} does not exist")
        raise unknown("recipe", name, built_in_names())
    if path.resolve() in extended_by:
        raise SrilError(f"{path} extends itself")
    values = read_toml(path)
    if isinstance(values.get("method"), str):
        values["method"] = choose_method(values["method"], path.parent)
    if not isinstance(values.get("extends"), str):
        return values
    base = _values(values["extends"], path.parent, (*extended_by, path.resolve()))
    goes_online = values.get("online") and not base.get("online")
    return _merged(_without_schedule(base) if goes_online else base, values)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged
