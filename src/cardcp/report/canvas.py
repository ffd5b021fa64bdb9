"""What the report's plots share. Series differ in shape as well as colour."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREY, PALE, RED = "#1f63b5", "#d9730d", "#8a8f98", "#c4c7cd", "#c62828"
DOTTED: Any = {"color": GREY, "linewidth": 1, "linestyle": ":"}  # for reference lines
MOST_POINTS = 2500
LONGEST_LABEL = 45
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # a column may be named $x$
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Plot:
    figure: Figure
    caption: str

    def png(self) -> bytes:
        self.figure.savefig(drawn := io.BytesIO(), format="png", dpi=130)
        return drawn.getvalue()


@contextmanager
def styled() -> Iterator[None]:
    """Make and draw plots within this. A user's text may have letters that the font lacks."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def canvas(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.6, 3.6), layout="constrained")
    return figure, figure.add_subplot(xlabel=_short(xlabel), ylabel=_short(ylabel))


def finish(figure: Figure, caption: str) -> Plot:
    figure.legend(loc="outside upper center", ncols=4, columnspacing=1.0, handletextpad=0.4)
    return Plot(figure, caption)


def _short(label: str) -> str:
    return label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL - 1]}…"
