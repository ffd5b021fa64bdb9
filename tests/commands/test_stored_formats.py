"""What every release stored still opens, and gives the answers that it gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cardcp import CardcpError, load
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


def test_a_half_finished_run_of_format_1_goes_on_from_its_checkpoints(call, tmp_path):
    run = shutil.copytree(STORED / "1/run", tmp_path / "old")
    for name in ("model", "calibration", "checkpoints/diffusion"):
        shutil.rmtree(run / name)
    (run / "metrics.json").unlink()
    assert "Prior" not in call("train", f"run={run}").ok().err
    expected = json.loads((run / "expected.json").read_text())
    found = load(run).predict_interval(expected["x"])
    np.testing.assert_allclose(found, expected["predict_interval"], rtol=1e-3)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("data=diabetes", "card-split0-seed0-dce2920a"),
        ("data=digits model=prior backbone=mlp_paper", "prior-split0-seed0-cfe2c678"),
        ("data=diabetes model=card_paper seed=1", "card_paper-split0-seed1-cf7c961a"),
        ("data=toy_linear model=ensemble data.split=2", "ensemble-split2-seed0-5690a944"),
    ],
)
def test_a_released_command_line_leads_to_the_same_folder(call, monkeypatch, line, name):
    def stop(job, *_):
        raise CardcpError(job.run.path.name)

    monkeypatch.setattr("cardcp.runs.stages._at_work", stop)
    call("train", *line.split()).refused(name)


def test_an_old_sweep_does_not_train_again_when_a_default_changes(call, tmp_path, monkeypatch):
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
    assert "already trained" in call("train", *keys, "n_samples=20").ok().out
    assert [*run.parent.iterdir()] == [run] and len([*run.glob("calibration/*")]) == 1
    assert "already trained" not in call("train", *keys, "model.diffusion.lr=0.1").ok().out
