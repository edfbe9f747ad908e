"""Long lists of classes, as lines for a terminal."""

from collections.abc import Sequence

_MOST_LISTED = 200
_LINE_WIDTH = 96


def listed(items: Sequence[str]) -> list[str]:
    """Indented lines of comma-separated items. No item is split across lines."""
    shown = list(items[:_MOST_LISTED])
    if others := len(items) - len(shown):
        shown.append(f"and {others:,} more, which --json lists")
    lines: list[str] = []
    for item in shown:
        if lines and len(lines[-1]) + len(item) < _LINE_WIDTH:
            lines[-1] += f" {item},"
        else:
            lines.append(f"  {item},")
    return [*lines[:-1], lines[-1].removesuffix(",")] if lines else []
