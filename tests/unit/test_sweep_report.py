"""`cardcp-report`, on run folders that hold nothing but settings and metrics."""

import csv
import json
import shutil
import subprocess
import sys

import pytest
import yaml

from cardcp import CardcpError
from cardcp.cli.report import show_tables
from cardcp.report.sweep.as_latex import escape
from cardcp.report.sweep.published import UCI
from cardcp.report.sweep.tables import tables
from cardcp.report.tables import Bold
from cardcp.runs.registry import Registry
from cardcp.runs.settings import updated
from cardcp.runs.sweep_records import Record
from cardcp.runs.sweep_results import sweep_results

ASKED = {"method": {"kind": "cp"}, "score": {"kind": "quantile"}, "alpha": 0.1, "empty": "never"}
ASKED |= {"sampler": {"kind": "ode"}, "n_samples": 1000}
YACHT = {"kind": "yacht", "target": "resistance", "rows": 308, "splits": 20, "task": "regression"}
CONFIG = ASKED | {
    "format_version": 1,
    "data": YACHT | {"split": 0, "test": 0.1, "calibration": 0, "path": None},
    "model": {"kind": "card", "prior": {"lr": 0.02}},
    "backbone": {"kind": "mlp"},
    "seed": 0,
    "automatic": ["backbone.kind"],
    "fingerprint": "a",
}


@pytest.fixture
def add(tmp_path):
    def write_run(changes=None, **metrics):
        run = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        run.mkdir()
        (run / "config.yaml").write_text(yaml.safe_dump(updated(CONFIG, changes or {})))
        if metrics:
            (run / "metrics.json").write_text(json.dumps({"n_test": 31} | metrics))
        return run

    return write_run


def calibrate(run, method, size, **asked):
    folder = run / "calibration" / f"{method}{len(asked)}"
    folder.mkdir(parents=True)
    metrics = {"method": method, "score": "quantile", "alpha": 0.1, "coverage": 0.9, "size": size}
    metrics |= {"n_test": 31, "chance_low": None if method == "naive" else 0.8}
    (folder / "metrics.json").write_text(json.dumps(metrics))
    (folder / "calibrator.json").write_text(
        json.dumps(ASKED | {"method": {"kind": method}} | asked)
    )


def shown(folder, title):
    """A table's header and rows, with stars around what is bold."""
    (table,) = (t for t in tables(sweep_results(folder)) if title in t.title)
    rows = [[f"*{c}*" if isinstance(c, Bold) else c.strip() for c in row] for row in table.rows]
    return [list(table.header), *rows]


def test_means_over_splits_and_seeds_beside_the_prior_and_the_paper(add, tmp_path):
    for repeat, rmse in (({}, 1.0), ({"data.split": 1}, 2.0), ({"seed": 1}, 3.0)):
        run = add(repeat, rmse=rmse, prior_rmse=rmse + 1, picp=0.99)
        add(repeat | {"model.kind": "ensemble"}, rmse=2 * rmse, prior_rmse=9, picp=0.94)
    shutil.copytree(run, tmp_path / "copy")
    assert shown(tmp_path, "RMSE") == [
        ["data", "runs", "ensemble", "f_φ", "card"],
        ["yacht", "3", "4.000 ± 2.000", "3.000 ± 1.000", "*2.000 ± 1.000*"],
        ["paper", "20", "1.19 ± 0.49", "", "0.65 ± 0.25"],
    ]
    assert shown(tmp_path, "PICP")[1:] == [["yacht", "3", "*94.00 ± 0.00*", "99.00 ± 0.00"]]
    show_tables(tmp_path)
    card = next(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))
    keys = ("model", "model_runs", "rmse", "rmse_sd", "prior_rmse", "published_rmse")
    assert [card[key] for key in keys] == ["card", "3", "2.0", "1.0", "3.0", "0.65"]
    assert r"\textbf{2.000 $\pm$ 1.000}" in (tmp_path / "report.tex").read_text()
    assert "<b>2.000 ± 1.000</b>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "change",
    [{"data.calibration": 0.2}, {"data.test": 0.2}, {"data.target": "froude"}, {"n_samples": 50}],
)
def test_no_published_figure_beside_another_protocol(add, tmp_path, change):
    add(change, rmse=1.0)
    assert shown(tmp_path, "RMSE")[1:] == [["yacht", "1", "1.000"]]


