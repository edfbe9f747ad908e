"""What every part has: settings of its own, and state that it accounts for."""

from dataclasses import dataclass
from types import NoneType
from typing import Any, ClassVar, Literal, get_args, get_origin

import numpy as np
from torch import nn

from sril.networks.backbone import Backbone
from sril.settings import Settings

Preset = Literal["pretrained_defaults", "lora_defaults", "benchmark_defaults", "online_defaults"]


@dataclass(frozen=True)
class Search:
    """How `sril tune` moves a setting: `Annotated[float, Search(origin=1)]`."""

    origin: float = 0.0
    """The search multiplies the value's distance from this. A decay rate such as 0.99 takes 1."""


class PartSettings(Settings):
    """One part's settings. A method's settings inherit from those of its parts.

    The tables below add up along the inheritance, so a class lists only its own entries.
    """

    pretrained_defaults: ClassVar[dict[str, Any]] = {}
    """Replace the defaults when the backbone comes trained."""
    lora_defaults: ClassVar[dict[str, Any]] = {}
    """Replace those in turn when a LoRA delta trains."""
    benchmark_defaults: ClassVar[dict[str, Any]] = {}
    """Replace the defaults in a benchmark run, which follows a paper's protocol."""
    online_defaults: ClassVar[dict[str, Any]] = {}
    """Replace those in turn in an online run."""
    tuned: ClassVar[tuple[str, ...]] = ()
    """The settings that `sril tune` chooses."""

    @classmethod
    def preset(cls, table: Preset) -> dict[str, Any]:
        """That table, with those of all base classes beneath it."""
        tables = (vars(base).get(table, {}) for base in reversed(cls.__mro__))
        return {key: value for each in tables for key, value in each.items()}

    @classmethod
    def searches(cls) -> dict[str, Search]:
        """Each tuned setting, and how it is searched."""
        keys = (key for base in cls.__mro__ for key in vars(base).get("tuned", ()))
        return {
            key: next(
                (m for m in cls.model_fields[key].metadata if isinstance(m, Search)), Search()
            )
            for key in keys
        }

    @classmethod
    def fixed(cls) -> set[str]:
        """The settings that allow only one value, as `memory` does for `finetune`."""
        return {
            key
            for key, setting in cls.model_fields.items()
            if setting.annotation is NoneType
            or (
                get_origin(setting.annotation) is Literal and len(get_args(setting.annotation)) == 1
            )
        }

    @classmethod
    def kept_from_recipes(cls) -> set[str]:
        """The settings that a recipe's table for every method leaves as they are."""
        return cls.fixed()

    def unused(self) -> dict[str, str]:
        """The settings that the others leave without effect, each with the reason."""
        return {}

    def prepare(self, backbone: Backbone) -> None:
        """Change a new backbone as these settings ask, before the method takes it."""

    def require_room_for(self, classes: int) -> None:
        """Raise a `SrilError` if these settings cannot serve that many classes."""


class Part(nn.Module):
    """State that a method keeps about the photos taught.

    Set one as an attribute of a method, and it is saved, counted by `info` and told to `forget`.
    """

    def forget(self, new_label_of: np.ndarray, photos: set[bytes]) -> None:
        """Drop the photos with these keys, and relabel: `new_label_of[label]` is -1 to drop one."""

    @property
    def stored_images(self) -> int:
        return 0

    @property
    def stored_embeddings(self) -> int:
        return 0
