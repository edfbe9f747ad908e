"""From a method's defaults and the user's overrides to its settings."""

from collections.abc import Mapping
from typing import Any

from sril.methods.base import MethodSettings
from sril.methods.registry import method_named
from sril.methods.trained import first_task_twins
from sril.networks.catalogue import is_pretrained


def resolve_settings(
    method: str, given: Mapping[str, Any], benchmark: bool = False
) -> MethodSettings:
    """The method's settings: the paper's, then those that suit the use, then the caller's."""
    kind = method_named(method).Settings
    backbone = given.get("backbone", kind.model_fields["backbone"].default)
    defaults = dict(kind.pretrained_defaults) if is_pretrained(str(backbone)) else {}
    defaults |= {key: None for key in first_task_twins(given) if key in kind.model_fields}
    if benchmark:
        defaults |= kind.benchmark_defaults
    defaults = {key: value for key, value in defaults.items() if key not in kind.fixed()}
    return kind.parse({**defaults, **given}, f"{method} setting")
