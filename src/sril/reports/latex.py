"""The table of a report as LaTeX, no wider than the text of the `article` class."""

import re
from itertools import groupby

from sril.errors import printable
from sril.reports.runs import Section
from sril.reports.tables import HEADING, cells, records

# Widths are in em of \footnotesize. The text is 39 to 40 wide, at every font size of `article`.
WIDEST, CHARACTER, GAP, _MARK = 38, 0.5, 0.6, 1
OPENING = (
    r"% Needs \usepackage{booktabs}.",
    rf"\noindent{{\footnotesize\setlength{{\tabcolsep}}{{{GAP / 2}em}}%",
)
_NARROWEST_METHOD = 4
_WORDS = {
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


def as_latex(sections: list[Section]) -> str:
    """Online runs get a table of their own, since one with every column would be too wide."""
    kinds = ([s for s in sections if s.first["protocol"]["online"] == on] for on in (False, True))
    return "\n\\medskip\n".join(_tabular(alike) for alike in kinds if alike)


def _tabular(sections: list[Section]) -> str:
    """Empty columns are left out, a long name gets a row of its own, and notes stand below."""
    rows = [[_compact(cells(record)) for record in records(section)] for section in sections]
    every_row = [row for section_rows in rows for row in section_rows]
    notes = dict.fromkeys(row[-1] for row in every_row if row[-1])
    marks = {note: rf"\textsuperscript{{{number}}}" for number, note in enumerate(notes, start=1)}
    # The first column is the method and the last is the note; both are set apart.
    shown = [at for at in range(1, len(HEADING) - 1) if any(row[at] for row in every_row)]
    widths = [max(map(_width, column)) for column in zip(HEADING, *every_row, strict=True)]
    others = sum(widths[at] + GAP for at in shown)
    method = max(min(widths[0] + _MARK, WIDEST - others), _NARROWEST_METHOD)

    def line(name: str, row: list[str]) -> str:
        return " & ".join([name, *(escaped(row[at]) for at in shown)]) + r" \\"

    def across(text: str) -> str:
        column = f"@{{}}p{{{method + others:.1f}em}}@{{}}"
        return rf"\multicolumn{{{1 + len(shown)}}}{{{column}}}{{\raggedright {text}}} \\"

    lines = [
        *OPENING,
        rf"\begin{{tabular}}{{@{{}}p{{{method:.1f}em}}l{'r' * (len(shown) - 1)}@{{}}}}",
        r"\toprule",
        line(HEADING[0], HEADING),
    ]
    for section, section_rows in zip(sections, rows, strict=True):
        lines += [r"\midrule", across(rf"\textit{{{escaped(section.title)}}}")]
        for (label, note), its_rows in groupby(section_rows, lambda row: (row[0], row[-1])):
            name = escaped(label) + marks.get(note, "")
            if _width(label) + _MARK > method:
                lines.append(across(name))
                name = ""
            lines += [line(name, row) for row in its_rows]
    lines.append(r"\bottomrule")
    lines += [across(mark + escaped(note)) for note, mark in marks.items()]
    return "\n".join([*lines, r"\end{tabular}}", ""])


def _width(text: str) -> float:
    return CHARACTER * len(text)


def _compact(row: list[str]) -> list[str]:
    return [cell.replace(" ± ", "±") for cell in row]


def escaped(text: str) -> str:
    return re.sub(r"[\\~^<>|±[*&%$#_{}]", lambda m: _WORDS.get(m[0], "\\" + m[0]), printable(text))
