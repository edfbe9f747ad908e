"""Lists of results that a notebook shows as a table."""

from dataclasses import fields
from html import escape
from typing import Any

_MOST_ROWS = 50


class Table[Row](list[Row]):
    """An ordinary list of dataclasses. `pandas.DataFrame` takes one as it is."""

    def _repr_html_(self) -> str:
        shown = self[:_MOST_ROWS]
        names = [each.name for row in shown[:1] for each in fields(row) if each.repr]  # type: ignore[arg-type]
        names = [name for name in names if any(getattr(row, name) is not None for row in shown)]
        rows = [names, *([getattr(row, name) for name in names] for row in shown)]
        return as_html(rows) + f"<p>{len(shown):,} of {len(self):,} rows</p>"


def as_html(rows: list[list[Any]]) -> str:
    """The first row is the heading."""
    lines = [
        "".join(f"<{tag}>{escape(_text(cell))}</{tag}>" for cell in row)
        for number, row in enumerate(rows)
        for tag in ["td" if number else "th"]
    ]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, tuple | dict):
        return " ".join(map(_text, value.values() if isinstance(value, dict) else value))
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
