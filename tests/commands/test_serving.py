"""`cardcp-export`, and the code of docs/serving.md, each in an environment without cardcp."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cardcp

pytestmark = pytest.mark.exports
ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/serving.md").read_text()
PYTHON, MLFLOW = re.findall(r"```python\n(.*?)```", PAGE, re.S)
(NODE,) = re.findall(r"```js\n(.*?)```", PAGE, re.S)
HOUSES = {"area": [85, 120.5], "age": [12, None], "kind": ["flat", "castle"]}
HOUSES |= {"town": ["town 3", None], "garden": [True, False], "sold": ["2021-03-01", "2022-01-15"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, call_in, houses):
    houses().to_csv((folder := tmp_path_factory.mktemp("serving")) / "houses.csv", index=False)
    data = "data=table", "data.path=houses.csv", "data.target=price"
    short = "model.prior.epochs=10", "model.diffusion.epochs=3"
    call_in(folder, "train", *data, *short, "run=run").ok()
    shown = call_in(folder, "export", "run=run").ok().out
    assert "Inputs: area, age, kind, town, garden, sold" in shown and "alpha=0.1" in shown
    return folder


def assert_prints_pythons_ends(folder, *line, **environment):
    done = subprocess.run(
        line, cwd=folder, env=os.environ | environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    ends = cardcp.load(folder / "run").predict_interval(pd.DataFrame(HOUSES))
    assert (abs(np.c_[found["lower"], found["upper"]] - ends) < 1e-3 * np.diff(ends)).all()


def test_with_only_onnx_runtime_and_numpy(folder, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    for name in ("onnxruntime", "numpy"):
        for path in Path(sysconfig.get_path("platlib")).glob(f"{name}*"):
            (packages / path.name).symlink_to(path)
    bare = (
        "import importlib.util as u; assert not (u.find_spec('torch') or u.find_spec('cardcp'))\n"
    )
    assert_prints_pythons_ends(folder, tmp_path / "bin/python", "-I", "-c", bare + PYTHON)


@pytest.mark.needs("node")
@pytest.mark.skipif(not (ROOT / ".venv-node").exists(), reason="needs make serving")
def test_in_node(folder):
    (folder / "node_modules").symlink_to(ROOT / ".venv-node/node_modules")
    (folder / "serve.mjs").write_text(NODE)
    assert_prints_pythons_ends(folder, "node", "serve.mjs")


@pytest.mark.skipif(not (ROOT / ".venv-mlflow").exists(), reason="needs make serving")
def test_in_mlflow(folder):
    local = {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    python = ROOT / ".venv-mlflow/bin/python"
    assert_prints_pythons_ends(folder, python, "-I", "-c", PYTHON + MLFLOW, **local)


def test_mistakes_are_refused_and_lose_nothing(call_in, folder):
    before = (folder / "houses.csv").read_bytes()
    for keys, phrase in {
        ("run=run", "output=houses.csv"): "overwrite=true",
        ("run=run", "output=run"): "is a folder",
        ("run=run", "output=houses.csv/model.onnx"): "is a file",
        ("run=run", "alpha=0.2"): "cardcp-calibrate",
        ("run=run", "input=houses.csv"): "cardcp-predict",
        ("run=run", "calibration=other"): "other",
        ("run=nowhere",): "nowhere",
        (): "run=",
    }.items():
        call_in(folder, "export", *keys).refused(phrase)
    assert (folder / "houses.csv").read_bytes() == before


def test_without_the_extra(call_in, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    call_in(folder, "export", "run=run").refused("pip install", "onnxscript")
