"""Matching a task's description in words to those that a model was taught."""

from typing import Any

from sril.data.names import class_name
from sril.errors import SrilError, unknown

OPTION = "--task TEXT (task=...)"


def tidy(descriptor: Any) -> str:
    return class_name(descriptor, "task descriptor")


def task_index(known: list[str], descriptor: Any, may_be_new: bool = False) -> int:
    """Case and spacing are ignored. A new task's index is the one that it will get."""
    keys, wanted = [_key(each) for each in known], _key(tidy(descriptor))
    if wanted not in keys and not may_be_new:
        raise unknown("task", tidy(descriptor), known)
    return [*keys, wanted].index(wanted)


def refuse_task(descriptor: Any) -> None:
    if descriptor is not None:
        raise SrilError(f"this model takes no task; leave {OPTION} out")


def _key(descriptor: str) -> str:
    return descriptor.casefold().replace(" ", "")