@pytest.mark.parametrize("name", UCI)
def test_the_papers_protocol_is_that_of_the_configs(name):
    keys = Registry().defaults("data", name)
    assert (keys["target"], keys["rows"], keys["splits"]) == UCI[name]


def test_unlike_runs_are_told_apart_by_what_differs(add, tmp_path):
    for change in ({}, {"model.prior.lr": 0.5}, {"data.test": 0.3}):
        add({"data.calibration": 0.2} | change, rmse=1.0)
    header, *rows = shown(tmp_path, "RMSE")
    assert header[2:] == ["card", "card prior.lr=0.02", "card prior.lr=0.5"]
    assert [row[0] for row in rows] == ["yacht test=0.1", "yacht test=0.3"]
    add({"data.calibration": 0.2, "fingerprint": "b"}, rmse=1.0)
    assert len(shown(tmp_path, "RMSE")[1:]) == 3


def test_scaling_and_a_shared_prior_part_no_rows(add, tmp_path):
    for split in (0, 1):
        shared = {"model.prior.from": f"runs/{split}", "model.prior.sha256": str(split)}
        add({"data.split": split, "data.scaling": "robust"} | shared, rmse=1.0)
        add({"data.split": split, "data.scaling": "plain", "model.kind": "card_paper"}, rmse=2.0)
    assert shown(tmp_path, "RMSE")[1] == ["yacht", "2", "*1.000 ± 0.000*", "2.000 ± 0.000"]


def test_failed_and_missing_runs_are_shown_and_win_nothing(add, tmp_path):
    for split in (0, 1):
        add({"data.split": split}, rmse=2.0, prior_rmse=3.0)
    add({"model.kind": "pbp"}, rmse=1.0)
    unfinished = add({"model.kind": "pbp", "data.split": 1})
    Record(0, "key", "model=gcds", "yacht", "gcds", "0").write(
        tmp_path / ".sweeps/a", "failed", "NaN"
    )
    (tmp_path / ".sweeps/a/jobs/1-cut.json").write_text("{")
    row = shown(tmp_path, "RMSE")[1]
    assert row == ["yacht", "2", "1.000 (1)†", "3.000 ± 0.000", "*2.000 ± 0.000*"]
    assert shown(tmp_path, "Failed")[1:] == [["model=gcds", "NaN"]]
    assert shown(tmp_path, "Missing")[1][0] == f"run={unfinished}"
    assert "1-cut.json is damaged" in sweep_results(tmp_path).problems[0]
    assert len(sweep_results(tmp_path / "yacht").gaps) == 1
    show_tables(tmp_path)
    rows = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    counts = [(row["model"], row["failed"], row["missing"]) for row in rows]
    assert counts == [("card", "0", "0"), ("gcds", "1", "0"), ("pbp", "0", "1")]


def test_only_a_guaranteed_size_is_best_and_other_rows_are_kept_apart(add, tmp_path):
    run = add(rmse=1.0)
    for method, size in (("naive", 1.0), ("cp", None), ("ncp", 2.0)):
        calibrate(run, method, size)
    calibrate(run, "cp", 0.5, input="next.csv")
    (run / "evaluation/next").mkdir(parents=True)
    (run / "evaluation/next/metrics.json").write_text('{"rmse": 5, "n_test": 9}')
    shutil.copytree(run / "calibration/ncp0", run / "evaluation/next/calibration/ncp0")
    assert shown(tmp_path, "yacht, next, model card")[1][0] == "ncp-quantile"
    assert shown(tmp_path, "calibrated on next.csv")[1][:3] == ["cp-quantile", "0.5000", "90.0"]
    ordinary = next(t for t in tables(sweep_results(tmp_path)) if t.title.endswith("90%"))
    sizes = [(*row[:2], isinstance(row[1], Bold)) for row in ordinary.rows]
    assert sizes == [
        ("naive", "1.000", False),
        ("cp-quantile", "∞", False),
        ("ncp-quantile", "2.000", True),
    ]
    assert shown(tmp_path, "RMSE")[-1] == ["yacht, next", "1", "5.000"]


