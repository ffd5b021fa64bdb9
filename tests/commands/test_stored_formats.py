"""What every release stored still opens, and gives the answers that it gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from cardcp import CardcpError, load
from cardcp.files import FORMAT_VERSION
from cardcp.models import budget

STORED = Path(__file__).resolve().parents[1] / "stored"
FOLDERS = sorted(path.parent for path in STORED.glob("[0-9]/*/expected.json"))


def test_every_format_has_its_samples():
    assert {int(folder.parent.name) for folder in FOLDERS} == set(range(1, FORMAT_VERSION + 1))


def check_answers(model, folder):
    expected = json.loads((folder / "expected.json").read_text())
    x = expected.pop("x")
    if hasattr(model, "device"):
        model.device = "cpu"
    if isinstance(x, dict):
        x = pd.DataFrame(x)
    else:
        x = [folder / name for name in x] if isinstance(x[0], str) else np.array(x)
    for method, values in expected.items():
        np.testing.assert_allclose(getattr(model, method)(x), values, rtol=1e-4)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda f: f"{f.parent.name}-{f.name}")
def test_it_gives_the_same_answers(folder):
    check_answers(load(folder), folder)


@pytest.mark.parametrize(
    "name", ["1/regressor", "1/classifier", "1/images", "1/sets", "1/bands", "2/estimator_prior"]
)
def test_saved_again_it_has_todays_format_and_the_same_answers(name, tmp_path):
    load(STORED / name).save(tmp_path)
    versions = {json.loads(path.read_text())["format_version"] for path in tmp_path.rglob("*.json")}
    assert versions == {FORMAT_VERSION}
    check_answers(load(tmp_path), STORED / name)


def test_an_old_model_tells_novel_rows_once_it_is_calibrated_again(houses):
    model, rows = load(STORED / "2/regressor"), houses(60, seed=5)
    x = rows[model.feature_names_in_]
    with pytest.raises(CardcpError, match="Calibrate again"):
        model.novelty(x)
    found = model.calibrate(x, rows.price).novelty(x.assign(area=-999))
    assert (found.p_value < 0.07).all() and (found.column == "area").all()


def test_a_score_stays_centred_on_the_mean_that_it_was_calibrated_with(tmp_path):
    folder = STORED / "1-corrected/skewed"
    released = json.loads((folder / "released.json").read_text())
    load(folder).save(tmp_path)
    ends = load(tmp_path).predict_interval(np.array(released["x"]))
    np.testing.assert_allclose(ends, released["predict_interval"], rtol=1e-6)


def test_a_table_with_time_zones_and_spellings_is_read_as_its_run_read_it(call):
    """Format 2 read dates in UTC, and kept North and north apart. It wrote `predicted.csv`."""
    shutil.copytree(STORED / "2-more/table", ".", dirs_exist_ok=True)
    call("predict", "run=run", "input=batch2.csv", "calibration=live").ok()
    expected, found = pd.read_csv("predicted.csv"), pd.read_csv("predictions.csv")
    pd.testing.assert_frame_equal(found[expected.columns], expected, rtol=1e-4)

    before = json.loads(Path("run/metrics.json").read_text())
    call("evaluate", "run=run", "data.path=rows.csv").ok()
    after = json.loads(Path("run/metrics.json").read_text())
    assert {key: after[key] for key in before} == pytest.approx(before, rel=1e-3)

    call("calibrate", "run=run", "name=live", "input=batch2.csv").ok()
    assert json.loads(Path("run/calibration/live/metrics.json").read_text())["n_updated"] == 60
    rows = pd.read_csv("rows.csv")
    with pytest.raises(CardcpError, match="trained on"):
        load("run", "live").calibrate(rows.drop(columns="c"), rows.c)


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/run")), ids=lambda f: f.parent.name)
def test_a_run_is_reused_evaluated_calibrated_and_reported(call, folder, tmp_path):
    run = shutil.copytree(folder, tmp_path / "runs/old")
    before = json.loads((run / "metrics.json").read_text())
    assert "already trained" in call("train", f"run={run}").ok().out
    call("evaluate", f"run={run}", "trainer=cpu").ok()
    rows = load_file(run / "rows.safetensors")
    mean = load(run).predict(rows["x"][:, None])  # format 1 gave the RMSE of the draws' mean
    before["rmse"] = np.sqrt(np.mean((mean - rows["y"][:, 0]) ** 2))
    assert json.loads((run / "metrics.json").read_text()) == pytest.approx(before, rel=1e-3)
    call("calibrate", f"run={run}", "alpha=0.2").ok()
    assert "target 80%" in call("report").ok().out


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_that_an_earlier_release_left_half_done_starts_again(call, tmp_path, version):
    run = shutil.copytree(STORED / f"{version}/run", tmp_path / "old")
    for name in ("model", "calibration", "checkpoints/diffusion"):
        shutil.rmtree(run / name)
    (run / "metrics.json").unlink()
    (run / "checkpoints/prior/mine.ckpt").write_text("mine")
    checkpoint = (run / "checkpoints/prior/last.ckpt").read_bytes()
    err = call("train", f"run={run}").ok().err
    assert "half done" in err and "Prior" in err
    assert (run / "earlier/1/checkpoints/prior/last.ckpt").read_bytes() == checkpoint
    assert json.loads((run / "model/model.json").read_text())["format_version"] == FORMAT_VERSION
    assert (run / "checkpoints/prior/mine.ckpt").read_text() == "mine"


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_run_is_reused_whatever_keys_and_defaults_are_new(call, monkeypatch, version):
    shutil.copytree(STORED / f"{version}/run", "old")
    usual, new = budget.diffusion, {"model.diffusion.lr": 0.123, "model.prior.trees": True}
    monkeypatch.setattr(budget, "diffusion", lambda *a: usual(*a) | new)
    assert "already trained" in call("train", "run=old").ok().out
    call("calibrate", "run=old", "alpha=0.2").ok()


def test_an_old_run_opens_though_its_fingerprint_read_cells_otherwise(call):
    config = shutil.copytree(STORED / "2/run", Path("old")) / "config.yaml"
    config.write_text(config.read_text().replace("9cf01f4219f1ff2d", "aaaaaaaaaaaaaaaa"))
    call("calibrate", "run=old", "alpha=0.2").ok()
    call("evaluate", "run=old", "data.split=1").refused("data.split is 0 there")


def test_a_command_whose_defaults_have_changed_trains_anew_and_says_so(
    call, tmp_path, monkeypatch, contents
):
    run = shutil.copytree(
        STORED / "1/run", tmp_path / "runs/toy_sinusoidal/card-split0-seed0-12345678"
    )
    usual = budget.diffusion
    monkeypatch.setattr(budget, "diffusion", lambda *a: usual(*a) | {"model.diffusion.lr": 0.123})
    keys = ["data=toy_sinusoidal", "data.rows=150", "backbone.widths=[4]", "backbone.waves=0"]
    keys += [f"model.prior.{key}" for key in ("members=2", "epochs=3", "tiles=false")]
    keys += [
        f"model.diffusion.{key}" for key in ("members=2", "width=3", "components=2", "epochs=2")
    ]
    before, ran = contents(run), call("train", *keys, "n_samples=20").ok()
    assert "already trained" not in ran.out and run.name in ran.err
    assert len([*run.parent.iterdir()]) == 2 and contents(run) == before
