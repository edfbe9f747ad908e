"""A table for a paper: methods down, protocols across, and the best of each column in bold."""

from collections.abc import Mapping
from textwrap import wrap

from sril.errors import SrilError, unknown
from sril.experiments.report import METRICS, ONLINE_METRICS
from sril.reports.latex import CHARACTER, GAP, OPENING, WIDEST, escaped
from sril.reports.runs import Section, Spread

Column = tuple[str, dict[str, Spread]]
"""A protocol's heading, and each method's figure."""
_MOST_COLUMNS = 5
_FIGURE = 5.4
"""The width in em of a bold mean and its deviation."""
_ROOMY_CHARACTER = 1.15 * CHARACTER


def paper_table(sections: list[Section], metric: str, labels: Mapping[str, str]) -> str:
    """`labels` rename methods and protocols. Over five protocols continue in a table below."""
    if metric not in METRICS | ONLINE_METRICS:
        raise unknown("metric", metric, METRICS | ONLINE_METRICS)
    names = {name for s in sections for name in (s.title, *(v.label for v in s.variants))}
    for name in labels.keys() - names:
        raise unknown("method or protocol", name, names)
    columns = [_column(section, metric, labels) for section in sections if metric in section.first]
    if not columns:
        raise SrilError(f"only online runs have {metric}, and none of these is online")
    blocks = (columns[at : at + _MOST_COLUMNS] for at in range(0, len(columns), _MOST_COLUMNS))
    tables = (_tabular(block, lower_is_better=metric == "forgetting") for block in blocks)
    about = f"% {metric}, in per cent: the mean and the sample deviation.\n"
    return about + "\n\\medskip\n".join(tables)


def _column(section: Section, metric: str, labels: Mapping[str, str]) -> Column:
    figures = {}
    for variant in section.variants:
        if (name := labels.get(variant.label, variant.label)) in figures:
            raise SrilError(f"two methods of {section.title} are labelled {name!r}")
        figures[name] = variant.spread(metric)
    return labels.get(section.title, section.title), figures


def _tabular(columns: list[Column], lower_is_better: bool) -> str:
    methods = list(dict.fromkeys(name for _, figures in columns for name in figures))
    longest = _ROOMY_CHARACTER * max(map(len, ["Method", *methods]))
    method_width = min(longest, WIDEST - len(columns) * (_FIGURE + GAP))
    heading_width = (WIDEST - method_width) / len(columns) - GAP
    rows = [[_wrapped(name, method_width, "l")] for name in methods]
    for _, figures in columns:
        best = (min if lower_is_better else max)(round(each.mean, 2) for each in figures.values())
        for row, name in zip(rows, methods, strict=True):
            row.append(_cell(figures[name], best) if name in figures else "--")
    heading = ["Method", *(_wrapped(title, heading_width, "c") for title, _ in columns)]
    head, *body = (" & ".join(row) + r" \\" for row in (heading, *rows))
    begin = rf"\begin{{tabular}}{{@{{}}l{'c' * len(columns)}@{{}}}}"
    lines = [*OPENING, begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}}", ""])


def _cell(figure: Spread, best: float) -> str:
    mean = f"{figure.mean:.2f}".replace("-", "$-$")
    if round(figure.mean, 2) == best:
        mean = rf"\textbf{{{mean}}}"
    return mean if figure.deviation is None else rf"{mean}{{\tiny$\pm${figure.deviation:.2f}}}"


def _wrapped(text: str, width: float, alignment: str) -> str:
    lines = [*map(escaped, wrap(text, round(width / _ROOMY_CHARACTER)))]
    joined = r"\\".join(lines)
    return rf"\shortstack[{alignment}]{{{joined}}}" if lines[1:] else joined
