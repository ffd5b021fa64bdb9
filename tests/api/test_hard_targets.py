"""Means and draws under skewed targets, outliers and repeated rows."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.hard_targets import table
from cardcp import CardcpError, CARDRegressor, load
from cardcp.distributions.gaussians import Gaussians
from cardcp.distributions.units import Decoded, Units
from cardcp.randomness import Repeats

STORED = Path(__file__).resolve().parents[1] / "stored"


@pytest.mark.parametrize("sigma", [1, 2, 3])
def test_a_lognormal_mean_is_near_the_truth_and_no_worse_than_the_priors(sigma, call):
    x, y, truth = table(f"lognormal {sigma}", 1)
    pd.DataFrame(x[:1200]).add_prefix("x").assign(y=y[:1200]).to_csv("rows.csv", index=False)
    keys = "data.path=rows.csv", "data.target=y", "data.test=0.5", "data.calibration=0"
    call("train", "data=table", *keys, "n_samples=20", "run=run").ok()
    assert np.abs(load("run").predict(x[1200:1800]) - truth[1200:1800]).mean() < truth.mean()
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["rmse"] < 1.1 * metrics["prior_rmse"]


def test_a_mean_is_kept_unless_it_rests_on_an_unseen_tail():
    units = Units(*torch.tensor([[0, 1, 0, 1, -math.inf, math.inf, 0, 1000]]).double().T)
    variances = torch.tensor([0.25, 0.25, 0.25, 36]).double().view(2, 2, 1)
    own = Decoded(Gaussians(3 + 0 * variances, variances, torch.arange(2), 2), units)
    assert own.mean[0].item() == pytest.approx(math.sinh(3) * math.exp(0.125)) and own.mean[1] > 1e6
    assert own.robust_mean(torch.full((2, 1), 7.0).double())[:, 0].tolist() == [own.mean[0], 7]


def test_one_wild_value_hardly_changes_the_intervals():
    x, y, truth = table("one wild value", 0)

    def fitted(rows):
        model = CARDRegressor(prior_epochs=30, diffusion_epochs=10).fit(x[rows], y[rows])
        return model.calibrate(x[600:1100], y[600:1100])

    wild = fitted(slice(600))
    lengths = [
        np.diff(m.predict_interval(x[1100:1400])).mean() for m in (wild, fitted(slice(1, 600)))
    ]
    assert lengths[0] == pytest.approx(lengths[1], rel=0.1)
    assert np.abs(wild.predict(x[1100:1400]) - truth[1100:1400]).mean() < 0.05


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_a_target_past_the_limit_is_refused(size):
    x = np.random.default_rng(0).normal(size=(50, 2))
    with pytest.raises(CardcpError, match=r"1e[+-]150"):
        CARDRegressor().fit(x, size * x[:, 0])


@pytest.mark.parametrize("kind", ["card", "ensemble", "gcds"])
def test_equal_rows_get_independent_draws(kind):
    random = np.random.default_rng(0)
    x, y = random.choice(["a", "b", "c"], (400, 1)), random.normal(100, 10, 400)
    model = CARDRegressor(model=kind, prior_epochs=10, diffusion_epochs=3).fit(x, y)
    draws = model.sample(x, 200)
    assert draws.sum(0).std() == pytest.approx(20 * draws.std(1).mean(), rel=0.2)
    assert np.array_equal(model.sample(x, 5, random_state=1), model.sample(x, 5, random_state=1))
    assert not np.isin(model.sample(x, 5, random_state=2), model.sample(x, 5, random_state=1)).any()


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=40), st.integers(1, 9))
def test_repeated_keys_are_told_apart_in_any_chunks(values, size):
    keys, repeats = torch.tensor(values), Repeats()
    whole = Repeats().told_apart(keys)
    assert len(whole.unique()) == len(keys) and set(values) <= set(whole.tolist())
    assert torch.equal(torch.cat([repeats.told_apart(some) for some in keys.split(size)]), whole)


def test_a_format_1_model_keeps_its_intervals_while_its_wrong_mean_is_corrected():
    """The released code made this sample, from a lognormal target."""
    folder = STORED / "1-corrected/skewed"
    released = {
        key: np.array(v) for key, v in json.loads((folder / "released.json").read_text()).items()
    }
    model = load(folder)
    x, mean, ends = released["x"], released["predict"], released["predict_interval"]
    np.testing.assert_allclose(model.predict_interval(x), ends, rtol=1e-6)
    np.testing.assert_allclose(model.sample(x, 3), released["sample"], rtol=1e-6)
    wrong, same = mean > 1e4, np.isclose(model.predict(x), mean, rtol=1e-6)
    assert wrong.any() and same.any() and model.predict(x).max() < 1e4 and not same[wrong].any()
