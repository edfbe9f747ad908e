"""A CSV of photo paths and labels, as spreadsheets and people save it."""

import csv
import re
import unicodedata
from collections import Counter
from io import StringIO
from itertools import islice
from pathlib import Path

import charset_normalizer

from sril.data.folders import SPLIT_NAMES, Split, is_photo, require_few_enough
from sril.errors import SrilError

LARGEST_MANIFEST_BYTES = 2**29
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_DELIMITERS = ",;\t|"
_ROWS_TO_SAMPLE = 200
_LABEL_HEADERS = ("label", "labels", "labelname", "classname", "class", "category")
_PATH_HEADERS = ("path", "filepath", "imagepath", "photopath", "file", "photo", "image", "filename")

Row = tuple[int, list[str]]
"""A line number and its cells."""


def read_manifest(path: Path, split: Split) -> list[tuple[Path, str]]:
    """Each photo with its label. Relative paths start at the manifest's folder."""
    rows = _rows(path)
    start = next((i for i, (_, cells) in enumerate(rows) if any(map(is_photo, cells))), None)
    if start is None:
        raise SrilError(
            f"{path} lists no photos; each row needs a path, such as a.jpg, and a label"
        )
    header_row = rows[start - 1][1] if start else []
    records = [row for row in rows[start:] if row[1] != header_row]
    require_few_enough(len(records))
    header = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header_row]
    path_column, label_column = _columns(path, header, records)
    if "split" in header:
        records = _in_split(path, records, header.index("split"), split)
    photos = []
    for line, cells in records:
        photo, label = _cell(cells, path_column), _cell(cells, label_column)
        if not (photo and label):
            raise SrilError(f"{path}, line {line}: the {'label' if photo else 'path'} is missing")
        if label_column < len(header) < len(cells):
            raise SrilError(
                f"{path}, line {line}: more cells than the header has; "
                "put quotes around a value that contains the separator"
            )
        photos.append((_locate(path.parent, photo), label))
    return photos


def _rows(path: Path) -> list[Row]:
    if path.stat().st_size > LARGEST_MANIFEST_BYTES:
        raise SrilError(f"{path} is larger than {LARGEST_MANIFEST_BYTES // 2**20} MiB; split it")
    decoded = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if decoded is None:
        raise SrilError(f"{path} is not text; save it as CSV UTF-8")
    text = str(decoded)

    def usable_rows(delimiter: str) -> int:
        sample = islice(csv.reader(StringIO(text, None), delimiter=delimiter), _ROWS_TO_SAMPLE)
        return sum(len(row) > 1 and any(is_photo(c.strip(' "')) for c in row) for row in sample)

    try:
        delimiter = max(_DELIMITERS, key=usable_rows)
        reader = csv.reader(StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, _tidy(cells)) for cells in reader]
    except csv.Error as error:
        raise SrilError(f"{path} is not a valid CSV file: {error}") from None
    for line, cells in rows:
        swallowed = [cell.partition("\n")[2].replace("\n", delimiter) for cell in cells]
        if any(
            is_photo(part.strip()) for rest in swallowed if rest for part in rest.split(delimiter)
        ):
            raise SrilError(f"{path}, line {line} or above: a quote is never closed")
    return [row for row in rows if row[1]]


def _tidy(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _columns(path: Path, header: list[str], records: list[Row]) -> tuple[int, int]:
    filled = {column for _, cells in records for column, cell in enumerate(cells) if cell}
    sample = records[:_ROWS_TO_SAMPLE]
    photos = Counter(column for _, cells in sample for column, c in enumerate(cells) if is_photo(c))
    named_paths = [header.index(name) for name in _PATH_HEADERS if name in header]
    path_column = next((c for c in named_paths if c in photos), photos.most_common(1)[0][0])
    named_labels = [header.index(name) for name in _LABEL_HEADERS if name in header]
    others = named_labels[:1] or sorted(filled - {path_column})
    if len(others) != 1:
        problem = "cannot tell which column holds the labels" if others else "has no label column"
        raise SrilError(f"{path}: {problem}; add a header row that names `path` and `label`")
    return path_column, others[0]


def _in_split(path: Path, records: list[Row], column: int, split: Split) -> list[Row]:
    for line, cells in records:
        if not any(_cell(cells, column).casefold() in names for names in SPLIT_NAMES.values()):
            raise SrilError(f"{path}, line {line}: the split must be train, val or test")
    for name in SPLIT_NAMES[split]:
        if chosen := [row for row in records if row[1][column].casefold() == name]:
            return chosen
    raise SrilError(f"{path} has no rows whose split is {split}")


def _locate(folder: Path, typed: str) -> Path:
    """The file that was meant, whichever system's slashes and accents the manifest has."""
    if (folder / typed).exists():
        return folder / typed
    slashed = typed.replace("\\", "/")
    spellings = [folder / unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")]
    return next((spelling for spelling in spellings if spelling.exists()), folder / typed)
