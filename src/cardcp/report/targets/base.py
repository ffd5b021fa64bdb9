"""The sentences and plots that depend on the kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from cardcp.report.canvas import Plot
from cardcp.report.formats import PRIOR, percent
from cardcp.report.run_results import Result, RunResults
from cardcp.report.tables import Table, elided


class TargetReport(ABC):
    """The defaults are for a discrete target, whose regions are sets.

    Attributes:
        region: The plain words for a region.
        baseline: The prefix of the metrics that are compared with a constant prediction's.
        groups: The axis labels of coverage by group.
        notes: What a reader must know of the metrics.
        rivals: The names of further columns beside f_φ's, and their metrics' prefixes.
        prior_noise: The sentence on how f_φ is given a distribution.
        row: The word for one row of data.
        caveat: What coverage does not promise.
    """

    region = "a short list of answers"
    baseline = "prior_"
    groups: ClassVar[dict[str, str]] = {
        "decile": "decile of the prediction",
        "size": "fifth of the rows, by size",
    }
    notes: ClassVar[tuple[str, ...]] = ()
    rivals: ClassVar[dict[str, str]] = {}
    prior_noise = f"Beyond its RMSE, {PRIOR} is evaluated as a Gaussian of one width."
    row = "row"
    caveat = (
        "Coverage is an average over rows, not a promise for each one, and it holds only for rows "
        "that are exchangeable with the calibration rows. On other rows the model can be sure and "
        "wrong, so cardcp-predict gives each row a novelty p-value, which is small if the row is "
        "unlike them."
    )

    def __init__(self, run_results: RunResults) -> None:
        self.run_results, self.known = run_results, run_results.preprocessing

    @property
    def subject(self) -> str:
        """What is predicted."""
        return elided([target.name for target in self.known.targets], 3)

    def regions(self, calibration: Result) -> tuple[str, str]:
        """Return the field's words for a calibration's regions, and for their measure."""
        return "sets", "size"

    def promise(self, calibration: Result) -> str:
        """Return what a region is meant to hold."""
        return f"the truth for {100 * (1 - calibration.metrics['alpha']):g} of every 100 rows"

    def outcome(self, calibration: Result) -> str:
        """Return how the regions did, as the words before "of n test rows"."""
        return f"covered {percent(calibration.metrics['coverage'])}"

    def plain_accuracy(self, result: Result) -> str:
        """Compare the point prediction with a constant, for a reader who knows no metric."""
        n, metrics = result.metrics["n_test"], result.metrics
        right, usual = (round(n * metrics[key]) for key in ("accuracy", "constant_accuracy"))
        return (
            f"Its best guess was right for {right:,}; always giving the commonest answer is right "
            f"for {usual:,}."
        )

    def against_constant(self, result: Result, prefix: str) -> str | None:
        """Return both metrics if the point prediction is no better than a constant."""
        ours, constant = result.metrics[f"{prefix}accuracy"], result.metrics["constant_accuracy"]
        return f"accuracy {percent(ours)} against {percent(constant)}" if ours <= constant else None

    def path_end(self, y: Any, output: int) -> tuple[str, float, str]:
        """Return the axis label of one output's reverse process, its truth, and any remark."""
        return self.known.targets[output].name, y[output], ""

    def parts(self, calibration: Result) -> Iterator[list[tuple[str, int, float]]]:
        """Yield further families of subsets for the verdict, each as (name, rows, coverage)."""
        yield from ()

    def tables(self, calibration: Result) -> Iterator[Table]:
        """Yield further tables of a calibration, for the terminal and the page."""
        yield from ()

    def label_text(self, y: Any) -> str:
        """Return one row's class or labels as text. Only discrete targets need it."""
        raise NotImplementedError

    def set_text(self, calibration: Result, row: int) -> str:
        """Return a test row's set as text. Only discrete targets need it."""
        raise NotImplementedError

    @abstractmethod
    def model_plots(self, result: Result) -> Iterator[Plot]: ...

    @abstractmethod
    def calibration_plots(self, result: Result) -> Iterator[Plot]: ...
