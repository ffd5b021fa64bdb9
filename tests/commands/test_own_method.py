"""`examples/own/pac.py`, by command and from Python."""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from cardcp import CardcpError, ConformalClassifier, ConformalRegressor, load

OWN = Path(__file__).resolve().parents[2] / "examples/own"


@pytest.fixture
def pac(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(OWN)])
    return import_module("pac").Pac


def test_from_python(pac):
    y = np.arange(1.0, 101)
    # P(Binomial(100, 0.9) ≤ 94) = 0.942 and P(… ≤ 95) = 0.976, so the 96th score is the threshold.
    bands = ConformalRegressor(pac(delta=0.05)).calibrate(0 * y, y)
    np.testing.assert_allclose(bands.predict_interval([0]), [[-96, 96]])


def test_by_command(pac, call):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(600, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    np.savez("scores.npz", logits=logits, labels=labels)
    asked = "data=logits", "data.path=scores.npz", "method=pac", "method.delta=0.01", "run=run"
    call("calibrate", "-cd", OWN, *asked, "score=lac", "score.temperature=1").ok()
    with pytest.raises(CardcpError, match="method_class="):
        load("run")
    rows = np.random.default_rng(0).permutation(600)[:300]
    sets = ConformalClassifier(pac(delta=0.01), "lac", temperature=1)
    sets.calibrate(logits[rows], labels[rows])
    loaded = load("run", method_class=pac)
    assert loaded.method == sets.method
    assert np.array_equal(loaded.predict_set(logits), sets.predict_set(logits))
