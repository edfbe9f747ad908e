"""The table that `sril sort` writes, as a person hands it back with some labels filled in."""

from sril import progress
from sril.data.manifest.columns import Table
from sril.errors import SrilError, count, from_cell

_COLUMNS = ("path", "label", "status", "guess")


def is_sorted_sheet(table: Table) -> bool:
    return len(table.named(_COLUMNS)) == len(_COLUMNS)


def labelled_part(table: Table) -> Table:
    """Its paths and labels. An empty label is no mistake here: it is a photo left for later."""
    columns = table.named(_COLUMNS[:2])
    rows = [r._replace(cells=[from_cell(r.cell(c)) for c in columns]) for r in table.records]
    labelled = [row for row in rows if row.cell(1)]
    if not labelled:
        raise SrilError(f"{table.name} has no labels yet; fill in some of its `label` column")
    if left := len(rows) - len(labelled):
        progress.note(f"Passed over {count(left, 'photo')} with no label in {table.name}.")
    return Table(table.name, list(_COLUMNS[:2]), labelled, 0, table.row_noun)
