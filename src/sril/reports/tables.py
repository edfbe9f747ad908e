"""The table of a report, as rows and as CSV."""

import csv
from collections.abc import Iterable
from io import StringIO
from itertools import compress
from typing import Any

from sril.errors import as_cell, listing
from sril.experiments.published import caveat
from sril.experiments.report import METRICS, ONLINE_METRICS
from sril.reports.runs import Section, Spread, Variant

_FIGURES = METRICS | ONLINE_METRICS | {"published": "Published"}
HEADING = ["Method", "Classifier", "Runs", *_FIGURES.values(), "Note"]
_NAMED_DEPARTURES = 3


def records(section: Section) -> list[dict[str, Any]]:
    """One for each variant and classifier."""
    found = []
    for variant in section.variants:
        for classifier in variant.classifiers:
            record = {
                "protocol": section.title,
                "method": variant.label,
                "classifier": classifier,
                "runs": len(variant.runs),
            }
            record |= _spreads(variant, classifier, METRICS) | _published(variant, classifier)
            found.append(record | _spreads(variant, classifier, ONLINE_METRICS))
    return found


def _spreads(variant: Variant, classifier: str, metrics: Iterable[str]) -> dict[str, Any]:
    """The mean and the deviation of each of these metrics that the runs have."""
    spreads: dict[str, Any] = {}
    for metric in filter(variant.first.__contains__, metrics):
        spreads[metric], spreads[f"{metric}_deviation"] = variant.spread(metric, classifier)
    return spreads


def _published(variant: Variant, classifier: str) -> dict[str, Any]:
    published = variant.first["published"]
    # Another method's figure is context for one run's page, but it would mislead in this row.
    own = published and published["method"] == variant.first["method"]
    mean = published["average_accuracy"].get(classifier) if own else None
    if mean is None or variant.first["task_identity"]:
        return {"published": None, "published_deviation": None, "source": "", "note": ""}
    named = listing(published["departures"], _NAMED_DEPARTURES)
    departure = "" if published["comparable"] else f"not comparable: {named}".rstrip(": ")
    return {
        "published": mean,
        "published_deviation": published["deviation"].get(classifier),
        "source": published["source"],
        "note": departure or caveat(published, classifier),
    }


def cells(record: dict[str, Any]) -> list[str]:
    """To go under `HEADING`."""
    figures = (
        "" if record.get(key) is None else str(Spread(record[key], record[f"{key}_deviation"]))
        for key in _FIGURES
    )
    return [record["method"], record["classifier"], str(record["runs"]), *figures, record["note"]]


def rows_of(found: list[dict[str, Any]]) -> list[list[str]]:
    """A heading, then the cells of one section's records, with online metrics if it has them."""
    absent = [title for metric, title in ONLINE_METRICS.items() if metric not in found[0]]
    shown = [title not in absent for title in HEADING]
    return [list(compress(row, shown)) for row in (HEADING, *map(cells, found))]


def as_csv(sections: list[Section]) -> str:
    found, text = [record for section in sections for record in records(section)], StringIO()
    writer = csv.DictWriter(text, max(found, key=len))
    writer.writeheader()
    for record in found:
        writer.writerow(
            {k: as_cell(v) if isinstance(v, str) else v and round(v, 3) for k, v in record.items()}
        )
    return text.getvalue()
