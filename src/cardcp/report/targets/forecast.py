"""A forecast's report: fan charts, and coverage by step and by period beside seasonal naive."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cardcp.metrics import forecast
from cardcp.report.canvas import BLUE, DOTTED, ORANGE, Plot, canvas, finish
from cardcp.report.formats import PRIOR, mean_size, moment, number, percent
from cardcp.report.run_results import Result
from cardcp.report.tables import ABSENT, Table
from cardcp.report.targets.base import TargetReport

NAIVE = "seasonal naive"
BANDS = {
    "": "A step",
    "path_": "The whole path",
    "total_": "The total",
    "naive_": f"A step, {NAIVE}",
}
FANS = (("path_", "whole path", "#dfe9f6"), ("", "each step", "#a9c4e6"))


class ForecastReport(TargetReport):
    region = "a band"
    groups: ClassVar = {}
    rivals: ClassVar = {NAIVE: "naive_"}
    prior_noise = f"Beyond their RMSE, {PRIOR} and {NAIVE} are evaluated as Gaussians at each step."
    row = "window"
    caveat = (
        "Windows of a series are not exchangeable, so coverage is approximate. It is an average "
        "over series and origins, and holds only while the future errs as the latest origins did."
    )

    @property
    def subject(self) -> str:
        return f"the next {self._horizon} steps of {super().subject}"

    def regions(self, calibration: Result) -> tuple[str, str]:
        return "bands", "width"

    def promise(self, calibration: Result) -> str:
        return f"the truth at {100 * (1 - calibration.metrics['alpha']):g} of every 100 steps"

    def plain_accuracy(self, result: Result) -> str:
        ours, naive = (number(result.metrics[key]) for key in ("rmse", "naive_rmse"))
        return (
            f"Its best guess was off by {ours} (the root mean square error); repeating the last "
            f"season is off by {naive}."
        )

    def against_constant(self, result: Result, prefix: str) -> str | None:
        return None

    def path_end(self, y: Any, output: int) -> tuple[str, float, str]:
        return f"{self.known.targets[0].name} at the first step", y[0], ""

    def parts(self, calibration: Result) -> Iterator[list[tuple[str, int, float]]]:
        metrics, n = calibration.metrics, calibration.metrics["n_test"]
        wholes = {"whole paths": "path", "totals": "total"}
        named = [(name, metrics[f"{key}_coverage"]) for name, key in wholes.items()]
        for each in (named, [(f"step {name}", metrics[key]) for key, name in self._steps.items()]):
            yield [(name, n, share) for name, share in each if share is not None]

    def tables(self, calibration: Result) -> Iterator[Table]:
        if not (metrics := calibration.metrics)["n_test"]:
            return

        def share(key: str) -> str:
            return ABSENT if metrics[key] is None else percent(metrics[key])

        rows = [
            [name, share(f"{key}coverage"), mean_size(metrics[f"{key}size"])]
            for key, name in BANDS.items()
        ]
        yield Table(["Band for", "Covered", "Mean width"], rows)
        for title, parts in (("Step", self._steps), ("Origins", self._periods(calibration))):
            rows = [[name, share(key), share(f"naive_{key}")] for key, name in parts.items()]
            yield Table([title, "Covered", NAIVE.capitalize()], rows)

    def model_plots(self, result: Result) -> Iterator[Plot]:
        if not self.run_results.calibrations:
            yield from self._fans(result, result)

    def calibration_plots(self, result: Result) -> Iterator[Plot]:
        for model in self.run_results.evaluations:
            if np.array_equal(model.rows.get("y", ()), result.rows["y"], equal_nan=True):
                yield from self._fans(model, result)
                break
        yield _coverage(result, "step", self._steps)
        if len(periods := self._periods(result)) > 1:
            yield _coverage(result, "origins", periods)

    @property
    def _horizon(self) -> int:
        return self.known.outputs // len(self.known.targets)

    @property
    def _steps(self) -> dict[str, str]:
        """The key of each span of steps' coverage, and its name."""
        spans = forecast.spans(self._horizon)
        return {f"coverage_step_{s[0] + 1}": _range(str(s[0] + 1), str(s[-1] + 1)) for s in spans}

    def _periods(self, result: Result) -> dict[str, str]:
        times, found = result.rows["time"], {}
        kind = self.known.time_kind(self.run_results.config["data"]["time"])
        for i, some in enumerate(forecast.periods(times), 1):
            ends = (moment(end, kind)[:16] for end in (times[some].min(), times[some].max()))
            found[f"coverage_period_{i}"] = _range(*ends)
        return found

    def _fans(self, model: Result, bands: Result) -> Iterator[Plot]:
        d, charts = len(self.known.targets), model.rows
        for i, row in enumerate(charts["chart_rows"]):
            past, j = charts["chart_past"][i, :, i % d], i % d
            label = charts["chart_labels"][i].tobytes().decode(errors="ignore").strip()
            figure, axes = canvas("steps from the origin", self.known.targets[j].name)
            axes.set_title(label, fontsize=8)
            truth = charts["y"][row, j::d]
            steps, level = np.arange(1, len(truth) + 1), 1 - bands.metrics.get("alpha", 0.05)
            for key, name, colour in FANS:
                if f"{key}lower" in bands.rows:
                    lower, upper = (bands.rows[key + end][row, j::d] for end in ("lower", "upper"))
                    axes.fill_between(steps, lower, upper, color=colour, linewidth=0, label=name)
            paths = axes.plot(steps, charts["chart_paths"][i, :, j::d].T, color=BLUE, linewidth=0.6)
            paths[0].set_label("paths")
            along, values = np.arange(1 - len(past), len(truth) + 1), [*past, *truth]
            axes.plot(along, values, ".-", color="black", lw=1, markersize=2, label="truth")
            axes.axvline(0.5, **DOTTED)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            caption = f"A test window: its past, {100 * level:g}% bands and a few paths."
            yield finish(figure, caption)


def _range(first: str, last: str) -> str:
    return first if first == last else f"{first} to {last}"


def _coverage(result: Result, label: str, parts: dict[str, str]) -> Plot:
    figure, axes = canvas(label, "coverage of a step")
    for prefix, name, style, colour in (("", "CARD", "o-", BLUE), ("naive_", NAIVE, "s--", ORANGE)):
        shares = np.array([result.metrics[prefix + key] for key in parts], float)
        axes.plot(shares, style, color=colour, markersize=4, label=name)
    axes.axhline(1 - result.metrics["alpha"], label="target", **DOTTED)
    names = [name.partition(" to ")[0] for name in parts.values()]
    axes.set_xticks(range(len(parts)), names, rotation=90 * (len(names[0]) > 4))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return finish(figure, f"Coverage by {label}. Each point runs from its label to the next.")
