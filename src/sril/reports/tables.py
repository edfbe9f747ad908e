"""The table of a report, as rows and as CSV."""

import csv
from io import StringIO
from typing import Any

from sril.errors import as_cell, listing
from sril.experiments.report import METRICS
from sril.reports.runs import Section, Spread, Variant

HEADING = ["Method", "Classifier", "Runs", *METRICS.values(), "Published", "Note"]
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
            for metric in METRICS:
                record[metric], record[f"{metric}_deviation"] = variant.spread(metric, classifier)
            found.append(record | _published(variant, classifier))
    return found


def _published(variant: Variant, classifier: str) -> dict[str, Any]:
    published = variant.first["published"]
    # Another method's figure is context for one run's page, but it would mislead in this row.
    own = published and published["method"] == variant.first["method"]
    mean = published["average_accuracy"].get(classifier) if own else None
    if mean is None or variant.first["task_identity"]:
        return {"published": None, "published_deviation": None, "source": "", "note": ""}
    named = listing(published["departures"], _NAMED_DEPARTURES)
    return {
        "published": mean,
        "published_deviation": published["deviation"].get(classifier),
        "source": published["source"],
        "note": "" if published["comparable"] else f"not comparable: {named}".rstrip(": "),
    }


def cells(record: dict[str, Any]) -> list[str]:
    """To go under `HEADING`."""
    figures = (
        "" if record[key] is None else str(Spread(record[key], record[f"{key}_deviation"]))
        for key in (*METRICS, "published")
    )
    return [record["method"], record["classifier"], str(record["runs"]), *figures, record["note"]]


def as_csv(sections: list[Section]) -> str:
    found, text = [record for section in sections for record in records(section)], StringIO()
    writer = csv.writer(text)
    writer.writerow(found[0])
    for record in found:
        writer.writerow(
            as_cell(v) if isinstance(v, str) else v and round(v, 3) for v in record.values()
        )
    return text.getvalue()
