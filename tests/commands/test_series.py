"""`data=series` through the commands."""

import json
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import cardcp

KEYS = ["data=series", "data.path=sales.csv", "data.horizon=7", "data.id=shop", "data.time=day"]
KEYS += ["data.target=sold", "data.known=[offer]", "model.prior.epochs=1", "model.prior.members=2"]
KEYS += ["model.prior.batch_size=16", "model.diffusion.epochs=1", "n_samples=30"]
SHOPS = ["=1+1", "<b>007</b>", "Ørsted", "007"]


def sales(days):
    dates = pd.date_range("2023-01-01", periods=days)
    frame = pd.MultiIndex.from_product([dates, SHOPS], names=["day", "shop"]).to_frame(index=False)
    frame["offer"] = np.random.default_rng(0).random(len(frame)) < 0.2
    rate = 5 + 10 * frame.offer + 5 * (frame.day.dt.day_of_week > 4)
    return frame.assign(sold=np.random.default_rng(1).poisson(rate), note="free text")


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def made(call_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    sales(150).drop([9, 300, 590]).to_csv(folder / "sales.csv", index=False)
    return folder, call_in(folder, "train", *KEYS, "run=run", plots=True).ok()


@pytest.fixture
def run(made, tmp_path):
    shutil.copytree(made[0], tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"


def test_training_reports_each_band_beside_seasonal_naive(made):
    folder, ran = made
    assert "4 series, with 3 gaps" in ran.err and "a step of 1 day, and a season of 7" in ran.err
    for phrase in ("wQL", "The whole path", "The total", "Seasonal naive", "2023-05-24"):
        assert phrase in ran.out
    page = (folder / "run/report.html").read_text()
    assert page.count("A test window") >= 4 and "Coverage by step" in page and "<b>007" not in page
    metrics = read(folder / "run/calibration/cp-band-0.1/metrics.json")
    steps = [metrics[f"coverage_step_{step}"] for step in range(1, 8)]
    assert metrics["n_test"] == 16 and np.mean(steps) == pytest.approx(
        metrics["coverage"], abs=0.01
    )


def test_predict_writes_what_python_gives(call, run, tmp_path):
    frame = sales(157)
    frame["sold"] = frame.sold.mask(frame.day > "2023-05-30")
    frame.to_csv("new.csv", index=False, sep=";", date_format="%d.%m.%Y")
    call("predict", "run=run", "input=new.csv", "output=out.parquet", "quantiles=0.5").ok()
    written, expected = pd.read_parquet("out.parquet"), cardcp.load(run).predict(frame)
    assert written.shop.unique().tolist() == SHOPS and "q_0.5" in written
    pd.testing.assert_frame_equal(written[expected.columns], expected, check_dtype=False)
    totals = cardcp.load(run).predict_summary(frame)
    assert written.sum_upper[::7].tolist() == totals.upper.tolist()
    call("predict", "run=run", "input=sales.csv").refused("offer is missing", "=1+1", "2023-05-31")


def test_new_values_test_calibrate_and_update(call, run):
    sales(200).to_csv("later.csv", index=False)
    sales(100).to_csv("old.csv", index=False)
    call("evaluate", "run=run", "input=old.csv").refused("new to the model")
    assert "44 windows of later.csv" in call("evaluate", "run=run", "input=later.csv").ok().out
    call("calibrate", "run=run", "input=later.csv", "alpha=0.2", "data.test=0.3").ok()
    call("calibrate", "run=run", "method=online", "name=moving").ok()
    update = "calibrate", "run=run", "name=moving", "input=later.csv"
    assert "now been updated" in call(*update).ok().out
    once = read(run / "calibration/moving/calibrator.json")["fitted"]["n_updated"]
    assert "skipped" in call(*update).ok().err
    assert cardcp.load(run, "moving").fitted_["n_updated"] == once > 0


def test_a_later_calibration_is_never_tested_on_its_own_values(call, run):
    (frame := sales(200)).to_csv("later.csv", index=False)
    sales(214).to_csv("latest.csv", index=False)
    call("calibrate", "run=run", "input=later.csv", "name=new").ok()
    ran = call("evaluate", "run=run", "input=latest.csv", "calibration=new").ok()
    assert "8 windows of latest.csv" in ran.out
    loaded = cardcp.load(run, "new")
    assert loaded.settings["model.prior.epochs"] == 1
    changed = frame.assign(sold=frame.sold.where(frame.index < len(frame) - 28, 1000))
    assert loaded.backtest(frame, 1).upper.equals(loaded.backtest(changed, 1).upper)


def test_a_metric_of_ones_own_passes_over_gaps(call, run):
    call("evaluate", "run=run", "+metrics.mae._target_=torchmetrics.MeanAbsoluteError").ok()
    assert 0 < read(run / "metrics.json")["mae"] < read(run / "metrics.json")["rmse"]


def test_the_test_values_reach_neither_the_model_nor_a_threshold(call, run):
    frame = pd.read_csv("sales.csv", dtype={"shop": str})
    frame["sold"] = frame.sold.where(frame.day < "2023-05-03", -0.5)
    frame.to_csv("sales.csv", index=False)
    call("train", *KEYS, "run=other").ok()
    for name in ("model/weights.safetensors", "calibration/cp-band-0.1/calibrator.safetensors"):
        assert (run / name).read_bytes() == (run.parent / "other" / name).read_bytes()


def test_a_sweep_skips_what_is_not_for_series(call, run):
    more = ["model=card,prior,card_paper", "method=cp,naive,ncp", "denoiser.depth=0", "runs=all"]
    call("train", "-m", *KEYS[:7], *KEYS[9:], "model.prior.epochs=1", *more).ok()
    table = call("report", "runs=all").ok().out
    assert "seasonal naive" in table and "the total, %" in table and "Skipped: 7" in table


def test_another_denoiser_shares_the_prior(call, run):
    call("train", *KEYS, "run=other", "model.prior.from=run", "denoiser=mixture").ok()
    ours, theirs = (read(run.parent / name / "metrics.json") for name in ("run", "other"))
    assert ours["prior_wql"] == theirs["prior_wql"] and ours["wql"] != theirs["wql"]
    shorter = [key.replace("horizon=7", "horizon=3") for key in KEYS]
    call("train", *shorter, "run=third", "model.prior.from=run").refused("horizon 7")


def test_two_ranks_train_and_agree_with_one_on_the_result(call, run, torchrun):
    line = [*torchrun, *KEYS, "run=ranks", "trainer=ddp_cpu"]
    ran = subprocess.run(line, capture_output=True, text=True, timeout=300, check=False)
    assert ran.returncode == 0, ran.stderr
    before = read(path := run.parent / "ranks/calibration/cp-band-0.1/metrics.json")
    call("calibrate", "run=ranks", "name=alone").ok()
    assert read(path.parents[1] / "alone/metrics.json")["size"] == before["size"]
