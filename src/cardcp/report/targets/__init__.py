"""What a report says and draws for each kind of target."""

from cardcp.report.run_results import RunResults
from cardcp.report.targets.base import TargetReport
from cardcp.report.targets.classification import ClassificationReport
from cardcp.report.targets.forecast import ForecastReport
from cardcp.report.targets.multilabel import MultilabelReport
from cardcp.report.targets.regression import RegressionReport

REPORTS: dict[str, type[TargetReport]] = {
    "regression": RegressionReport,
    "classification": ClassificationReport,
    "multilabel": MultilabelReport,
    "forecast": ForecastReport,
}


def target_report(run_results: RunResults) -> TargetReport:
    return REPORTS[run_results.preprocessing.task](run_results)
