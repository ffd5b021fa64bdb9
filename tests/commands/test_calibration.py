"""Every method by command, other people's logits, the experiments, and `cardcp-report`."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cardcp import CardcpWarning, ConformalClassifier, load


def read(path):
    return json.loads(path.read_text())


def save_logits(path, n=2400, **more):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(n, 4))
    arrays = {"logits": logits, "labels": (logits + rng.gumbel(size=logits.shape)).argmax(1)} | more
    path.parent.mkdir(exist_ok=True)
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
    return arrays


@pytest.mark.plots
def test_logits_are_calibrated_and_load_gives_the_same_sets(call, tmp_path):
    names = np.array(["<script>", "=1+1", "a $b$", "é"])
    arrays = save_logits(tmp_path / "scores.npz", features=np.arange(2400.0)[:, None] % 7)
    save_logits(tmp_path / "scores.npz", **arrays | {"labels": names[arrays["labels"]]})
    asked = ["data=logits", "data.path=scores.npz", "method=ncp", "method.k=60", "run=theirs"]
    assert "covered" in call("calibrate", *asked).ok().out
    metrics = read(
        tmp_path
        / "theirs/calibration"
        / next((tmp_path / "theirs/calibration").iterdir())
        / "metrics.json"
    )
    assert (metrics["n_calibration"], metrics["n_level"], metrics["n_test"]) == (1200, 600, 1200)
    assert metrics["chance_low"] - 0.02 < metrics["coverage"] < metrics["chance_high"] + 0.02
    assert metrics["worst_class_coverage"] == min(
        metrics[f"coverage_class_{name}"] for name in names
    )
    assert {
        "worst_slab_coverage",
        "singleton_share",
        "coverage_decile_10",
        "coverage_size_1",
    } < set(metrics)
    assert "<script>" not in (tmp_path / "theirs/report.html").read_text()

    sets, test = load(tmp_path / "theirs"), np.random.default_rng(0).permutation(2400)[1200:]
    assert isinstance(sets, ConformalClassifier) and sets.classes_.tolist() == names.tolist()
    assert sets.predict_set(arrays["logits"][test], arrays["features"][test]).sum(
        1
    ).mean() == pytest.approx(metrics["size"])

    assert "nothing is guaranteed" in call("calibrate", "run=theirs", "method=naive").ok().out
    call("calibrate", "run=theirs", "method=classwise", "score=saps").ok()
    with pytest.warns(CardcpWarning, match=r"several calibrations.*classwise-saps-0\.1"):
        assert load(tmp_path / "theirs").method == "ncp"
    assert load(tmp_path / "theirs", "latest").method == "classwise"
    assert load(tmp_path / "theirs", "classwise-saps-0.1").method == "classwise"


@pytest.mark.parametrize(
    ("arrays", "phrase"),
    [
        ({"labels": None}, "must be an .npz with the arrays logits and labels"),
        ({"labels": np.arange(2400) % 9}, "neither column numbers"),
        ({"labels": np.zeros(5)}, "labels has 5 rows"),
        ({"labels": np.array(["a"] * 2400, dtype=object)}, "labels.astype(str)"),
        ({"logits": np.full((2400, 4), np.nan)}, "NaN"),
    ],
)
def test_bad_logits_files(call, tmp_path, arrays, phrase):
    save_logits(tmp_path / "scores.npz", **arrays)
    call("calibrate", "data=logits", "data.path=scores.npz").refused(phrase)
    assert not (tmp_path / "runs").exists()


def test_labels_must_fit_a_files_columns_unless_it_declares_them(call, tmp_path):
    arrays = save_logits(tmp_path / "right.npz", n=400)
    turned = arrays | {"logits": arrays["logits"][:, [1, 2, 3, 0]]}
    save_logits(tmp_path / "turned.npz", **turned)
    call("calibrate", "data=logits", "data.path=turned.npz").refused("seems to be 1, 2, 3, 0")
    call("calibrate", "data=logits", "data.path=right.npz", "run=right").ok()
    assert "another order" in call("evaluate", "run=right", "input=turned.npz").ok().err
    save_logits(tmp_path / "turned.npz", **turned, classes=np.array([1, 2, 3, 0]))
    assert "another order" not in call("calibrate", "data=logits", "data.path=turned.npz").ok().err


def test_a_file_may_mask_classes(call, tmp_path):
    arrays, found = save_logits(tmp_path / "scores.npz", n=900), []
    masks = (np.arange(900) % 3 == 0)[:, None] & (arrays["labels"][:, None] != np.arange(4))
    for name, mask in (("usual", -30), ("huge", -1e9), ("infinite", -np.inf)):
        logits = np.where(masks, mask, arrays["logits"])
        save_logits(tmp_path / "scores.npz", n=900, logits=logits)
        call("calibrate", "data=logits", "data.path=scores.npz", "score=lac", f"run={name}").ok()
        size = read(tmp_path / name / "calibration/cp-lac-0.1/metrics.json")["size"]
        found.append([size, load(tmp_path / name).predict_set(logits).sum()])
    assert found[0] == found[1] == found[2]


def test_a_cut_off_or_unnamed_logits_file(call, tmp_path):
    save_logits(tmp_path / "scores.npz")
    (tmp_path / "scores.npz").write_bytes((tmp_path / "scores.npz").read_bytes()[:5000])
    call("calibrate", "data=logits", "data.path=scores.npz").refused("cut off")
    call("calibrate", "data=logits").refused("Set data.path")


def test_every_method_and_score_for_numbers(call, run):
    ran = call("calibrate", "-m", "run=run", "method=naive,ncp", "score=quantile,density").ok()
    assert "NCP fell back to plain CP, because it needs 1,000" in ran.out
    metrics = read(run / "calibration/ncp-density-0.1/metrics.json")
    assert (metrics["method"], metrics["fell_back"]) == ("ncp", True)
    assert metrics["size"] <= metrics["span"] + 1e-9 and metrics["coverage"] > 0.75
    call("calibrate", "-m", "run=run", "method=cp,ncp", "method.k=20").ok()
    (given,) = run.glob("calibration/ncp-quantile-0.1-*/metrics.json")
    assert not read(given)["fell_back"]
    call("calibrate", "run=run", "method=classwise").refused("for classification")


def test_a_joint_region_for_several_targets(call, tiny, tmp_path):
    call("train", *tiny, "data.target=[progression,bmi]", "score=density", "run=run").ok()
    metrics = read(tmp_path / "run/calibration/cp-density-0.1/metrics.json")
    assert 0 < metrics["size"] < metrics["span"] and metrics["coverage"] > 0.75


def test_the_classification_experiment_ends_in_its_table(call, tmp_path):
    for name in ("cifar10_resnet20", "=mine"):
        save_logits(tmp_path / f"logits/{name}.npz", n=400)
    narrowed = ["data.name=cifar10_resnet20,'=mine'", "data.split=0,1", "score=aps", "data.root=."]
    ran = call("train", "experiment=ncp_classification", *narrowed).ok()
    assert "cifar10_resnet20, model logits, target 96%" in ran.out
    lines = list(csv.DictReader((tmp_path / "runs/report.csv").read_text().splitlines()))
    assert [(line["data"], line["alpha"], line["calibration"], line["runs"]) for line in lines] == [
        (data, alpha, calibration, "2")
        for data, alpha in (("'=mine", "0.1"), ("cifar10_resnet20", "0.04"))
        for calibration in ("naive", "cp-aps", "ncp-aps")
    ]
    sizes = [read(path)["size"] for path in tmp_path.glob("runs/*/*/*/cp-aps-0.04/metrics.json")]
    assert float(lines[4]["size"]) == pytest.approx(np.mean(sizes))
    assert float(lines[4]["size_sd"]) == pytest.approx(np.std(sizes, ddof=1))


def test_the_regression_experiment_and_a_report_that_keeps_unlike_runs_apart(call, tmp_path):
    asked = ["experiment=ncp_regression", "data=diabetes", "data.split=0"]
    assert "ncp-residual" in call("train", *asked, "model.prior.epochs=2,3").ok().out
    model = read(next(tmp_path.glob("runs/diabetes/*/model/model.json")))
    assert (model["backbone"]["widths"], model["model"]["prior"]["members"]) == ([15, 20, 30], 1)
    done = call("report", "runs=runs", "output=table.csv").ok()
    assert done.out.count("diabetes, model prior mlp_ncp") == 2 and "coverage" in done.out
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 5


@pytest.mark.parametrize(
    ("argument", "phrase"), [("runs=no", "no runs with metrics"), ("run=a", "mean runs")]
)
def test_report_refusals(tmp_path, argument, phrase):
    command = [Path(sys.executable).with_name("cardcp-report"), argument]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 1 and phrase in done.stderr and "Traceback" not in done.stderr


def test_overwrite_redoes_one_calibration_unless_the_logits_have_changed(call, tmp_path):
    def names():
        return sorted(path.name for path in (tmp_path / "theirs/calibration").iterdir())

    save_logits(tmp_path / "scores.npz", n=300)
    asked = ["data=logits", "data.path=scores.npz", "run=theirs"]
    call("calibrate", *asked).ok()
    call("calibrate", *asked, "score=lac", "overwrite=true").ok()
    assert names() == ["cp-lac-0.1", "cp-raps-0.1"]
    save_logits(tmp_path / "scores.npz", n=320)
    call("calibrate", *asked).refused("rows have changed")
    call("calibrate", *asked, "overwrite=true").ok()
    assert names() == ["cp-raps-0.1"]


def test_the_papers_form_of_ncp_claims_no_guarantee_and_is_named_in_the_table(call, run):
    ran = call("calibrate", "run=run", "method=ncp", "method.k=30", "method.exact=false").ok()
    assert "nothing is guaranteed" in ran.out
    call("report", "runs=run").ok()
    assert "ncp-quantile k=30 exact=False" in (run / "report.csv").read_text()


@pytest.mark.parametrize("key", ["data.test", "data.calibration"])
def test_logits_need_both_shares(call, tmp_path, key):
    save_logits(tmp_path / "scores.npz")
    ran = call("calibrate", "data=logits", "data.path=scores.npz", f"{key}=null")
    ran.refused("needs the shares")


def test_a_named_calibration_is_redone_with_its_own_settings(call, run):
    call("calibrate", "run=run", "name=mine", "alpha=0.2", "+score.one_sided=false").ok()
    path = run / "calibration/mine/calibrator.json"
    before = json.loads(path.read_text())
    call("calibrate", "run=run", "name=mine", "overwrite=true").ok()
    assert json.loads(path.read_text()) == before
    assert before["alpha"] == 0.2 and before["score"]["one_sided"] is False
