"""The one place where a method's settings are decided."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sril.errors import SrilError
from sril.methods.base import MethodSettings
from sril.methods.registry import method_named
from sril.networks.catalogue import DEFAULT_VIT, is_pretrained, is_vit
from sril.parts.optimisation import FIRST_TASK_TWINS, WITHOUT_EFFECT_ON_A_DELTA

Values = Mapping[str, Any]
_LORA_RANK = 16
_SMALLEST_FOR_A_VIT = 98
"""The side of the smallest pictures that DINOv2 was trained on."""


class RecipeSettings(NamedTuple):
    shared: Values
    """The recipe's table for every method. It may hold settings that this one lacks."""
    own: Values
    """Its tables for this method and its plug-ins."""
    online: bool = False


class Layer(NamedTuple):
    source: str
    values: Values


def layers_of(method: str, overrides: Values, recipe: RecipeSettings | None = None) -> list[Layer]:
    """What lies over the method's defaults, lowest first. The last to name a setting decides it."""
    kind = method_named(method).Settings
    shared, own, online = recipe or RecipeSettings({}, {})
    taken = kind.model_fields.keys() - kind.kept_from_recipes()
    shared = {key: value for key, value in shared.items() if key in taken}
    for_photos = (
        _lora_for_photos(overrides) if method_named(method).with_lora and not recipe else {}
    )
    asked = {**for_photos, **shared, **own, **overrides}
    backbone = asked.get("backbone", kind.model_fields["backbone"].default)

    def preset(values: Values) -> Values:
        return {key: value for key, value in values.items() if key not in kind.fixed()}

    def cover_first_task(values: Values) -> Values:
        twins = (twin for key, twin in FIRST_TASK_TWINS.items() if key in values)
        return preset({twin: None for twin in twins if twin in kind.model_fields})

    pretrained = kind.preset("pretrained_defaults") if is_pretrained(str(backbone)) else {}
    lora = kind.preset("lora_defaults") if asked.get("lora_rank") else {}
    benchmark = kind.preset("benchmark_defaults") if recipe else {}
    return [
        Layer("the defaults for a pretrained backbone", preset(pretrained)),
        Layer("the defaults for a LoRA delta", preset({**for_photos, **lora})),
        Layer("the defaults for a benchmark", preset(benchmark)),
        Layer("the defaults for an online run", kind.preset("online_defaults") if online else {}),
        Layer("the recipe", {**cover_first_task({**shared, **own}), **shared}),
        Layer("the recipe's table for the method", own),
        Layer("an override", {**cover_first_task(overrides), **overrides}),
    ]


def _lora_for_photos(overrides: Values) -> Values:
    """A delta on a ViT, unless what was asked for only suits a network that trains whole."""
    defaults = {"backbone": DEFAULT_VIT, "lora_rank": _LORA_RANK}
    if "lora_rank" in overrides:
        return defaults if overrides["lora_rank"] else {}
    if overrides.keys() & WITHOUT_EFFECT_ON_A_DELTA:
        return {}
    if "backbone" in overrides:
        return defaults if is_vit(str(overrides["backbone"]), overrides.get("weights")) else {}
    side = overrides.get("image_size")
    too_small = isinstance(side, int) and side < _SMALLEST_FOR_A_VIT
    return {} if too_small or overrides.get("weights") else defaults


def source_of(key: str, layers: list[Layer]) -> str:
    """Where a setting's value came from, in words."""
    sources = (layer.source for layer in reversed(layers) if key in layer.values)
    return next(sources, "the method's defaults")


def resolve_settings(
    method: str, overrides: Values, recipe: RecipeSettings | None = None
) -> MethodSettings:
    """The method's settings, with a `recipe` for a benchmark run.

    Raises `SrilError` for a setting that is unknown, out of range, or asked for in vain.
    """
    kind, layers = method_named(method).Settings, layers_of(method, overrides, recipe)
    values = {key: value for layer in layers for key, value in layer.values.items()}
    sources = {key: source_of(key, layers) for key in values.keys() - overrides.keys()}
    settings = kind.parse(values, f"{method} setting", sources)
    # A recipe's table is at fault only if it is idle by itself, and not through what others set.
    own = recipe.own if recipe else {}
    asked = overrides.keys() | (own.keys() & kind.parse(own).unused().keys())
    for key in asked & settings.unused().keys():
        unasked = {k: v for layer in layers[:-2] for k, v in layer.values.items()}
        if getattr(settings, key) != unasked.get(key, kind.model_fields[key].default):
            raise SrilError(
                f"{key} has no effect on {method}, which has {settings.unused()[key]}; leave it out"
            )
    return settings
