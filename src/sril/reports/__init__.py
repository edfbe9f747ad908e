"""Tables and figures from many finished runs."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from sril import progress
from sril.errors import SrilError
from sril.files import write_bytes
from sril.pages import write_page
from sril.plots import as_pdf, as_svg, styled
from sril.reports import tables
from sril.reports.figures import ANALYSES
from sril.reports.latex import as_latex
from sril.reports.paper import paper_table
from sril.reports.runs import Section, find_runs, sections_of

_MARK = ".sril-report"


def report(
    *folders: str | PathLike[str],
    out: str | PathLike[str] = "report",
    metric: str = "average_accuracy",
    labels: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """Write the page, the tables and the figures of the runs under `folders`.

    `paper.tex` shows `metric`, with the methods and protocols in `labels` renamed.
    Returns the table: a record for each protocol, method and classifier.
    """
    place = Path(out).expanduser()
    require_report_folder(place)
    sections = sections_of(find_runs(Path(folder).expanduser() for folder in folders))
    for_a_paper = paper_table(sections, metric, labels or {})
    place.mkdir(parents=True, exist_ok=True)
    mark = place / _MARK
    earlier = set(mark.read_text().split()) if mark.exists() else set()
    mark.touch()
    with styled(), progress.bar("Drawing", len(sections)) as advance:
        parts = []
        for number, section in enumerate(sections, start=1):
            parts.append(
                {
                    "section": section,
                    "records": tables.records(section),
                    "figures": _draw(section, number, place),
                }
            )
            advance(1)
    write_bytes(place / "table.csv", tables.as_csv(sections).encode("utf-8-sig"))
    write_bytes(place / "table.tex", as_latex(sections).encode())
    write_bytes(place / "paper.tex", for_a_paper.encode())
    runs = [run for section in sections for variant in section.variants for run in variant.runs]
    write_page(
        place / "report.html",
        "comparison.html",
        rows_of=tables.rows_of,
        parts=parts,
        runs=runs,
    )
    drawn = {figure["file"] for part in parts for figure in part["figures"]}  # type: ignore[attr-defined]
    for stale in place.glob("*.pdf"):
        if stale.name in earlier - drawn:
            stale.unlink()
    write_bytes(mark, "\n".join(sorted(drawn)).encode())
    progress.note(f"The page, the tables and the figures are in {place}.")
    return [record for section in sections for record in tables.records(section)]


def require_report_folder(place: Path) -> None:
    if place.is_file() or (any(place.glob("[!.]*")) and not (place / _MARK).exists()):
        raise SrilError(f"{place} is in use and holds no report; choose another --out")


def _draw(section: Section, number: int, place: Path) -> list[dict[str, str]]:
    drawn, slug = [], re.sub(r"[^a-z0-9]+", "-", section.title.lower())[:60]
    for analysis in ANALYSES:
        if (figure := analysis.draw(section)) is not None:
            file = f"{number}-{slug}-{analysis.name}.pdf"
            write_bytes(place / file, as_pdf(figure))
            figure.set_layout_engine("none")  # The first drawing laid it out.
            drawn.append(
                {
                    "title": analysis.title,
                    "caption": analysis.caption,
                    "svg": as_svg(figure),
                    "file": file,
                }
            )
    return drawn
