"""The report of a classification."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cardcp.report.canvas import BLUE, DOTTED, ORANGE, RED, Plot, canvas, finish
from cardcp.report.formats import PRIOR, shortened
from cardcp.report.run_results import Result, RunResults
from cardcp.report.targets.base import TargetReport


class ClassificationReport(TargetReport):
    groups: ClassVar = {
        "decile": "decile of the top probability",
        "size": "classes in the set",
        "class": "true class",
    }

    @property
    def subject(self) -> str:
        return super().subject if self.known.features else "its class"  # images or logits

    def path_end(self, y: Any, output: int) -> tuple[str, float, str]:
        return f"y of class {self.label_text(y)}", 1, " Those that end at 1 draw the true class."

    def label_text(self, y: Any) -> str:
        return str(self.known.target.names[y])

    def set_text(self, calibration: Result, row: int) -> str:
        """List the classes, likeliest first."""
        names = [self.label_text(place) for place in calibration.rows["members"][row] if place >= 0]
        return shortened(names, int(calibration.rows["size"][row]))

    def model_plots(self, result: Result) -> Iterator[Plot]:
        yield _reliability(self.run_results, result)

    def calibration_plots(self, result: Result) -> Iterator[Plot]:
        yield _set_sizes(result)


def _reliability(run_results: RunResults, result: Result) -> Plot:
    figure, axes = canvas("confidence in the top class", "accuracy")
    series = [("prior_", PRIOR, ORANGE, "s--"), ("", run_results.model_name, BLUE, "o-")]
    for prefix, label, colour, style in series:
        if not label or f"{prefix}confidence" not in result.rows:
            continue
        confidence, right = (result.rows[prefix + name] for name in ("confidence", "top_is_right"))
        groups = np.array_split(confidence.argsort(), min(10, len(right)))
        points = np.array([(confidence[group].mean(), right[group].mean()) for group in groups])
        axes.plot(*points.T, style, color=colour, markersize=4, label=label)
    axes.axline((1, 1), slope=1, label="ideal", **DOTTED)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return finish(
        figure, "Test rows in ten equal groups. Points below the dotted line are overconfident."
    )


def _set_sizes(result: Result) -> Plot:
    figure, axes = canvas("classes in the set", "test rows")
    sizes, covered = result.rows["size"].astype(int), result.rows["covered"]
    hits = np.bincount(sizes[covered], minlength=sizes.max() + 1)
    misses = np.bincount(sizes) - hits
    places = np.arange(len(hits))
    axes.bar(places, hits, color=BLUE, label="covered")
    axes.bar(places, misses, bottom=hits, color="white", edgecolor=RED, hatch="///", label="missed")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlim(sizes.min() - 1, sizes.max() + 1)
    return finish(figure, "The sizes of the sets. A larger set marks a harder row.")
