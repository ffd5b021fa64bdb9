"""Segments, weights, online updates, named calibrations, the alarms and CV+, by command."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cardcp import CardcpWarning, load

QUICK = ["model=prior", "model.prior.epochs=15", "model.prior.members=2"]
TABLE = ["data=table", "data.target=y", "data.ignore=[region,w]", *QUICK]


def write(name, n, seed, mean=0.0, noise=1.0):
    """The noise is five times as large in the region NA, which is no input."""
    random = np.random.default_rng(seed)
    x, region = random.normal(mean, 1, n), random.choice(["NA", "EU"], n)
    y = x + noise * random.normal(size=n) * np.where(region == "NA", 5, 1)
    frame = pd.DataFrame({"x": x, "z": random.normal(size=n), "region": region, "y": y})
    frame = frame.assign(w=np.exp(x / 2)).round(4)
    frame.to_csv(name, index=False)
    return frame


def metrics(name):
    return json.loads(Path(f"run/calibration/{name}/metrics.json").read_text())


def widths(call, *arguments):
    call("predict", "run=run", "input=new.csv", *arguments).ok()
    return pd.read_csv("predictions.csv").eval("upper - lower").to_numpy()


@pytest.fixture(scope="module")
def kept(call_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    write(folder / "rows.csv", 2000, 0)
    call_in(folder, "train", *TABLE, f"data.path={folder}/rows.csv", "run=run").ok()
    return folder / "run"


@pytest.fixture(autouse=True)
def run(call, kept):
    return shutil.copytree(kept, "run")


def test_segments_by_a_column_that_is_no_input(call):
    assert "Each region has" in call("calibrate", "run=run", "method.by=region", "name=by").ok().out
    found = metrics("by")
    assert found["n_segment_NA"] + found["n_segment_EU"] == 200
    assert 3.5 < found["size_segment_NA"] / found["size_segment_EU"] < 7
    new = write("new.csv", 3, 1).assign(region=["NA", "EU", "AS"])
    new.to_csv("new.csv", index=False)
    expected = [found["size_segment_NA"], found["size_segment_EU"], np.inf]
    assert widths(call, "calibration=by") == pytest.approx(expected, rel=1e-5)
    assert np.diff(load("run", "by").predict_interval(new[:2]))[:, 0] == pytest.approx(expected[:2])
    new[:0].to_csv("new.csv", index=False)
    assert not len(widths(call, "calibration=by"))

    write("later.csv", 2000, 2)
    call("evaluate", "run=run", "input=later.csv", "calibration=by", "check=true").ok()
    (later,) = Path("run").glob("evaluation/*/calibration/by/metrics.json")
    assert json.loads(later.read_text())["coverage_segment_NA"] == pytest.approx(0.9, abs=0.06)
    rare = write("rare.csv", 100, 3)
    rare.assign(region=rare.region.mask(rare.index < 5, "AS")).to_csv("rare.csv", index=False)
    said = call("evaluate", "run=run", "input=rare.csv", "calibration=by").ok().out
    assert "infinite, as 5.0% of them keep every y" in said
    call("calibrate", "run=run", "input=later.csv", "method.by=region").ok()
    new.drop(columns="region").to_csv("new.csv", index=False)
    call("predict", "run=run", "input=new.csv", "calibration=latest").refused("'region'")
    call("calibrate", "run=run", "method.by=y").refused("is the target")
    call("calibrate", "run=run", "method.by=regoin").refused("Did you mean region")
    call("calibrate", "run=run", "method=online", "method.by=region").refused("needs method=cp")


def test_weights_and_shift(call):
    write("new.csv", 500, 1, mean=1.5)
    for command in ("predict", "evaluate"):
        assert "unlike the calibration rows in x," in call(command, "run=run", "input=new.csv").err
    write("new.csv", 500, 1, mean=0.7)
    said = call("calibrate", "run=run", "method.shift=new.csv").ok().out
    assert "effective rows of 360" in said and "unproven" in said
    assert (
        not call("predict", "run=run", "input=new.csv", "calibration=latest").ok().err.count("Warn")
    )
    write("new.csv", 500, 2, mean=-0.7)
    call("calibrate", "run=run", "method.shift=new.csv").ok()
    assert len([*Path("run/calibration").iterdir()]) == 3  # the file's rows count, not its name
    call("calibrate", "run=run", "method.weights=w", "name=known").ok()
    assert metrics("known")["effective_rows"] == pytest.approx(360 * np.exp(-0.25), rel=0.1)
    assert len(set(widths(call, "calibration=known").round(3))) > 1


def test_online_moves_forward_once_and_in_the_files_order(call):
    new = write("new.csv", 5, 9)
    call("calibrate", "run=run", "method=online", "name=live").ok()
    model = load("run", "live")
    batch = pd.concat([write("a.csv", 400, 1), write("a.csv", 400, 2, noise=3)])
    batch.to_csv("a.csv", index=False)
    said = call("calibrate", "run=run", "name=live", "input=a.csv", "batch=01").ok().out
    assert "800 rows of a.csv" in said and "now been updated" in said and "RMSE" not in said
    batch[::-1].to_csv("again.csv", index=False)
    again = call("calibrate", "run=run", "calibration=live", "input=again.csv", "batch=01").ok()
    assert "skipped" in again.err and "now been updated" not in again.out
    assert metrics("live")["n_updated"] == 800
    expected = np.diff(model.update(batch, batch.y).predict_interval(new))[:, 0]
    assert widths(call, "calibration=live") == pytest.approx(expected, rel=1e-5)
    assert expected[0] > 2 * metrics("live")["size"]

    for _ in range(2):  # the first starts another
        call("calibrate", "run=run", "method=online", "input=a.csv", "batch=a").ok()
    for _ in range(2):  # equal rows may well come again
        call("calibrate", "run=run", "input=new.csv").ok()
    assert metrics("online-residual-0.1")["n_updated"] == 10
    call("evaluate", "run=run", "input=new.csv", "batch=a").refused("cardcp-calibrate")


def test_a_named_calibration_is_replaced_only_on_request(call):
    write("new.csv", 300, 1, noise=2)
    before = widths(call)
    call("calibrate", "run=run", "input=new.csv", "name=2025_01").ok()
    assert ((after := widths(call)) > 1.5 * before).all()
    call("calibrate", "run=run", "input=new.csv", "name=2025_01").ok()
    call("calibrate", "run=run", "name=2025_01").refused("overwrite=true")
    call("calibrate", "run=run", "overwrite=true").ok()
    assert (widths(call) == after).all() and (widths(call, "calibration=latest") == before).all()
    call("calibrate", "run=run", "name=../up").refused("name cannot be")


def test_a_calibration_of_format_1_stays_the_default(call):
    old = {k: v for k, v in metrics("cp-residual-0.1").items() if "sequence" not in k}
    Path("run/calibration/cp-residual-0.1/metrics.json").write_text(json.dumps(old))
    call("calibrate", "run=run", "alpha=0.05").ok()
    with pytest.warns(CardcpWarning, match="is used: cp-residual-0.1"):
        assert load("run").fitted_["score"]["alpha"] == 0.1


def test_check_and_the_verdict(call):
    write("same.csv", 1000, 1)
    assert "Warn" not in call("predict", "run=run", "input=same.csv").ok().err
    call("evaluate", "run=run", "input=same.csv", "check=true").ok()
    assert "Coverage holds" in Path("run/report.html").read_text()
    worse = write("a.csv", 1000, 2)
    worse.assign(y=worse.y + 30 * (worse.z > 0.5)).to_csv("a.csv", index=False)
    said = call("evaluate", "run=run", "input=a.csv").ok().out
    assert "too low" in said and "worst where z ≥ 0." in said
    failed = call("evaluate", "run=run", "input=a.csv", "check=true")
    assert failed.code == 3 and "method=online" in failed.err
    assert call("evaluate", "-m", "run=run", "input=a.csv,same.csv", "check=true").code == 3
    call("evaluate", "run=run", "input=a.csv").ok()
    assert re.search("Coverage fails: .* rows of a.csv", Path("run/report.html").read_text())
    call("calibrate", "run=run", "input=a.csv").ok()
    headings = re.findall("<(?:h.|th)>(.*?)</", Path("run/report.html").read_text())
    assert not any(re.search("-[0-9a-f]{6}", heading) for heading in headings)


def test_cv_plus_on_a_small_table(call):
    shutil.rmtree("run")
    write("rows.csv", 100, 0), write("new.csv", 20, 1)
    call("train", *TABLE, "data.path=rows.csv", "run=run").ok()
    said = call("calibrate", "run=run", "method=cv_plus", "method.folds=2", "name=cv").ok().out
    assert "CV+ guarantees 65.1%" in said and metrics("cv")["n_calibration"] == 90
    call("predict", "run=run", "input=new.csv", "calibration=cv").ok()
    ends = load("run", "cv").predict_interval(pd.read_csv("new.csv"))
    assert pd.read_csv("predictions.csv")[["lower", "upper"]].to_numpy() == pytest.approx(ends)
    call("calibrate", "run=run", "method=cv_plus", "input=new.csv").refused("each fold")


def test_a_density_region_is_not_called_an_interval(call):
    write("rows.csv", 100, 0), write("new.csv", 5, 1)
    keys = [*TABLE[:3], "model.prior.epochs=5", "model.diffusion.epochs=2", "score=density"]
    call("train", *keys, "data.path=rows.csv", "run=small").ok()
    assert "the span of a region" in call("predict", "run=small", "input=new.csv").ok().out
    assert "From lower to upper lies" in call("predict", "run=run", "input=new.csv").ok().out


def test_a_target_that_is_mostly_zero_is_not_judged_by_its_median_error(call):
    frame = write("rows.csv", 400, 0)
    frame.assign(y=(frame.x - 0.5).clip(0)).to_csv("rows.csv", index=False)
    call("train", *TABLE, "data.path=rows.csv", "run=zeros").ok()
    assert "root mean square error" in Path("zeros/report.html").read_text()
    call("evaluate", "run=run").ok()
    assert "the median error" in Path("run/report.html").read_text()


def test_probabilities_above_thresholds_are_written(call):
    frame = write("new.csv", 1000, 9)
    call("predict", "run=run", "input=new.csv", "above=[-1.5,4]").ok()
    found = pd.read_csv("predictions.csv")
    for t in (-1.5, 4):
        assert found[f"p_above_{t}"].mean() == pytest.approx((frame.y > t).mean(), abs=0.05)
    assert found.p_above_4.to_numpy() == pytest.approx(1 - load("run").cdf(frame, 4))
    assert "Give a number" in call("predict", "run=run", "input=new.csv", "above=high").err
