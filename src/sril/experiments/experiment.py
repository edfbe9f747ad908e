"""What one run is: a recipe, a method and changes, checked and resolved before any work."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sril.data.benchmarks import DATA_SETS, PYCIL_ORDER
from sril.data.images import key_of
from sril.errors import SrilError
from sril.experiments.recipe import Protocol, Recipe, load_recipe
from sril.methods.base import MethodSettings
from sril.methods.registry import MethodChoice, source_mark
from sril.networks.backbone import Backbone
from sril.networks.catalogue import is_pretrained, new_backbone
from sril.networks.own_backbone import is_own
from sril.settings import Settings
from sril.training.execution import Precision
from sril.training.randomness import seeded


class HowToRun(Settings):
    """Settings that change the speed, the rounding or the logs, but not the experiment."""

    precision: Precision | None = None
    compile: bool | None = None
    reuse_first_task: bool = True
    reuse_embeddings: bool = True
    tensorboard: bool = False


HOW_TO_RUN = set(HowToRun.model_fields)


def changes_mark(changes: Mapping[str, Any]) -> str:
    """What keeps the default folders of runs with different `--set` apart."""
    told = sorted(item for item in changes.items() if item[0] != "tensorboard")
    return "-" + key_of(repr(told).encode()).hex()[:6] if told else ""


@dataclass(frozen=True)
class Experiment:
    name: str
    recipe: Recipe
    method: str
    order: int
    seed: int
    changes: dict[str, Any]
    protocol: Protocol
    settings: MethodSettings
    how: HowToRun

    @classmethod
    def of(
        cls,
        recipe: str,
        method: MethodChoice | None,
        order: int | None,
        seed: int,
        changes: Mapping[str, Any],
    ) -> Experiment:
        loaded = load_recipe(recipe, method)
        method = loaded.method_for(method, changes)
        how = HowToRun.parse({key: changes[key] for key in HOW_TO_RUN & changes.keys()})
        resolved = loaded.resolve(method, {k: v for k, v in changes.items() if k not in HOW_TO_RUN})
        name = Path(recipe).name.removesuffix(".toml")
        if order is None:
            order = 0 if resolved[0].class_order else loaded.order
        return cls(name, loaded, method, order, seed, dict(changes), *resolved, how)

    def require_order(self) -> None:
        if self.protocol.class_order and self.order:
            raise SrilError("class_order fixes the order, so leave --order out")
        orders = len(DATA_SETS[self.protocol.data].orders()) or 2**32
        if not (0 <= self.order < orders or self.order == PYCIL_ORDER):
            raise SrilError(
                f"the class order must be from 0 to {orders - 1}, or {PYCIL_ORDER} for PyCIL's, "
                f"not {self.order}"
            )

    def make_backbone(self, name: str, weights: str | None, image_size: int | None) -> Backbone:
        backbone = new_backbone(name, weights, image_size)
        if not self.protocol.normalise:
            backbone.spec = backbone.spec.model_copy(update={"mean": (0.0,) * 3, "std": (1.0,) * 3})
            backbone.mean, backbone.std = torch.zeros(1, 3, 1, 1), torch.ones(1, 3, 1, 1)
        return backbone

    def initial_weights(self) -> str | None:
        """A hash of the pretrained weights, whatever file or hub they come from."""
        chosen = self.settings
        if not (is_pretrained(chosen.backbone) or is_own(chosen.backbone)):
            return None
        with seeded():
            tensors = new_backbone(chosen.backbone, chosen.weights, chosen.image_size).state_dict()
        # Position embeddings are resized as they load, and machines round that differently.
        contents = (
            _roughly(tensor) if "pos" in name else tensor.numpy().tobytes()
            for name, tensor in tensors.items()
        )
        return key_of(b"".join(sorted(map(key_of, contents)))).hex()[:12]

    @property
    def shares_first_task(self) -> bool:
        """An online run cannot, since it measures its accuracy during that task."""
        return self.how.reuse_first_task and not self.protocol.online

    @property
    def header(self) -> dict[str, Any]:
        return {"method": self.method, "order": self.order, "seed": self.seed, **self._code}

    @property
    def identity(self) -> dict[str, Any]:
        """Two runs with the same identity, on the same images and weights, are one run."""
        rounding = self.how.model_dump(include={"precision", "compile"})
        in_effect = self.settings.model_dump(exclude=set(self.settings.unused()))
        return self.header | self.protocol.model_dump() | in_effect | rounding

    @property
    def folder_name(self) -> str:
        mark = changes_mark(self.changes | self._code)
        return f"{self.name}-{self.method}-order{self.order}-seed{self.seed}{mark}"

    @cached_property
    def _code(self) -> dict[str, str]:
        """An edited method must not be handed the results of its earlier self."""
        return {"method_code": mark} if (mark := source_mark(self.method)) else {}


def _roughly(tensor: Tensor) -> bytes:
    """A digest that follows the values and their order, but not their last bits."""
    values = tensor.double().flatten()
    return f"{values.norm():.3e} {values.diff().norm():.3e}".encode()
