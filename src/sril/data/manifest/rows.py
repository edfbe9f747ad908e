"""The rows of a CSV file, a list, a JSON Lines file or a workbook, as cells of text."""

import csv
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import IO, Any, NamedTuple

from sril.data.archives import checked_zip
from sril.data.decode import PHOTO_SUFFIXES
from sril.data.folders import Place, is_photo, suffix_of
from sril.data.manifest.text import WESTERN, open_bytes, open_text
from sril.errors import SrilError, first_line, listing

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".xlsx")
ROWS_TO_SAMPLE = 200
_DELIMITERS = ",;\t|"
_PATH_THEN_SPACE = re.compile(rf"(?i)(.+?(?:{'|'.join(map(re.escape, PHOTO_SUFFIXES))}))\s+(.+)")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(file: Place) -> tuple[list[Row], list[str]]:
    """The rows that are not empty, and any warnings."""
    if suffix_of(file.name) == ".xlsx":
        return _workbook_rows(file), []
    with open_text(file) as text:
        read = _json_rows if suffix_of(file.name) == ".jsonl" else _delimited_rows
        rows = [row for row in read(file, text) if row.cells]
        if text.encoding != WESTERN:
            return rows, []
    return rows, [f"read {file} as Windows-1252; if its names look wrong, save it as CSV UTF-8"]


def cell_text(value: Any) -> str:
    """A cell of a workbook, a JSON record or a data frame, as a CSV file would spell it."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, default=str, ensure_ascii=False)
    return "" if value is None or (isinstance(value, float) and value != value) else str(value)


def _row(line: int, cells: Iterable[str]) -> Row:
    tidy = [cell.strip() for cell in cells]
    while tidy and not tidy[-1]:
        tidy.pop()
    return Row(line, tidy)


def _delimited_rows(file: Place, text: IO[str]) -> Iterator[Row]:
    sample = list(islice(filter(str.strip, text), ROWS_TO_SAMPLE))
    text.seek(0)
    try:
        delimiter = _delimiter(sample)
        if delimiter is None:
            yield from (_row(line, _at_spaces(each)) for line, each in enumerate(text, start=1))
            return
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            swallowed = [cell.partition("\n")[2] for cell in cells if "\n" in cell]
            parts = (part for rest in swallowed for part in re.split(f"[\n{delimiter}]", rest))
            if swallowed and any(is_photo(part.strip()) for part in parts):
                raise SrilError(f"{file}, line {reader.line_num} or above: a quote is never closed")
            yield _row(reader.line_num, cells)
    except csv.Error as error:
        raise SrilError(f"{file} is not a valid CSV file: {error}") from None


def _delimiter(sample: list[str]) -> str | None:
    """The one that sets a photo's path apart in the most rows; None if spaces do."""

    def rows_cut_by(delimiter: str) -> tuple[int, int]:
        rows = [row for row in csv.reader(sample, delimiter=delimiter) if len(row) > 1]
        return sum(any(is_photo(cell.strip(' "')) for cell in row) for row in rows), len(rows)

    best = max(_DELIMITERS, key=rows_cut_by)
    with_photos, cut = rows_cut_by(best)
    spaced = sum(bool(_PATH_THEN_SPACE.fullmatch(line.strip())) for line in sample)
    return None if not with_photos and (spaced or not cut) else best


def _at_spaces(line: str) -> list[str]:
    """`a b.jpg Oat milk` has two cells, and `a.jpg 0 1` three."""
    match = _PATH_THEN_SPACE.fullmatch(line.strip())
    if not match:
        return [line] if is_photo(line.strip()) else line.split()
    path, rest = match.groups()
    return [path, *rest.split()] if re.fullmatch(r"[-\d.\s]+", rest) else [path, rest]


def _json_rows(file: Place, text: IO[str]) -> list[Row]:
    """One object a line. Their keys make the header."""
    keys: dict[str, None] = {}
    rows = []
    for line, each in enumerate(text, start=1):
        if not each.strip():
            continue
        try:
            record = json.loads(each)
        except (ValueError, RecursionError) as error:
            raise SrilError(f"{file}, line {line}: not JSON ({first_line(error)})") from None
        if not isinstance(record, dict):
            raise SrilError(f"{file}, line {line}: each line must be one JSON object")
        keys |= dict.fromkeys(record)
        rows.append(_row(line, (cell_text(record.get(key)) for key in keys)))
    return [_row(0, keys), *rows]


def _workbook_rows(file: Place) -> list[Row]:
    """From the one visible sheet that lists photos. A formula gives its last saved value."""
    import openpyxl

    with open_bytes(file) as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions.
        checked_zip(stream, file)
        try:
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            with_photos = [sheet for sheet in visible if _lists_photos(sheet)]
            rows = list(_sheet_rows((with_photos or visible)[0]))
        except Exception as error:  # openpyxl passes on the errors of its XML and zip readers.
            raise SrilError(f"{file} is not a readable workbook: {first_line(error)}") from None
    if len(with_photos) > 1:
        sheets = listing(sheet.title for sheet in with_photos)
        raise SrilError(f"{file} lists photos on several sheets ({sheets}); keep or show only one")
    return rows


def _lists_photos(sheet: Any) -> bool:
    sample = islice(_sheet_rows(sheet), ROWS_TO_SAMPLE)
    return any(is_photo(cell) for row in sample for cell in row.cells)


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    for line, cells in enumerate(sheet.iter_rows(), start=1):
        if (row := _row(line, map(_as_shown, cells))).cells:
            yield row


def _as_shown(cell: Any) -> str:
    """The number 7 in the format 000 is shown, and saved to CSV, as 007."""
    text = cell_text(cell.value)
    if text.isdecimal() and cell.data_type == "n" and re.fullmatch("0+", cell.number_format):
        return text.zfill(len(cell.number_format))
    return text
