"""CQR, segments and weights."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cardcp import CardcpError, CardcpWarning, ConformalRegressor, load
from cardcp.data.context import as_segments
from cardcp.prediction import ClassPrediction, NumberPrediction, joined

NINE = np.arange(1.0, 10)


def inside(bands, y):
    return (bands[:, 0] <= y) & (y <= bands[:, 1])


def test_cqr_moves_both_ends_and_swaps_crossed_quantiles(tmp_path):
    ends = np.array([[-1, 1], [1, -1], [-1, 1]] * 3)
    ConformalRegressor(score="quantile", alpha=0.2).calibrate(ends, NINE).save(tmp_path / "saved")
    found = load(tmp_path / "saved").predict_interval([[0, 10], [10, 0]])
    assert found == pytest.approx(np.array([[-7, 17]] * 2))
    with pytest.raises(CardcpError, match="lower and upper"):
        ConformalRegressor(score="quantile").calibrate(NINE, NINE)


@pytest.mark.parametrize("method", ["cp", "ncp", "online"])
def test_cqr_covers_several_targets_jointly(method):
    random = np.random.default_rng(0)
    scale = random.uniform(1, 5, (4000, 1)) * [1, 100]
    y, ends = random.normal(0, scale), np.stack([-scale, scale], -1)
    made = ConformalRegressor(method, score="quantile").calibrate(ends[:2000], y[:2000])
    box = made.predict_interval(ends[2000:])
    assert (np.abs(y[2000:]) <= box[..., 1]).all(1).mean() == pytest.approx(0.9, abs=0.03)


def test_each_segment_has_its_own_threshold_and_small_ones_keep_everything(tmp_path):
    y, by = np.r_[NINE, 10 * NINE, 1], [1] * 9 + [None] * 9 + ["rare"]
    with pytest.warns(CardcpWarning, match="'rare' has 1"):
        ConformalRegressor().calibrate(0 * y, y, by=by).save(tmp_path / "saved")
    made = load(tmp_path / "saved")
    with pytest.warns(CardcpWarning, match="'new' has 0"):
        found = made.predict_interval(np.zeros(4), by=[1.0, np.nan, "rare", "new"])
    assert found[:, 1] == pytest.approx([9, 90, np.inf, np.inf])
    assert made.fitted_["segments"] == {"1": 9, "(missing)": 9, "rare": 1}
    assert made.predict_interval([], by=[]).shape == (0, 2)


def test_a_segments_name_does_not_depend_on_its_container():
    days = pd.Series(pd.to_datetime(["2020-01-02", None]))
    for by in (days, days.to_numpy(), days.dt.date, days.astype("category"), days.to_frame()):
        assert as_segments(by, 2).names.tolist() == ["2020-01-02", "(missing)"]
    pairs = pd.DataFrame({"b": ["x", "y"], "a": [1.0, 2.0]})
    assert (as_segments(pairs, 2).names == as_segments([(1, "x"), (2, "y")], 2).names).all()
    assert as_segments(torch.tensor([3, 4]), 2).names.tolist() == ["3", "4"]


@pytest.mark.parametrize("settings", [{}, {"method": "ncp", "k": 100}])
def test_every_segment_is_covered_over_splits(settings):
    random, shares = np.random.default_rng(0), []
    by = np.repeat([0, 1, 2], [500, 90, 10])
    for seed in range(80):
        f, (y, new) = random.normal(size=600), random.normal(0, 1 + by / 4, (2, 600))
        made = ConformalRegressor(random_state=seed, **settings).calibrate(f, f + y, by=by)
        assert made.fitted_["segments"]["2"] >= 9
        hits = inside(made.predict_interval(f, by=by), f + new)
        shares.append([hits[by == each].mean() for each in range(3)])
    error = 3 * np.std(shares, 0) / 80**0.5
    assert (np.mean(shares, 0) > 0.9 - error).all() and np.mean(shares, 0)[0] < 0.92


def test_the_new_rows_own_weight_counts():
    made = ConformalRegressor(alpha=0.5)
    with pytest.warns(CardcpWarning, match="3 effective rows of 4"):
        made.calibrate([0] * 4, [1, 2, 3, 4], weights=[4, 3, 2, 1])
    assert made.fitted_["effective_rows"] == pytest.approx(100 / 30)
    with pytest.warns(CardcpWarning, match="weigh too much"):
        found = made.predict_interval([0] * 5, weights=[0, 4, 5, 10, 11])
    assert found[:, 1] == pytest.approx([2, 2, 3, 4, np.inf])


@given(st.integers(1, 200), st.sampled_from([0.05, 0.1, 0.3]), st.floats(1e-9, 1e9))
def test_equal_weights_give_split_cp(n, alpha, weight):
    f, y = np.zeros(n), np.arange(n)
    weighted = ConformalRegressor(alpha=alpha).calibrate(f, y, weights=np.full(n, weight))
    plain = ConformalRegressor(alpha=alpha).calibrate(f, y).predict_interval([0])
    assert (weighted.predict_interval([0], weights=[weight]) == plain).all()


@pytest.mark.parametrize("settings", [{}, {"method": "ncp", "k": 200}])
def test_true_weights_cover_shifted_rows_over_splits(settings):
    random, shares = np.random.default_rng(0), []
    for _ in range(60):
        x, new = random.normal([[0], [0.7]], 1, (2, 500))
        made = ConformalRegressor(**settings)
        made.calibrate(0 * x, random.normal(0, np.exp(x)), weights=np.exp(0.7 * x))
        bands = made.predict_interval(0 * new, weights=np.exp(0.7 * new))
        shares.append(inside(bands, random.normal(0, np.exp(new))).mean())
    assert 0.9 - 3 * np.std(shares) / 60**0.5 < np.mean(shares) < 0.94


@pytest.mark.parametrize(("mean", "spread"), [(0.8, 1), (0, 1.6)])
def test_estimated_weights_cover_shifted_rows_and_are_saved(mean, spread, tmp_path):
    random = np.random.default_rng(0)
    x, new, test = random.normal(size=(3, 4000, 2))
    for each in (new, test):
        each[:, 0] = mean + spread * each[:, 0]
    y, truth = (random.normal(0, 0.1 + each[:, 0] ** 2) for each in (x, test))
    plain = ConformalRegressor().calibrate(0 * y, y).predict_interval(0 * y)
    ConformalRegressor().calibrate(0 * y, y, x, shift=new).save(tmp_path / "saved")
    bands = load(tmp_path / "saved").predict_interval(0 * y, test)
    assert inside(plain, truth).mean() < 0.85
    assert inside(bands, truth).mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize(
    ("method", "before", "after", "message"),
    [
        ("cp", {"by": NINE}, {}, "had by="),
        ("cp", {}, {"by": NINE}, "had no by="),
        ("cp", {"weights": NINE}, {}, "had weights="),
        ("cp", {"by": [1, 2]}, {}, "2 labels"),
        ("cp", {"weights": -NINE}, {}, "negative"),
        ("cp", {"weights": 0 * NINE}, {}, "all 0"),
        ("cp", {"shift": NINE}, {}, "Pass features"),
        ("cp", {"shift": NINE, "features": NINE}, {}, "at least 20"),
        ("online", {"by": NINE}, {}, "cp or ncp"),
        ("online", {}, {"weights": NINE}, "cp or ncp"),
    ],
)
def test_context_is_never_ignored(method, before, after, message):
    with pytest.raises(CardcpError, match=message):
        ConformalRegressor(method).calibrate(NINE, NINE, **before).predict_interval(NINE, **after)


@pytest.mark.parametrize("kind", [ClassPrediction, NumberPrediction])
def test_context_survives_slicing_and_joining(kind):
    keys, x = torch.arange(3), torch.eye(3)
    whole = kind(x, keys, segments=as_segments([*"abc"], 3), weights=keys.double(), inputs=x)
    found = joined([whole[torch.tensor([2])], whole[:2]])
    assert found.segments.names.tolist() == [*"cab"] and found.weights.tolist() == [2, 0, 1]
    assert found.inputs.argmax(1).tolist() == [2, 0, 1]