def test_the_confidence_tables_have_every_class_and_no_null_measure(add, tmp_path):
    for split, unsure in enumerate([None, 0.5]):
        line = {"accuracy": 0.9, "piw_correct": 0.01 + split / 50, "accuracy_by_piw": None}
        line |= {"accuracy_not_rejected": unsure, "pavpu": 0.8}
        own = {f"class_a_{i}_{key}": line[key] for i in range(50) for key in line} | line
        add({"data.kind": "cifar10", "data.split": split}, auroc=0.8, auroc_t_test=0.9, **own)
    header, ours, paper, *classes = shown(tmp_path, "PIW by class")
    assert header == ["Class", "Accuracy", "PIW, right"] and len(classes) == 50
    assert ours[1:] == classes[0][1:] == ["90.00 ± 0.00", "2.00 ± 1.41"]
    assert (paper, classes[7][0]) == (["All, paper", "90.95", "2.37"], "a_7")
    assert shown(tmp_path, "t-test by class")[1][2] == "50.00 (1)"
    assert shown(tmp_path, "finding errors")[1] == ["card", "0.8000 ± 0.0000", "*0.9000 ± 0.0000*"]
    show_tables(tmp_path, tmp_path / "all.tex")
    latex = (tmp_path / "all.tex").read_text()
    assert latex.count(r"a\_49 &") == latex.count("continued") == 2 and "class\\_a" not in latex


def test_a_users_own_metric_has_a_table_and_a_column(add, tmp_path):
    for split, mae in enumerate([1.0, 3.0]):
        own = {"mae": mae, "=top": None, "note": "text", "validation_rmse": 1, "runs": 7}
        add({"data.split": split}, rmse=1.0, prior_mae=4, **own)
        add({"data.split": split, "model.kind": "pbp"}, rmse=2.0, **{"=top": split})
    assert [table.title[:4] for table in tables(sweep_results(tmp_path))] == ["RMSE", "mae", "=top"]
    assert shown(tmp_path, "mae")[1] == ["yacht", "2", "4.000 ± 0.000", "2.000 ± 1.414"]
    show_tables(tmp_path)
    card, pbp = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert (card["mae"], pbp["mae"], pbp["'=top"], card["model_runs"]) == ("2.0", "", "0.5", "2")


def test_only_failed_jobs_still_give_all_the_files(tmp_path):
    record = Record(0, "key", "model=gcds", "yacht", "gcds", "0")
    record.write(tmp_path / ".sweeps/a", "failed", "NaN")
    show_tables(tmp_path)
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert (row["model"], row["failed"], row["rmse"]) == ("gcds", "1", "")


def test_users_text_stays_text(add, tmp_path, capsys):
    name = "=[red]<script>\\input{x}_50%\x1b"
    calibrate(add({"data.kind": "table", "data.path": f"/a/{name}.csv"}, rmse=1.0), "cp", 1.0)
    show_tables(tmp_path)
    out = capsys.readouterr().out
    assert name[:-1] in out and "\x1b" not in out
    page, latex, sheet = ((tmp_path / f"report.{e}").read_text() for e in ("html", "tex", "csv"))
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert r"\input" not in latex and r"\textbackslash{}input\{x\}\_50\%" in latex
    assert sheet.splitlines()[1].startswith("'=[red]")
    assert escape("a\n\n^^5c~$&#") == r"a \textasciicircum{}" + escape("^5c~") + r"\$\&\#"


def test_a_runs_own_report_is_never_replaced(add):
    run = add(rmse=1.0)
    (run / "report.html").write_text("its own")
    show_tables(run)
    with pytest.raises(CardcpError, match="own report"):
        show_tables(run, run / "report.html")
    with pytest.raises(CardcpError, match="ending"):
        show_tables(run, run / "report.pdf")
    assert (run / "report.html").read_text() == "its own" and (run / "tables.html").exists()


def test_it_needs_no_torch(add, tmp_path):
    add(rmse=1.0)
    code = "from cardcp.cli.report import report, sys; report(); print('torch' in sys.modules)"
    line = [sys.executable, "-c", code, f"runs={tmp_path}"]
    assert subprocess.check_output(line, encoding="utf-8").splitlines()[-1] == "False"
