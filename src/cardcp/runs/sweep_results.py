"""Finding the results of all runs under a folder, and the jobs that left none."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from cardcp import files
from cardcp.errors import CardcpError
from cardcp.report.sweep.published import published
from cardcp.report.sweep.results import Entry, Gap, SweepResults, data_label
from cardcp.runs.folder import RunFolder
from cardcp.runs.settings import CALIBRATION, SAMPLING, SOURCE, Settings, digest, select
from cardcp.runs.sweep_records import Record, latest_records

CALIBRATION_METRICS = ("method", "score", "alpha", "coverage", "size", "n_test")
UNFINISHED = {
    "waiting": "It has not started.",
    "running": "It is still running, or was killed.",
    "stopped": "It was stopped. Run the same command again.",
}
MOST_KEYS = 3  # in a label
SHORTENED = re.compile(r"^(data|model|training)\.|\.kind$")  # the parts of a key that it omits
# These say how a model trains, not what it is evaluated on.
RECIPE = ("data.scaling", "data.augment", "data.validation", "data.discrete", "data.bounds")

Variant = dict[str, Any]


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
    for (run, config), label in zip(configs.items(), _labels([*configs.values()]), strict=True):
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
        metrics |= published(config, metrics["n_test"])
        yield Entry(data, model, split, metrics, run=run.path)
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
        if value != usual.get(key)
    ]
    name = method if method in ("naive", "abstain") else f"{method}-{score}"  # they use no score
    return " ".join([name, *unusual])


def _read(path: Path, *needed: str) -> dict[str, Any]:
    content = files.read_json(path)
    for key in needed:
        if key not in content:
            raise files.damaged(path, f"it has no {key}")
    return content


def _labels(configs: Sequence[Settings]) -> list[tuple[str, str]]:
    """Label each run's data and model. Runs that differ only in split and seed share labels."""
    if not configs:
        return []
    names, one_scope = [data_label(config) for config in configs], [""] * len(configs)
    data = _distinct_labels(configs, names, one_scope, _data_variant)
    models = _distinct_labels(configs, [_model_label(c) for c in configs], data, _model_variant)
    return list(zip(data, models, strict=True))


def _model_label(config: Settings) -> str:
    model, backbone = config["model"]["kind"], config["backbone"]
    usual = "backbone.kind" in config["automatic"] or backbone["kind"] == "auto"
    return model if usual else f"{model} {backbone.get('name') or backbone['kind']}"


def _data_variant(config: Settings) -> Variant:
    variant = select(config, ["data"], [*SOURCE, *RECIPE, "data.split", "data.path"])
    return variant | {"fingerprint": re.split("[+-]", str(config["fingerprint"]))[0]}  # its hash


def _model_variant(config: Settings) -> Variant:
    parts = ("model", "prior", "backbone", "denoiser", "schedule", "training", *SAMPLING)
    variant = select(config, parts, ["model.prior.sha256"])
    variant |= {key: value for key, value in select(config, ["data"]).items() if key in RECIPE}
    if config.get("sources"):  # runs of a part that was edited since are kept apart
        variant["fingerprint"] = config["sources"]
    if config["data"].get("group"):  # splits differ in their numbers of rows, and so in epochs
        variant |= {key: "auto" for key in config["automatic"] if key in variant}
    if variant.get("model.prior.from"):  # another run for each split
        variant["model.prior.from"] = "a run"
    return variant


def _distinct_labels(
    configs: Sequence[Settings],
    names: Sequence[str],
    scopes: Sequence[str],
    variant_of: Callable[[Settings], Variant],
) -> list[str]:
    """Where runs of one name and scope differ, add the differing keys, or a hash, to the name."""
    variants = [variant_of(config) for config in configs]
    written = pd.DataFrame([{k: repr(v) for k, v in each.items()} for each in variants])
    written = written.fillna("None")
    counts = written.groupby([pd.Series(scopes), pd.Series(names)]).transform("nunique")
    differs = counts.to_numpy() > 1
    told = []
    for name, config, variant, row in zip(names, configs, variants, differs, strict=True):
        derived = (*config["automatic"], "fingerprint")
        chosen = [key for key in written.columns[row] if key in variant and key not in derived]
        keys = (f"{SHORTENED.sub('', key)}={variant[key]}" for key in chosen[:MOST_KEYS])
        told.append(" ".join([name, *keys]))
    codes = pd.Series([digest(variant, 6) for variant in variants])
    ambiguous = codes.groupby([pd.Series(scopes), pd.Series(told)]).transform("nunique") > 1
    return [f"{name} {codes[i]}" if ambiguous[i] else name for i, name in enumerate(told)]
