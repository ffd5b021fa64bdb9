"""The CARD paper's figure of the toy data sets: their test rows, and one draw for each row."""

import math
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cardcp.report.canvas import BLUE, ORANGE, PALE, Plot, styled
from cardcp.report.formats import percent
from cardcp.report.run_results import Result

ACROSS = 4
ONE_MODE = ("linear", "quadratic", "loglog_linear", "loglog_cubic", "sinusoidal")


def toys_png(results: Mapping[tuple[str, str], Result]) -> bytes:
    """Draw a panel for each pair of a model and a toy."""
    across, down = min(ACROSS, len(results)), math.ceil(len(results) / ACROSS)
    with styled():
        figure = Figure(figsize=(max(3 * across, 6), 2.7 * down + 0.3), layout="constrained")
        for place, ((model, toy), result) in enumerate(results.items(), 1):
            _panel(figure.add_subplot(down, across, place), model, toy.removeprefix("toy_"), result)
        labelled = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
        legend = {label: handle for pairs in labelled for handle, label in pairs}
        figure.legend(legend.values(), legend, loc="outside upper center", ncols=4, markerscale=2)
        return Plot(figure, "").png()


def _panel(axes: Axes, model: str, toy: str, result: Result) -> None:
    order = result.rows["x"].argsort()
    x, metrics = result.rows["x"][order], result.metrics
    y, draw, mean, lower, upper = (
        result.rows[name][order, 0] for name in ("y", "draw", "mean", "lower", "upper")
    )
    axes.scatter(x, y, 14, PALE, linewidths=0, label="test rows")
    axes.scatter(x, draw, 2, BLUE, linewidths=0, label="one draw a row")
    if toy in ONE_MODE:
        axes.plot(x, mean, color=ORANGE, linewidth=1.2, label="mean")
        axes.plot(x, lower, x, upper, color="black", linewidth=0.5, label="central 95%")
    axes.set_title(
        f"{toy}, {model}\nQICE {percent(metrics['qice'])}, PICP {percent(metrics['picp'])}", size=9
    )
