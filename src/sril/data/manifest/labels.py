"""A table's rows of one split, each with its label."""

import re
from collections.abc import Collection
from typing import NamedTuple

from sril.data.listing import NoLabelsError
from sril.data.manifest.columns import Table, flag
from sril.data.manifest.rows import Row
from sril.data.splits import Split, choices, describe_split
from sril.errors import SrilError, count, listing

_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,]0+)?")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|N/D|NV|[^\W\d][\w/¡]*[!?])|#{3,}|Err:\d+")
_ROUNDED_NUMBER = re.compile(r"\d(?:[.,]\d+)?E\+\d\d")
_SEVERAL_LABELS = re.compile(r"""\[\s*(["'].*["']|\d+)\s*,.*\]|\{"choices".*\}""")
_MISSING = ("", "[]", "NaN", "<NA>", "NULL", "\\N")
_MISSING_AMONG_NUMBERS = ("nan", "na", "n/a", "null", "none")


class LabelledRows(NamedTuple):
    rows: list[tuple[Row, str]]
    split: str | None
    split_word: str | None
    warnings: list[str]


def labelled_rows(
    table: Table, columns: list[int], is_one_hot: bool, split: Split, known: Collection[str]
) -> LabelledRows:
    """`known` are the model's classes, whose spelling is never changed or refused."""
    records, word, described = table.records, None, None
    if splits := table.by_split():
        words = choices(splits, split, table.name)
        if not words:
            raise NoLabelsError(f"{table.name} has no rows whose split is {split}")
        has_labels = [w for w in words if any(r.cell(c) for r in splits[w] for c in columns)]
        word = (has_labels or words)[0]
        records, described = splits[word], describe_split(word, splits)
    if not is_one_hot:
        return LabelledRows(_from_column(table, records, columns[0], known), described, word, [])
    rows = [(row, label) for row in records if (label := _from_one_hot(table, row, columns))]
    if not rows:
        raise NoLabelsError(f"{table.name} gives no photo a class")
    left_out = len(records) - len(rows)
    warning = f"ignored {count(left_out, 'photo')} with no class in {table.name}"
    return LabelledRows(rows, described, word, [warning] if left_out else [])


def _from_one_hot(table: Table, row: Row, columns: list[int]) -> str | None:
    cells = {column: cell for column in columns if (cell := row.cell(column)) not in ("", "0")}
    if stray := [cell for cell in cells.values() if flag(cell) is None]:
        raise table.error(row, f"a class's column must hold 0 or 1, not {stray[0]!r:.60}")
    names = [table.header[column] for column, cell in cells.items() if flag(cell)]
    if len(names) > 1:
        raise table.error(row, f"several classes ({listing(names)}); a photo can have only one")
    is_roboflows_blank = names == ["Unlabeled"]
    return None if is_roboflows_blank or not names else names[0]


def _from_column(
    table: Table, records: list[Row], column: int, known: Collection[str]
) -> list[tuple[Row, str]]:
    first_rows: dict[str, Row] = {}
    for row in records:
        first_rows.setdefault(row.cell(column), row)
        if row.cell(column) and column < len(table.header) < len(row.cells):
            raise table.error(
                row,
                "more cells than the header has; "
                "put quotes around a value that contains the separator",
            )
    if set(first_rows) == {""}:
        raise NoLabelsError(str(table.error(records[0], "the label is missing")))
    words = {label for label in first_rows if not _WHOLE_NUMBER.fullmatch(label)}
    among_numbers = len(first_rows) - len(words) > 1 == len(words)
    for label, row in first_rows.items():
        if label not in known and (problem := _problem_with(label, among_numbers)):
            raise table.error(row, problem)
    names = _one_spelling_for_each_number(table, first_rows, known, all_numbers=not words)
    return [(row, names[row.cell(column)]) for row in records]


def _problem_with(label: str, among_numbers: bool) -> str | None:
    if label in _MISSING or (among_numbers and label.casefold() in _MISSING_AMONG_NUMBERS):
        return f"the label is missing ({label})" if label else "the label is missing"
    if _SPREADSHEET_ERROR.fullmatch(label):
        return f"the label is a spreadsheet's error, {label}"
    if _ROUNDED_NUMBER.fullmatch(label):
        return f"a spreadsheet has rounded the label to {label}; format the column as text"
    if _SEVERAL_LABELS.fullmatch(label):
        return f"several classes ({label:.60}); a photo can have only one"
    return None


def _one_spelling_for_each_number(
    table: Table, labels: Collection[str], known: Collection[str], all_numbers: bool
) -> dict[str, str]:
    """`1.0` is the class `1`, unless it stands among names such as `1.5`. `01` may be another."""
    names = {label: label for label in labels}
    spellings: dict[str, str] = {}
    for label in labels:
        if label in known or not (number := _WHOLE_NUMBER.fullmatch(label)):
            continue
        if all_numbers or number[1] in labels or number[1] in known:
            names[label] = number[1]
        twin = spellings.setdefault(names[label].lstrip("0"), names[label])
        if twin != names[label]:
            raise SrilError(
                f"{table.name} has the labels {twin} and {names[label]}; "
                "spell them alike if they are one class, or more differently if not"
            )
    return names
