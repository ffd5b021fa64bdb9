"""What every release stored still opens, and gives the answers that it gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cardcp import load
from cardcp.files import FORMAT_VERSION
from cardcp.models import budget
from cardcp.runs.tensors import read_tensors

STORED = Path(__file__).resolve().parents[1] / "stored"
FOLDERS = sorted(path.parent for path in STORED.glob("[0-9]/*/expected.json"))


def test_every_format_has_its_samples():
    assert {int(folder.parent.name) for folder in FOLDERS} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda f: f"{f.parent.name}-{f.name}")
def test_it_gives_the_same_answers(folder):
    expected = json.loads((folder / "expected.json").read_text())
    model, x = load(folder), expected.pop("x")
    if hasattr(model, "device"):
        model.device = "cpu"
    if isinstance(x, dict):
        x = pd.DataFrame(x)
    else:
        x = [folder / name for name in x] if isinstance(x[0], str) else np.array(x)
    for method, values in expected.items():
        np.testing.assert_allclose(getattr(model, method)(x), values, rtol=1e-4)


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/run")), ids=lambda f: f.parent.name)
def test_a_run_is_reused_evaluated_calibrated_and_reported(call, folder, tmp_path):
    run = shutil.copytree(folder, tmp_path / "runs/old")
    before = json.loads((run / "metrics.json").read_text())
    assert "already trained" in call("train", f"run={run}").ok().out
    call("evaluate", f"run={run}", "trainer=cpu").ok()
    rows = read_tensors(run / "rows.safetensors")
    mean = load(run).predict(rows["x"][:, None])  # format 1 gave the RMSE of the draws' mean
    before["rmse"] = np.sqrt(np.mean((mean - rows["y"].numpy()[:, 0]) ** 2))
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
    err = call("train", f"run={run}").ok().err
    assert "half done" in err and "Prior" in err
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
    keys += [f"model.prior.{key}" for key in ("members=2", "epochs=30")]
    keys += [
        f"model.diffusion.{key}" for key in ("members=2", "width=3", "components=2", "epochs=2")
    ]
    before, ran = contents(run), call("train", *keys, "n_samples=20").ok()
    assert "already trained" not in ran.out and run.name in ran.err
    assert len([*run.parent.iterdir()]) == 2 and contents(run) == before
