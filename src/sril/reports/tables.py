"""The table of a report, as rows, as CSV and as LaTeX."""

import csv
import re
from io import StringIO
from typing import Any

from sril.errors import as_cell, listing, printable
from sril.experiments.report import METRICS
from sril.reports.runs import Section, Spread, Variant

HEADING = ["Method", "Classifier", "Runs", *METRICS.values(), "Published", "Note"]
_NAMED_DEPARTURES = 3
_LATEX_WORDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "*": "{*}",
}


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
    published = variant.first["published"] or {}
    # Another method's figure is context for one run's page, but it would mislead in this row.
    own = published.get("method", "sril") == variant.first["method"]
    mean = published.get("average_accuracy", {}).get(classifier) if own else None
    if mean is None or variant.first.get("task_identity"):
        return {"published": None, "published_deviation": None, "source": "", "note": ""}
    named = listing(published.get("departures", []), _NAMED_DEPARTURES)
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


def as_latex(sections: list[Section]) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(map(_escaped, cells)) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{tabular}{llrrrrrl}",
        r"\toprule",
        line(HEADING),
    ]
    for section in sections:
        title = rf"\multicolumn{{{len(HEADING)}}}{{l}}{{\textit{{{_escaped(section.title)}}}}} \\"
        lines += [r"\midrule", title, *(line(cells(record)) for record in records(section))]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _escaped(text: str) -> str:
    return re.sub(
        r"[\\~^<>|±[*&%$#_{}]", lambda m: _LATEX_WORDS.get(m[0], "\\" + m[0]), printable(text)
    )
