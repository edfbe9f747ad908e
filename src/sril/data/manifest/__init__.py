"""A manifest: a table of photos and their labels, as people, spreadsheets and tools save it."""

from collections.abc import Collection

from sril.data.folders import Place, require_few_enough, stem_of
from sril.data.listing import Listing
from sril.data.manifest.columns import Table, as_table
from sril.data.manifest.labels import labelled_rows
from sril.data.manifest.locate import locate
from sril.data.manifest.rows import MANIFEST_SUFFIXES, read_rows
from sril.data.manifest.sorted_sheet import is_sorted_sheet, labelled_part
from sril.data.splits import Split

__all__ = ["MANIFEST_SUFFIXES", "read_manifest"]

_ROBOFLOW, _TINY_IMAGENET = "_classes.csv", "val_annotations.txt"


def read_manifest(
    file: Place, split: Split, known_classes: Collection[str], must_name_labels: bool = False
) -> Listing:
    """With `must_name_labels`, the second of two columns is not taken to be the labels."""
    rows, warnings = read_rows(file)
    table = as_table(str(file), rows)
    require_few_enough(len(table.records))
    if is_sorted_sheet(table):
        table = labelled_part(table)
    columns, is_one_hot = _label_columns(file.name.casefold(), table, must_name_labels)
    chosen = labelled_rows(table, columns, is_one_hot, split, known_classes)
    for row, _ in chosen.rows:
        if not row.cell(table.path_column):
            raise table.error(row, "the path is missing")
    typed = [row.cell(table.path_column) for row, _ in chosen.rows]
    places = locate(file, typed, chosen.split_word or stem_of(file.name))
    photos = [(place, label) for place, (_, label) in zip(places, chosen.rows, strict=True)]
    return Listing(photos, f"labels in {file}", chosen.split, (*warnings, *chosen.warnings))


def _label_columns(file_name: str, table: Table, must_be_named: bool) -> tuple[list[int], bool]:
    """The columns, and whether they are one-hot. Two tools' files are known by their names."""
    if file_name == _TINY_IMAGENET and not table.header:
        return [1], False
    if file_name == _ROBOFLOW:  # Any word may be a class here, and there may be only one.
        classes = [column for column in range(len(table.header)) if column != table.path_column]
        if classes and all(map(table.is_one_hot, classes)):
            return classes, True
    columns = table.label_columns(must_be_named)
    return columns, len(columns) > 1
