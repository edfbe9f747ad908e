"""One check that any method, built in or a researcher's own, behaves as a learner must."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sril import progress
from sril.conformance.checks import CHECKS
from sril.conformance.subject import Subject
from sril.errors import SrilError, count, first_line
from sril.methods.registry import MethodChoice, choose_for_photos


def check(method: MethodChoice, **settings: Any) -> list[str]:
    """Run every check on small made-up images, on the CPU, and return what they showed.

    Raises `SrilError` with each check that fails. `settings` change the quick ones that it uses.
    """
    name, passed, failed = choose_for_photos(method, settings), [], {}
    Subject(name, Path(), settings).learner()  # A mistaken setting is no failure of the method.
    with progress.bar(f"Checking {name}", len(CHECKS)) as advance:
        for each in CHECKS:
            title = each.__name__.replace("_", " ")
            with TemporaryDirectory() as scratch:
                subject = Subject(name, Path(scratch), settings)
                try:
                    each(subject)
                except Exception as error:  # Whatever the method's own code raises.
                    failed[title] = error
                else:
                    passed.append(
                        title + (f" (skipped: {subject.skipped})" if subject.skipped else "")
                    )
            advance(1)
    if failed:
        details = [f"{title}: {first_line(error)}" for title, error in failed.items()]
        problem = SrilError(f"{name} fails {count(len(failed), 'check')}", details)
        raise problem from next(iter(failed.values()))
    return passed
