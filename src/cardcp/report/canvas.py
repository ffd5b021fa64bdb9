"""What the report's figures share. Series differ in shape as well as colour."""

from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREY, PALE, RED = "#1f63b5", "#d9730d", "#8a8f98", "#c4c7cd", "#c62828"
MOST_TARGETS = 3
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


def canvas(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.6, 3.6), layout="constrained")
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel)


def finish(figure: Figure, caption: str) -> Plot:
    figure.legend(loc="outside upper center", ncols=4, columnspacing=1.0, handletextpad=0.4)
    return Plot(figure, caption)
