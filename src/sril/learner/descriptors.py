"""Finding a task from its description in words."""

from typing import Any

from sril.errors import SrilError, listing
from sril.learner.state import Record
from sril.methods.registry import METHODS, method_named
from sril.runtime.tasks import OPTION, task_index


def find(record: Record, descriptor: Any, may_be_new: bool) -> int | None:
    """The task's index, ignoring case and spacing. None for a method that takes no task."""
    if not method_named(record.method).needs_identity:
        if descriptor is not None:
            others = listing(name for name, method in METHODS.items() if method.needs_identity)
            raise SrilError(
                f"the method {record.method} takes no task; leave {OPTION} out, "
                f"or make a model with one of {others}"
            )
        return None
    known = [task.descriptor for task in record.known_tasks]
    if descriptor is None:
        options = f"; it knows {listing(map(repr, known))}" if known else ""
        raise SrilError(f"the method {record.method} works by task, so give {OPTION}{options}")
    return task_index(known, descriptor, may_be_new)
