"""Finding the results of all runs under a folder, and the jobs that left none."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cardcp import files
from cardcp.errors import CardcpError
from cardcp.report.sweep.published import published
from cardcp.report.sweep.results import Entry, Gap, SweepResults, data_label
from cardcp.runs.folder import RunFolder
from cardcp.runs.settings import CALIBRATION, SAMPLING, Settings, select
from cardcp.runs.sweep_labels import labels
from cardcp.runs.sweep_records import Record, latest_records

CALIBRATION_METRICS = ("method", "score", "alpha", "coverage", "size", "n_test")
UNFINISHED = {
    "waiting": "It has not started.",
    "running": "It is still running, or was killed.",
    "stopped": "It was stopped. Run the same command again.",
}


def sweep_results(parent: Path) -> SweepResults:
    """Return the results under `parent`. A copy of a run counts once."""
    folders, above = list(_folders_under(parent)), parent.absolute()
    # The records of one data set's jobs lie beside its folder, not in it.
    records = [record for record in latest_records(above.parent)[0] if record.data == above.name]
    configs, problems = {}, list[str]()
    for folder in folders:
        more, unreadable = latest_records(folder)
        records, problems = records + more, problems + unreadable
        try:
            if (run := RunFolder(folder)).started:
                configs[run] = run.read_config()
        except CardcpError as error:
            problems.append(str(error))

    undone = [record for record in records if record.state != "done"]
    gaps, explained = [*map(_gap, undone)], {(r.data, r.model, r.split) for r in undone}
    entries: dict[tuple[Any, ...], Entry] = {}
    for (run, config), label in zip(configs.items(), labels([*configs.values()]), strict=True):
        names, split = (data_label(config), config["model"]["kind"]), str(config["data"]["split"])
        if not (run.path / "metrics.json").exists() and (*names, split) not in explained:
            gaps.append(Gap(*names, "missing", f"run={run.path}", "It has not finished."))
        try:
            for e in [*_evaluations(run, config, *label), *_calibrations(run, config, *label)]:
                key = e.data, e.model, e.calibration, e.input, e.metrics.get("alpha")
                entries.setdefault((*key, split, config["seed"]), e)
        except CardcpError as error:
            problems.append(str(error))
    calibrations = [entry for entry in entries.values() if entry.calibration]
    evaluations = [entry for entry in entries.values() if not entry.calibration]
    return SweepResults(calibrations, evaluations, gaps, problems)


def _folders_under(folder: Path) -> Iterator[Path]:
    """Yield a folder and all below it, but nothing inside a run."""
    yield folder
    if not RunFolder(folder).started:
        for child in sorted(folder.glob("[!.]*")):
            if child.is_dir() and not child.is_symlink():
                yield from _folders_under(child)


def _gap(record: Record) -> Gap:
    state = "missing" if record.state in UNFINISHED else record.state
    reason = UNFINISHED.get(record.state, record.reason)
    return Gap(record.data, record.model, state, record.job, reason)


def _evaluations(run: RunFolder, config: Settings, data: str, model: str) -> Iterator[Entry]:
    """An evaluation with another sampler, or on other rows, counts as another data set."""
    split = config["data"]["split"]
    for path in run.path.glob("metrics.json"):
        metrics = _read(path, "n_test")
        yield Entry(
            data, model, split, metrics | published(config, metrics["n_test"]), run=run.path
        )
    for path in _results(run, "evaluation"):
        yield Entry(f"{data}, {path.parent.name}", model, split, _read(path, "n_test"))


def _calibrations(run: RunFolder, config: Settings, data: str, model: str) -> Iterator[Entry]:
    for path in _results(run, "calibration"):
        metrics = _read(path, *CALIBRATION_METRICS)
        asked = _read(path.with_name("calibrator.json"), *CALIBRATION, *SAMPLING)
        name = _calibration_name(config, asked, metrics)
        split, rows = config["data"]["split"], asked.get("input") or ""
        yield (entry := Entry(data, model, split, metrics, name, rows))
        for other in sorted(run.path.glob("evaluation/[!.]*")):
            if (check := other / path.relative_to(run.path)).exists():
                label, metrics = f"{data}, {other.name}", _read(check, *CALIBRATION_METRICS)
                yield entry._replace(data=label, metrics=metrics)


def _results(run: RunFolder, parent: str) -> list[Path]:
    """Return our metrics files. A user's own has no `n_test`, and no rows file beside it."""
    return [
        path
        for path in sorted(run.path.glob(f"{parent}/[!.]*/metrics.json"))
        if path.with_name("rows.safetensors").exists() or b'"n_test"' in path.read_bytes()
    ]


def _calibration_name(config: Settings, asked: Settings, metrics: dict[str, Any]) -> str:
    method, score = metrics["method"], metrics["score"]
    usual = select(config, SAMPLING) | {"method.kind": method, "score.kind": score}
    usual |= {"alpha": metrics["alpha"], "empty": "never", "method.exact": True}
    usual |= {"method.folds": 5, "method.delta": 0.1}
    unusual = [
        f"{key.removeprefix('method.').removeprefix('score.')}={value}"
        for key, value in select(asked, (*CALIBRATION, *SAMPLING)).items()
        if value is not None and value != usual.get(key)
    ]
    name = method if method in ("naive", "abstain") else f"{method}-{score}"  # they use no score
    return " ".join([name, *unusual])


def _read(path: Path, *needed: str) -> dict[str, Any]:
    content = files.read_json(path)
    for key in needed:
        if key not in content:
            raise files.damaged(path, f"it has no {key}")
    return content
