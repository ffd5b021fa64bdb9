"""A command uses the newest calibration, and never the results of other rows or other code."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cardcp import load

OWN = Path(__file__).resolve().parents[2] / "examples/own"
PRIOR = "model.prior.epochs=2", "model.prior.members=2", "model.prior.tiles=false"
TABLE = "data=table", "data.path=rows.csv", "data.target=y", "model=prior", *PRIOR
CARD = *PRIOR, "model.diffusion.epochs=1", "n_samples=10", "sampler.steps=2"

pytestmark = pytest.mark.filterwarnings("ignore:.*several calibrations")


def table(seed, noise=1.0, n=200):
    random = np.random.default_rng(seed)
    x, at = random.normal(size=n), 1_700_000_000 + 128 * random.integers(0, 900, n)
    when = pd.to_datetime(at - 40, unit="s")
    return pd.DataFrame({"x": x, "at": at, "when": when, "y": x + noise * random.normal(size=n)})


@pytest.fixture
def years(call):
    for seed, name in enumerate(["rows", "2025", "2026", "2027"]):
        table(seed, 1 + seed).to_csv(f"{name}.csv", index=False)
    call("train", *TABLE, "run=run").ok()


def default(call):
    """Its name, which both `predict` and `load` give, whatever the files' times."""
    for age, path in enumerate(sorted(Path("run").rglob("*"))):
        os.utime(path, (0, 10**9 - age))
    model, said = load("run"), call("predict", "run=run", "input=2025.csv").ok().out
    assert f"Calibration: {model.calibration_}\n" in said
    lower = model.predict_interval(pd.read_csv("2025.csv"))[:, 0]
    assert pd.read_csv("predictions.csv").lower.to_numpy() == pytest.approx(lower)
    return model.calibration_


def test_the_default_is_the_first_calibration_on_the_newest_rows(call, years):
    for keys, expected in [
        ("alpha=0.2", "cp-residual-0.1"),
        ("input=2025.csv name=b", "b"),
        ("input=2025.csv name=a alpha=0.5", "b"),
        ("alpha=0.3", "b"),
        ("input=2026.csv name=c", "c"),
        ("input=2025.csv name=d alpha=0.4", "c"),
        ("input=2025.csv name=b overwrite=true", "c"),
        ("input=2027.csv name=a overwrite=true", "a"),
    ]:
        call("calibrate", "run=run", *keys.split()).ok()
        assert default(call) == expected, keys
    assert (
        "calibration a, which cardcp-predict uses by default" in Path("run/report.html").read_text()
    )
    model = load("run", "b")
    assert model.calibration_ == "b"
    assert model.calibrate(table(9), table(9).y).calibration_ is None


def test_an_online_calibration_is_as_new_as_its_last_update(call, years):
    call("calibrate", "run=run", "method=online", "name=live").ok()
    assert default(call) == "cp-residual-0.1"
    call("calibrate", "run=run", "method=cp", "input=2025.csv").ok()
    assert default(call).startswith("cp-residual-0.1-")
    call("calibrate", "run=run", "name=live", "input=2026.csv").ok()
    assert default(call) == "live"


CHANGES = {
    "all times": lambda f: f.assign(at=f["at"] + 50),
    "one time": lambda f: f.assign(at=f["at"] + (f.index == 7)),
    "dates": lambda f: f.assign(when=f.when + pd.Timedelta(seconds=5)),
    "a target": lambda f: f.assign(y=f.y + (f.index == 7)),
    "a column": lambda f: f.assign(more=f.x**2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_rows_train_again_and_the_earlier_run_is_kept(call, contents, change):
    where = ["run=runs/a/b"] * (change != "all times")
    table(0).to_csv("rows.csv", index=False)
    call("train", *TABLE, *where).ok()
    (run,) = Path("runs").glob("*/*")
    before = contents(run)
    CHANGES[change](table(0)).to_csv("rows.csv", index=False)
    ran = call("train", *TABLE, *where).ok()
    assert "Prior" in ran.err and "rows have changed" in ran.err and "already" not in ran.out
    assert contents(run / "earlier/1") == before and load(run / "earlier/1").calibration_
    assert "already trained" in call("train", *TABLE, *where).ok().out
    call("evaluate", f"run={run}").ok()


def test_a_file_saved_again_is_the_same_data_and_another_file_is_refused(call, years):
    frame = pd.read_csv("rows.csv")  # which changes last digits, as a spreadsheet's 15 do
    frame.to_csv("rows.csv", index=False, sep=";", decimal=",", float_format="%.15g")
    assert "already trained" in call("train", "run=run").ok().out
    table(0).to_parquet("rows.parquet"), table(0).to_excel("rows.xlsx", index=False)
    for name in ("rows.parquet", "rows.xlsx"):
        assert "already trained" in call("train", "run=run", f"data.path={name}").ok().out
    call("train", "run=run", "data.path=2025.csv").refused("rows have changed", "overwrite=true")


def test_new_rows_that_differ_only_in_late_digits_are_other_rows(call, years):
    CHANGES["all times"](table(1, 2)).to_csv("later.csv", index=False)
    for name in ("2025.csv", "later.csv"):
        call("calibrate", "run=run", f"input={name}").ok()
    described = Path("run/calibration", default(call), "calibrator.json")
    assert json.loads(described.read_text())["input"] == "later.csv"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Copies `examples/own`, and returns a function that adds to one of its files."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    own = shutil.copytree(OWN, tmp_path / "own", ignore=shutil.ignore_patterns("__pycache__"))

    def forget():
        for name in ("helper", *(path.stem for path in OWN.glob("*.py"))):
            sys.modules.pop(name, None)

    def add(module, text):
        with (own / f"{module}.py").open("a") as file:
            file.write(f"\n{text}\n")
        forget()

    forget()
    yield add
    forget()


@pytest.mark.parametrize(
    "choice", ["denoiser=gated", "schedule=sigmoid", "data=friedman", "backbone._target_=net.Net"]
)
def test_an_edited_part_trains_again(call, edit, choice):
    module = choice.partition("=")[2].partition(".")[0]
    edit("net", "import torch\nclass Net(torch.nn.Linear): pass"), edit("helper", "WIDTH = 1")
    edit(module, "from helper import WIDTH")
    keys = "-cd", "own", *["data=diabetes"] * ("data" not in choice), choice, *CARD
    keys += ("run=run",) * (module != "gated")
    call("train", *keys).ok()
    edit(module, "# a comment")
    assert "already trained" in call("train", *keys).ok().out
    edit("helper" if module == "sigmoid" else module, "WIDTH = 2")
    call("calibrate", *keys, "alpha=0.2").ok()  # the run still opens
    ran = call("train", *keys).ok()
    assert "Prior" in ran.err and "has changed" in ran.err and "already" not in ran.out


@pytest.mark.parametrize("choice", ["score=scaled", "method=pac"])
def test_an_edited_score_or_method_calibrates_again_without_training(call, edit, choice):
    call("train", "data=diabetes", *CARD, "run=run").ok()
    keys = "-cd", "own", "run=run", choice
    assert "Calibration" in call("train", *keys).ok().err
    assert "Calibration" not in call("train", *keys).ok().err
    edit(choice.partition("=")[2], "WIDTH = 2")
    err = call("train", *keys).ok().err
    assert "Calibration" in err and "Prior" not in err
    assert len([*Path("run").glob("calibration/*")]) == 2
