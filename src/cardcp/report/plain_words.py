"""The top of a run's page, for a reader who knows the data and none of the methods."""

from cardcp.report.run_results import Result, RunResults
from cardcp.report.summary import Table
from cardcp.report.targets import target_report

EXAMPLES = 5


def sentences(run_results: RunResults) -> list[str]:
    """Say what a prediction is, what it promises, and how it did."""
    result, report = run_results.evaluations[0], target_report(run_results)
    n = result.metrics["n_test"]
    said = f"For each new row, the model gives a best guess of {report.subject}."
    if calibration := _shown(run_results):
        said += (
            f" It also gives {report.a_region}, which is meant to hold "
            f"{report.promise(calibration)}. That is for rows like those that it learned from, "
            "taken together: it is no promise for any one."
        )
        split = any(run_results.config["data"].get(key) for key in ("time", "group"))
        if split or (n and calibration.metrics["chance_low"] is None):
            said += " Here it is an aim and not a guarantee, as Coverage explains below."
    if not n:
        return [said]
    tried = f"After training, it was tried on {n:,} rows. {report.plain_accuracy(result)}"
    return [said, f"{tried} {report.plain_outcome(calibration)}" if calibration else tried]


def examples(run_results: RunResults) -> Table:
    """Return the first test rows: the truth, the best guess, and what was kept around it."""
    result, calibration = run_results.evaluations[0], _shown(run_results)
    if not calibration or not result.metrics["n_test"]:
        return Table([], [])
    report, count = target_report(run_results), min(EXAMPLES, len(result.rows["y"]))
    found = (report.example(result, calibration, row) for row in range(count))
    lines = [[*cells, "yes" if held else "no"] for cells, held in found]
    return Table(["Truth", "Best guess", report.region.capitalize(), "Held?"], lines)


def _shown(run_results: RunResults) -> Result | None:
    """Return the first calibration that was tested on the model's own test rows."""
    return next((each for each in run_results.calibrations if "input" not in each.metrics), None)
