"""Matplotlib figures in one style, as inline SVG or as PDF."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO, StringIO
from typing import Any

_STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a user's name stays a dollar sign.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": "medium",
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": "small",
    "lines.markersize": 4,
    "pdf.fonttype": 42,
}


@contextmanager
def styled() -> Iterator[None]:
    from matplotlib import rc_context

    with rc_context(_STYLE):
        yield


def new_figure(height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((9, height), layout="constrained")


def whole_ticks(axis: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def as_svg(figure: Any) -> str:
    drawing = StringIO()
    figure.savefig(
        drawing, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )
    return "<svg" + drawing.getvalue().partition("<svg")[2]


def as_pdf(figure: Any) -> bytes:
    drawing = BytesIO()
    figure.savefig(drawing, format="pdf", metadata={"CreationDate": None})
    return drawing.getvalue()
