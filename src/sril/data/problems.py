"""The photos that cannot be used, and a report that stays short however many they are."""

from collections import defaultdict

from sril import progress
from sril.errors import SrilError, count

_MOST_LISTED_WHOLE = 20
_EXAMPLES_OF_A_CAUSE = 3


class Problems:
    def __init__(self) -> None:
        self.messages: list[str] = []
        self._by_cause: dict[str, list[str]] = defaultdict(list)

    def add(self, message: str, cause: str) -> None:
        """`message` names the photo. `cause` is equal for problems of one kind."""
        self.messages.append(message)
        self._by_cause[cause].append(message)

    def report(self, skip_bad: bool) -> None:
        """Warn of them, or without `skip_bad`, raise an error whose `details` hold them all."""
        if self.messages and not skip_bad:
            raise self.error("mend or remove each, or pass --skip-bad (skip_bad=True)")
        for line in self._summary():
            progress.warn(f"skipped: {line}")

    def error(self, advice: str) -> SrilError:
        message = f"{count(len(self.messages), 'photo')} cannot be used; {advice}"
        return SrilError(message, self.messages, shown=self._summary())

    def _summary(self) -> list[str]:
        if len(self.messages) <= _MOST_LISTED_WHOLE:
            return self.messages
        lines = []
        for messages in sorted(self._by_cause.values(), key=len, reverse=True):
            lines += messages[:_EXAMPLES_OF_A_CAUSE]
            if others := len(messages[_EXAMPLES_OF_A_CAUSE:]):
                lines.append(f"... and {others:,} more for the same reason")
        return lines
