"""Class names: one spelling for each, whichever way it was typed or stored."""

import unicodedata
from collections.abc import Iterable
from numbers import Real
from typing import Any

from sril.errors import SrilError

LONGEST_NAME = 500
MOST_CLASSES = 50_000
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff"))


def class_name(label: Any, kind: str = "class name") -> str:
    """Text in composed Unicode with tidy spacing; a whole number as its digits."""
    if getattr(label, "ndim", None) == 0:
        label = label.item()
    if isinstance(label, Real) and not isinstance(label, bool) and float(label).is_integer():
        label = int(label)  # type: ignore[call-overload]
    if not isinstance(label, str | int):
        raise SrilError(f"a label must be text or a whole number, not {label!r:.60}")
    name = tidy_name(str(label))
    if not 0 < len(name) <= LONGEST_NAME:
        raise SrilError(f"a {kind} needs 1 to {LONGEST_NAME} characters, not {len(name)}")
    if any(unicodedata.category(character) == "Cs" for character in name):
        raise SrilError(f"the {kind} {name!a} is not valid Unicode; rename it")
    return name


def tidy_name(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def require_distinct(names: Iterable[str]) -> None:
    """Refuse names that differ only in case: they are more often a slip than two classes."""
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        spellings.setdefault(name.casefold(), []).append(name)
    if len(spellings) > MOST_CLASSES:
        raise SrilError(f"{len(spellings):,} classes is past the limit of {MOST_CLASSES:,}")
    clashes = [" and ".join(map(repr, alike)) for alike in spellings.values() if len(alike) > 1]
    if clashes:
        raise SrilError(
            f"class names differ only in case: {'; '.join(clashes)}; "
            "spell them alike if they are one class, or more differently if not"
        )
