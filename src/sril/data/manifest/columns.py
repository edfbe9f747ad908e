"""Which row of a table is its header, and which columns hold the photos, labels and split."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from sril.data.folders import is_photo
from sril.data.listing import NoLabelsError
from sril.data.manifest.rows import ROWS_TO_SAMPLE, Row
from sril.data.splits import SplitName, are_all_splits, split_name
from sril.errors import SrilError

PATH_HEADERS = (
    *("path", "filepath", "imagepath", "photopath", "file", "photo", "image", "filename"),
    *("filepaths", "img", "imgpath", "imagename", "imagefile", "fname", "imageid"),
)
LABEL_HEADERS = (
    *("label", "labels", "labelname", "classname", "class", "category"),
    *("categoryname", "choice", "target", "classid", "labelid", "categoryid"),
)
_SPLIT_HEADERS = ("set", "subset", "dataset", "partition", "phase", "usage")
_FLAG_HEADERS = re.compile("is(train|training|val|valid|validation|test)(?:img|image)?")
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_ROW_NUMBER_HEADERS = ("", "id", "index", "idx", "no", "row", "unnamed0")
_NEVER_LABELS = ("width", "height", "caption", "url", "filesize", "score", "timestamp")
_LOOKS_LIKE_A_FILE = re.compile(r"[/\\]|\.[A-Za-z]\w{1,4}$")


def header_key(cell: str) -> str:
    """`File Name` and `file_name` are both "filename"."""
    return re.sub(r"[\W_]", "", cell.casefold())


def flag(cell: str) -> bool | None:
    return _FLAGS.get(cell.casefold())


@dataclass
class Table:
    name: str
    header: list[str]
    """Empty if there is none."""
    records: list[Row]
    path_column: int
    row_noun: str = "line"

    def error(self, row: Row, problem: str) -> SrilError:
        return SrilError(f"{self.name}, {self.row_noun} {row.line}: {problem}")

    def named(self, headers: Iterable[str]) -> list[int]:
        """The columns with these headers, in the order of `headers`."""
        return [self._keys.index(key) for key in headers if key in self._keys]

    def label_columns(self, must_be_named: bool = False) -> list[int]:
        """One column of labels, or several of 0 and 1 that are each named after a class."""
        others = [c for c in self._filled if c not in (self.path_column, self._split_column)]
        if named := [c for c in self.named(LABEL_HEADERS) if c != self.path_column]:
            return named[:1]
        others = [column for column in others if not self._numbers_the_rows(column)]
        if len(others) > 1 and all(map(self.is_one_hot, others)):
            return others
        if len(others) == 1 and not must_be_named and self._key(others[0]) not in _NEVER_LABELS:
            return others
        problem = "cannot tell which column holds the labels" if others[1:] else "no label column"
        raise NoLabelsError(
            f"{self.name}: {problem}; add a header row that names `path` and `label`"
        )

    def is_one_hot(self, column: int) -> bool:
        """Mostly 0 and 1, so that a stray value is refused with its line."""
        cells = [cell for row in self.records[:ROWS_TO_SAMPLE] if (cell := row.cell(column))]
        flags = sum(flag(cell) is not None for cell in cells)
        is_a_measure = any(cell.isdecimal() and flag(cell) is None for cell in cells)
        return column < len(self.header) and 2 * flags >= len(cells) and not is_a_measure

    def by_split(self) -> dict[str, list[Row]]:
        """The records under the word for their split, such as "val". Empty if there is no split."""
        if (column := self._split_column) is None:
            return {}
        splits: dict[str, list[Row]] = {}
        flagged = _FLAG_HEADERS.fullmatch(self._key(column))
        for row in self.records:
            if flagged and (is_set := flag(row.cell(column))) is not None:
                other = "test" if flagged[1].startswith("train") else "train"
                splits.setdefault(flagged[1] if is_set else other, []).append(row)
            elif not flagged and (parsed := _plain_split(row.cell(column))):
                splits.setdefault(parsed.word, []).append(row)
            else:
                wanted = "true or false" if flagged else "train, val or test"
                raise self.error(row, f"the split must be {wanted}, not {row.cell(column)!r:.60}")
        return splits

    @cached_property
    def _split_column(self) -> int | None:
        """`set` may mean other things, so any header but `split` needs values that are splits."""
        if named := self.named(["split"]):
            return named[0]
        for column in self._filled:
            if _FLAG_HEADERS.fullmatch(self._key(column)):
                return column
        for column in self.named(_SPLIT_HEADERS):
            if any(map(_plain_split, self._values(column))):
                return column
        unnamed = set(self._filled) - {self.path_column, *self.named(LABEL_HEADERS)}
        for column in sorted(unnamed):
            if _plain_split(self.records[0].cell(column)) and are_all_splits(self._values(column)):
                return column
        return None

    @cached_property
    def _keys(self) -> list[str]:
        return list(map(header_key, self.header))

    @cached_property
    def _filled(self) -> list[int]:
        return sorted({c for row in self.records for c, cell in enumerate(row.cells) if cell})

    def _key(self, column: int) -> str:
        return self._keys[column] if column < len(self._keys) else "?"

    def _values(self, column: int) -> set[str]:
        return {row.cell(column) for row in self.records}

    def _numbers_the_rows(self, column: int) -> bool:
        if self._key(column) not in _ROW_NUMBER_HEADERS:
            return False
        values = self._values(column)
        return len(values) == len(self.records) and all(map(str.isdecimal, values))


def as_table(name: str, rows: list[Row]) -> Table:
    """Passes over title rows, and over headers that repeat where files were joined."""
    first_photo = next((at for at, row in enumerate(rows) if any(map(is_photo, row.cells))), None)
    start = _after_named_header(rows, first_photo)
    if start is None:
        start = _first_record(rows, first_photo) if first_photo is not None else min(1, len(rows))
    header = rows[start - 1].cells if start else []
    records = [row for row in rows[start:] if row.cells != header]
    sample = records[:ROWS_TO_SAMPLE] + ([] if first_photo is None else [rows[first_photo]])
    photos = Counter(c for row in sample for c, cell in enumerate(row.cells) if is_photo(cell))
    table = Table(name, header, records, 0)
    if photos:
        named = [column for column in table.named(PATH_HEADERS) if column in photos]
        table.path_column = named[0] if named else photos.most_common(1)[0][0]
    elif records and (named := table.named([*PATH_HEADERS, "id", "idcode", "name"])):
        table.path_column = named[0]
    else:
        raise NoLabelsError(
            f"{name} lists no photos; each row needs a path, such as a.jpg, and a label"
        )
    return table


def _after_named_header(rows: list[Row], first_photo: int | None) -> int | None:
    """Where the records start, if a row names the path or label column as headers do."""
    start = None
    for at, row in enumerate(rows[:ROWS_TO_SAMPLE]):
        keys = set(map(header_key, row.cells))
        named = [not keys.isdisjoint(headers) for headers in (PATH_HEADERS, LABEL_HEADERS)]
        if any(map(is_photo, row.cells)):
            continue
        if all(named):
            return at + 1
        if any(named) and len(row.cells) > 1 and (first_photo is None or at < first_photo):
            start = at + 1
    return start


def _first_record(rows: list[Row], first_photo: int) -> int:
    """Rows just above the first photo are records too, if they have a file or one of its labels."""
    column = next(c for c, cell in enumerate(rows[first_photo].cells) if is_photo(cell))
    below = {pair for row in rows[first_photo:][:ROWS_TO_SAMPLE] for pair in enumerate(row.cells)}
    start = first_photo
    while start and len((row := rows[start - 1]).cells) > 1:
        is_repeated_header = any(row.cells == other.cells for other in rows[first_photo:])
        has_a_label = any(pair in below for pair in enumerate(row.cells) if pair[1])
        if is_repeated_header or not (has_a_label or _LOOKS_LIKE_A_FILE.search(row.cell(column))):
            break
        start -= 1
    return start


def _plain_split(cell: str) -> SplitName | None:
    parsed = split_name(cell)
    return parsed if parsed and not parsed.rest else None
