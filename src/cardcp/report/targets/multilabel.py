"""The report of several labels a row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cardcp.report.canvas import BLUE, DOTTED, PALE, Plot, canvas, finish
from cardcp.report.formats import percent, shortened
from cardcp.report.run_results import Result
from cardcp.report.targets.base import TargetReport

MOST_NAMED, MOST_PLOTTED = 6, 20  # labels


class MultilabelReport(TargetReport):
    baseline = ""  # f_φ alone is not meant to get whole sets right
    notes = ("Accuracy and NLL are of whole sets, whose labels f_φ takes one by one.",)

    @property
    def subject(self) -> str:
        return f"which of {self.known.outputs} labels it has"

    def promise(self, calibration: Result) -> str:
        share = f"{100 * (1 - calibration.metrics['alpha']):g}"
        if calibration.metrics["method"] == "risk":
            return f"on average {share}% of a row's true labels"
        return f"all the true labels for {share} of every 100 rows"

    def outcome(self, calibration: Result) -> str:
        metrics = calibration.metrics
        return (
            f"are meant to hold {self.promise(calibration)}. They held "
            f"{percent(1 - metrics['risk'])} of a row's true labels on average, and all of them "
            f"for {percent(metrics['all_labels_coverage'])}"
        )

    def label_text(self, y: Any) -> str:
        names = [self.known.targets[place].name for place in y.nonzero()[0]]
        return shortened(names[:MOST_NAMED], len(names)) or "none"

    def set_text(self, calibration: Result, row: int) -> str:
        return self.label_text(calibration.rows["members"][row])

    def model_plots(self, result: Result) -> Iterator[Plot]:
        rows = result.rows
        figure, axes = canvas("a label's chance", "share that are true")
        chance, true = rows["chance"].ravel(), rows["y"].ravel()
        bins = np.minimum(chance * 10, 9).astype(int)
        points = [(chance[bins == i].mean(), true[bins == i].mean()) for i in np.unique(bins)]
        axes.plot(*np.transpose(points), "o-", color=BLUE, markersize=4, label="test rows")
        axes.axline((1, 1), slope=1, label="ideal", **DOTTED)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
        yield finish(figure, "All labels of all test rows, in ten bins of their chance.")

    def calibration_plots(self, result: Result) -> Iterator[Plot]:
        y, members = result.rows["y"], result.rows["members"]
        figure, axes = canvas("labels in the set", "test rows")
        true, kept = (np.unique(mask.sum(1), return_counts=True) for mask in (y, members))
        axes.bar(*true, color=PALE, label="truth")
        axes.bar(*kept, color=BLUE, width=0.4, label="calibrated")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        yield finish(figure, "The sizes of the sets, beside the numbers of true labels.")

        shown = (-y.sum(0)).argsort(stable=True)[: min(MOST_PLOTTED, y.any(0).sum())]
        figure, axes = canvas("label, commonest first", "in the set when it is true")
        recalls = (y & members).sum(0)[shown] / y.sum(0)[shown]
        axes.plot(recalls, "o", color=BLUE, label="test rows")
        axes.axhline(1 - result.metrics["alpha"], label="1 - alpha", **DOTTED)
        names = [self.known.targets[place].name[:14] for place in shown]
        axes.set_xticks(range(len(shown)), names, rotation=90)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        yield finish(figure, "No single label has a guarantee. Rare ones are missed most.")
