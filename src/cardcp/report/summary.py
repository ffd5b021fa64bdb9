"""The table of a model's metrics and the sentences about it, for the terminal and the page."""

from collections.abc import Mapping
from typing import Any

from cardcp.report.abstaining import abstains, promise
from cardcp.report.formats import PRIOR, number, percent
from cardcp.report.metric_names import FINDS_ERRORS, Metric, model_metrics
from cardcp.report.run_results import RunResults
from cardcp.report.tables import ABSENT, Dim, Table
from cardcp.report.targets import target_report


def comparison(run_results: RunResults) -> Table:
    """Return f_φ beside the model, which has a column for each evaluation."""
    columns: list[tuple[str, str, Mapping[str, Any]]] = []
    name = run_results.model_name
    for result in run_results.evaluations:
        if run_results.has_prior and (not columns or "input" in result.metrics):
            rows_name = f", {result.metrics['input']}" if columns else ""
            rivals = target_report(run_results).rivals | {PRIOR: "prior_"}
            columns += [(own + rows_name, key, result.metrics) for own, key in rivals.items()]
        if name:
            in_title = result is run_results.evaluations[0] and "input" in result.metrics
            ending = "" if in_title else result.name
            columns.append((f"{name}, {ending}" if ending else name, "", result.metrics))
    rows = []
    for key, metric in model_metrics(each.metrics for each in run_results.evaluations).items():
        # Where f_φ is the whole model, a metric need not have its prefix.
        values = [m.get(prefix + key, None if name else m.get(key)) for _, prefix, m in columns]
        if any(value is not None for value in values):
            rows.append([metric.label, *(written(metric, v) for v in values), Dim(metric.meaning)])
    return Table(["", *(title for title, _, _ in columns), ""], rows, words=(0, len(columns) + 1))


def written(metric: Metric, value: float | None) -> str:
    return ABSENT if value is None else percent(value) if metric.share else number(value)


def remarks(run_results: RunResults) -> list[str]:
    """Return what a reader must know to read the table."""
    result, report = run_results.evaluations[0], target_report(run_results)
    metrics, said = result.metrics, [*report.notes]
    if metrics.get("constant_rmse") == 0:
        return ["Warning: the target is the same in every row, so there is nothing to learn."]
    if metrics.get("prior_crps") is not None:
        said.append(report.prior_noise)
    if (kept := metrics.get("denoiser_kept")) is not None:
        fate = "kept" if kept else "dropped, so the diffusion samples the closed form"
        said.append(f"The learned denoiser was {fate}.")
        if (gain := metrics.get("denoiser_gain")) is not None:
            said[-1] += f" On held-out rows, its gain over the closed form was {percent(gain)}."
    aurocs = {name: metrics[k] for k, name in FINDS_ERRORS.items() if metrics.get(k) is not None}
    if len(aurocs) > 1:
        ranked = sorted(aurocs, key=aurocs.__getitem__, reverse=True)
        listed = ", ".join(f"{name} {aurocs[name]:.4f}" for name in ranked)
        said.append(f"AUROC for finding errors, best first: {listed}.")
    prefix = report.baseline if run_results.has_prior else ""
    if not metrics["n_test"]:
        said.append("No rows were held out for testing, so there are no metrics.")
    elif shown := report.against_constant(result, prefix):
        said.append(
            f"{PRIOR if prefix else 'The best guess'} is no better than a constant ({shown}). "
            "Either x says little about the average of y, or training failed."
        )
    return said


def in_plain_words(run_results: RunResults) -> list[str]:
    """Say what the model gives and how it did, to a reader who knows none of the methods."""
    result, report = run_results.evaluations[0], target_report(run_results)
    said = [f"For each new {report.row}, the model gives a best guess of {report.subject}."]
    if run_results.calibrations and abstains(first := run_results.calibrations[0].metrics):
        said[0] += f" It declines to answer where it is unsure. {promise(first)}"
    elif run_results.calibrations:
        said[0] += (
            f" It also gives {report.region}, which is meant to hold "
            f"{report.promise(run_results.calibrations[0])}. That is for {report.row}s like "
            "those that it learned from, taken together: it is no promise for any one."
        )
    if n := result.metrics["n_test"]:
        said.append(
            f"After training, it was tried on {n:,} {report.row}s. {report.plain_accuracy(result)}"
        )
    return said
