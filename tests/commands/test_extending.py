"""Data, a model and a score of one's own, made of public names alone: `examples/own`."""

import json
import re
import shutil
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch

import cardcp
from cardcp.conformal.methods import SplitCP
from cardcp.prediction import ClassPrediction

OWN = Path(__file__).resolve().parents[2] / "examples/own"
CHOICES = "-cd", "my conf", "data=friedman"


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    return shutil.copytree(OWN, tmp_path / "my conf", ignore=shutil.ignore_patterns("__pycache__"))


def test_they_import_nothing_private():
    imports = [re.findall(r"(?:from|import) cardcp\S*", p.read_text()) for p in OWN.glob("*.py")]
    assert {line for lines in imports for line in lines} == {"import cardcp"}


def test_they_are_swept_against_ours_into_one_table(call, tmp_path):
    sweep = "model=ridge,ensemble", "score=scaled,quantile", "data.split=0,1"
    call("train", "-m", *CHOICES, *sweep, "model.prior.epochs=40").ok()
    call("report").ok()
    table = pd.read_csv("runs/report.csv")
    assert table.runs.tolist() == [2] * 4 and table.coverage.between(0.8, 0.97).all()
    rmse = table.groupby("model").rmse.mean()
    assert rmse["ensemble"] < rmse["ridge"] < 3.5
    assert "friedman & 2 & \\textbf{" in (tmp_path / "runs/report.tex").read_text()


def test_a_run_of_them_needs_their_folder_or_their_classes(call, own):
    call("train", *CHOICES, "model=ridge", "score=scaled", "run=run").ok()
    rows = import_module("friedman").Friedman(target="y", rows=5).read()
    rows.to_csv("new.csv")
    call("predict", "run=run", "input=new.csv").refused("-cd")
    call("predict", "-cd", own, "run=run", "input=new.csv").ok()
    with pytest.raises(cardcp.CardcpError, match="score_class="):
        cardcp.load("run")
    classes = import_module("ridge").Ridge, import_module("scaled").Scaled
    loaded = cardcp.load("run", model_class=classes[0], score_class=classes[1])
    assert loaded.predict_interval(rows)[:, 0] == pytest.approx(
        pd.read_csv("predictions.csv").lower
    )


def test_a_point_predictor(call, own, tmp_path):
    (own / "model/average.yaml").write_text("_target_: average.Average\n")
    (own / "average.py").write_text("""
import cardcp, torch
class Average(cardcp.Model):
    gives_distribution = False
    def fit(self, data, make_trainer): pass
    def predict(self, x, sampling): return self.from_points(x, torch.zeros(len(x), 1))
""")
    assert "no better than a constant" in call("train", *CHOICES, "model=average", "run=a").ok().out
    metrics = json.loads((tmp_path / "a/metrics.json").read_text())
    assert metrics["rmse"] == pytest.approx(metrics["constant_rmse"])
    assert (tmp_path / "a/calibration/cp-residual-0.1").is_dir()


def test_a_score_for_classes_is_one_formula():
    @dataclass(frozen=True, kw_only=True)
    class Rank(cardcp.ClassScore):
        def formula(self, p, u, rank):
            return rank + u

    logits = torch.tensor([3.0, 2, 1, 0]).repeat(100, 1)
    prediction, method = ClassPrediction(logits, torch.arange(100)), SplitCP(Rank(alpha=0.1))
    method.calibrate(prediction, torch.arange(100) % 2)
    assert method.predict(prediction).members.any(0).tolist() == [True, True, False, False]
