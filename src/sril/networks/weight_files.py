"""Reading a backbone's tensors out of a checkpoint, however its training script wrapped them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from sril.errors import SrilError, listing


def backbone_tensors(file: Path, expected: Collection[str]) -> dict[str, Tensor]:
    """The file's tensors, under the names in `expected` if they only differ by a prefix.

    Lightning's `model.`, a wrapper's `backbone.` and an enclosing dictionary are all prefixes.
    Whatever lies outside the prefix, such as a head or an optimiser's state, is left out.
    """
    tensors = dict(_flattened(timm.models.load_state_dict(str(file), weights_only=True)))
    matches = Counter(
        name[:start] for name in tensors for start in _part_starts(name) if name[start:] in expected
    )
    most = max(matches.values(), default=0)
    if most < len(expected) / 2:  # timm may yet know these names as the original authors'.
        return tensors
    prefixes = sorted(prefix for prefix, found in matches.items() if found == most)
    first, *others = (_under(prefix, tensors) for prefix in prefixes)
    if prefixes[0] and not all(_same(first, other, expected) for other in others):
        raise SrilError(f"it holds several such networks, under {listing(prefixes)}; save only one")
    return first


def _flattened(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in state.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")


def _part_starts(name: str) -> list[int]:
    return [0, *(index + 1 for index, character in enumerate(name) if character == ".")]


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _same(first: dict[str, Tensor], other: dict[str, Tensor], names: Collection[str]) -> bool:
    return all(first[name].equal(other[name]) for name in first.keys() & other.keys() & {*names})
