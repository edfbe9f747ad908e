"""Finding a task from its description in words."""

from typing import Any

from sril.data.names import class_name
from sril.errors import SrilError, listing, unknown
from sril.learner.state import Record
from sril.methods.registry import METHODS, method_named

_OPTION = "--task TEXT (task=...)"


def tidy(descriptor: Any) -> str:
    return class_name(descriptor, "task descriptor")


def find(record: Record, descriptor: Any, may_be_new: bool) -> int | None:
    """The task's index, ignoring case and spacing. None for a method that takes no task."""
    if not method_named(record.method).needs_identity:
        if descriptor is not None:
            others = listing(name for name, method in METHODS.items() if method.needs_identity)
            raise SrilError(
                f"the method {record.method} takes no task; leave {_OPTION} out, "
                f"or make a model with one of {others}"
            )
        return None
    known = [task.descriptor for task in record.known_tasks]
    if descriptor is None:
        options = f"; it knows {listing(map(repr, known))}" if known else ""
        raise SrilError(f"the method {record.method} works by task, so give {_OPTION}{options}")
    keys, wanted = [_key(each) for each in known], _key(tidy(descriptor))
    if wanted not in keys and not may_be_new:
        raise unknown("task", tidy(descriptor), known)
    return [*keys, wanted].index(wanted)


def _key(descriptor: str) -> str:
    return descriptor.casefold().replace(" ", "")
