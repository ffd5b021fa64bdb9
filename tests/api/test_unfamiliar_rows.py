"""Rows unlike the training rows get wider predictions, small p-values and a warning."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import betabinom

from cardcp import CARDClassifier, CardcpError, CardcpWarning, CARDRegressor, load
from cardcp.distributions.factors import FactorMixture
from cardcp.runs.watch import at_least

QUICK = {"prior_epochs": 25, "diffusion_epochs": 8}


def stones(n, seed):
    """A skewed price, which grows with the size and the grade. The shelf does not matter."""
    random = np.random.default_rng(seed)
    size, grade = random.uniform(4, 9, n), random.integers(0, 3, n)
    x = pd.DataFrame(
        {
            "size": size,
            "weight": size**3 / 270 * random.lognormal(0, 0.05, n),
            "grade": np.array(["fair", "good", "ideal"])[grade],
            "shelf": random.normal(50, 5, n),
            "year": 2020.0,
            "cut": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 700, n), "D"),
        }
    )
    return x, size**4 * (1 + grade) * random.lognormal(0, 0.1, n)


TRAIN, CALIBRATION, (X, Y) = stones(600, 0), stones(400, 1), stones(400, 2)
FAULTS = {
    "a sentinel": ("size", -999.0),
    "a huge sentinel": ("weight", 1e300),
    "centimetres": ("size", X["size"] / 10),
    "grams": ("weight", X["weight"] * 200),
    "a flipped sign": ("size", -X["size"]),
    "a gap": ("size", np.nan),
    "a new level": ("grade", "superb"),
    "a gap in a word": ("grade", None),
}


@pytest.fixture(scope="module")
def model():
    return CARDRegressor(**QUICK).fit(*TRAIN).calibrate(*CALIBRATION)


def lengths(model, x):
    return np.diff(model.predict_interval(x))[..., 0]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_input_is_never_narrow_and_is_named(model, fault):
    column, values = FAULTS[fault]
    dirty = X.assign(**{column: values})
    with pytest.warns(CardcpWarning, match=f"unlike the calibration rows in {column},"):
        assert lengths(model, dirty).min() >= np.median(lengths(model, X))
    found = model.novelty(dirty)
    assert ((found.p_value <= 0.05) & (found.column == column)).mean() >= 0.95
    assert np.isfinite(model.predict(dirty)).all()


@pytest.mark.parametrize(("column", "value"), [("year", 2021.0), ("cut", pd.Timestamp("1900"))])
def test_a_changed_constant_and_a_placeholder_date_are_named(model, column, value):
    found = model.novelty(X.assign(**{column: value}))
    assert (found.column == column).all() and found.p_value.max() < 0.01


def test_rows_in_the_wrong_unit_are_still_mostly_covered(model):
    assert model.covers(X.assign(size=X["size"] / 10, weight=X.weight / 1000), Y).mean() > 0.7


def test_inputs_that_do_not_go_together_are_found(model):
    found = model.novelty(X.assign(size=4.5, weight=2.5))
    assert found.p_value.max() < 0.05 and {*found.column} <= {"size", "weight"}


def test_one_wrong_row_is_enough_for_a_warning(model):
    with pytest.warns(CardcpWarning, match="1 of 1 rows are unlike the calibration rows in size"):
        model.predict(X[:1].assign(size=0.0))


def test_ordinary_rows_and_later_dates_raise_no_alarm(model):
    later = X.assign(cut=X.cut + pd.Timedelta(days=2000)).set_axis(X.index + 7)
    with warnings.catch_warnings(action="error"):
        model.predict_interval(later)
    found = model.novelty(later)
    assert found.index.equals(later.index)
    assert [(found.p_value <= level).mean() for level in (0.05, 0.5)] == pytest.approx(
        [0.05, 0.5], abs=0.07
    )
    ranks = np.sort(model.novelty(CALIBRATION[0]).p_value) * 401
    assert ranks == pytest.approx(np.arange(2, 402))


def test_an_input_that_does_not_matter_does_little_harm(model):
    moved = X.assign(shelf=X.shelf + 40)
    assert model.covers(moved, Y).mean() > 0.8
    assert np.median(lengths(model, moved) / lengths(model, X)) < 3


def test_a_row_does_not_depend_on_its_batch_or_on_saving(model, tmp_path):
    mixed = pd.concat([X[:20], X[20:40].assign(size=20.0)])
    model.save(tmp_path / "saved")
    again = load(tmp_path / "saved")
    apart = np.concatenate([again.predict_interval(part) for part in (mixed[:20], mixed[20:])])
    np.testing.assert_allclose(model.predict_interval(mixed), apart, rtol=1e-9)
    pd.testing.assert_frame_equal(again.novelty(mixed), model.novelty(mixed))


@pytest.mark.parametrize(
    "keys", [{}, {"denoiser": "mlp"}, {"prior": "lightgbm"}, {"targets": 2}], ids=str
)
def test_the_spread_grows_with_the_distance(keys):
    random, keys = np.random.default_rng(0), dict(keys)
    x = random.uniform(-1, 1, (400, 2))
    y = x[:, :1] + 0.05 * random.normal(size=(400, keys.pop("targets", 1)))
    fitted = CARDRegressor(**QUICK, **keys).fit(x, y)
    draws = fitted.sample(np.c_[[0.5, 1.3, 2, 4], np.zeros(4)], 400)
    assert (np.diff(draws.std(1), axis=0) > 0).all() and (
        draws[3].std(0) > 4 * draws[0].std(0)
    ).all()


@pytest.mark.parametrize("labels", [1, 2])
def test_probabilities_flatten_with_the_distance(labels):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (400, 2))
    y = (x[:, :1] + 0.2 * random.normal(size=(400, labels)) > 0).astype(int).squeeze()
    fitted, new = CARDClassifier(**QUICK).fit(x, y), np.c_[[0.9, 5, 999], np.zeros(3)]
    chances = fitted.predict_proba(new)[:, 1]
    assert chances[0] > 0.95 and chances[0] > chances[1] > chances[2] and chances[2] < 0.7
    assert (fitted.sample(new, 400)[:, :, 1] > 0.5).mean(1) == pytest.approx(chances, abs=0.1)


def test_a_model_without_an_extent_halves_its_calibration_rows():
    plain = CARDRegressor(model="prior", prior_epochs=2).fit(*TRAIN)
    with pytest.raises(CardcpError, match="not calibrated"):
        plain.novelty(X)
    with pytest.raises(CardcpError, match="ten rows or more"):
        plain.calibrate(X[:9], Y[:9]).novelty(X)
    found = plain.calibrate(*CALIBRATION).novelty(X.assign(size=-999))
    assert (found.column == "size").all() and (found.p_value == 1 / 201).all()


def test_a_column_that_has_moved_on_hides_no_other(model):
    later = [x.assign(shelf=x.shelf + 100, year=2021.0) for x in (CALIBRATION[0], X)]
    with pytest.warns(CardcpWarning, match="unlike the training rows in shelf, year"):
        moved = copy.copy(model).calibrate(later[0], CALIBRATION[1])
    assert (moved.novelty(later[1]).p_value <= 0.05).mean() < 0.1
    found = moved.novelty(later[1].assign(grade="superb"))
    assert (found.column == "grade").mean() > 0.95 and found.p_value.max() < 0.02


def test_a_sentinel_in_training_does_not_stretch_the_range():
    x = TRAIN[0][["size"]].copy()
    x.iloc[0] = -999
    fitted = CARDRegressor(**QUICK).fit(x, TRAIN[0]["size"] + np.sin(np.arange(600)) / 3)
    usual, wrong = (fitted.sample(X[["size"]] / k, 100).std(1) for k in (1, 10))
    assert wrong.min() > 1.25 * np.median(usual)


def test_cv_plus_keeps_its_level_on_a_sparse_table():
    random = np.random.default_rng(0)
    x, y = random.random((500, 200)) * (random.random((500, 200)) < 0.01), random.normal(size=100)
    fitted = CARDRegressor(model="prior", prior_epochs=1).fit_calibrate(x[:100], y, folds=2)
    assert (fitted.novelty(x[100:]).p_value <= 0.05).mean() < 0.12


def test_a_misspelt_column_of_many_rare_levels_is_named():
    random = np.random.default_rng(0)
    x = pd.DataFrame({"town": random.zipf(1.4, 1500).astype(str), "a": random.normal(size=1500)})
    x["town"] = "t" + x.town
    fitted = CARDRegressor(prior_epochs=1, diffusion_epochs=1, categorical=["town"])
    fitted.fit(x[:600], x.a[:600]).calibrate(x[600:1100], x.a[600:1100])
    with pytest.warns(CardcpWarning, match="unlike the calibration rows in town"):
        fitted.predict(x[1100:].assign(town="zz" + x.town))


def test_new_groups_of_like_rows_raise_no_alarm():
    x = np.random.default_rng(0).normal(size=(500, 2)).repeat(10, 0)
    groups, fitted = np.arange(5000) // 10, CARDRegressor(prior_epochs=1, diffusion_epochs=1)
    fitted.fit(x[:600], x[:600, 0], groups=groups[:600])
    fitted.calibrate(x[600:1000], x[600:1000, 0], groups=groups[600:1000])
    with warnings.catch_warnings(action="error"):
        assert len([fitted.predict(part) for part in np.split(x[1000:], 10)]) == 10


def test_any_other_x_is_judged_by_its_features():
    torch.manual_seed(0)
    x = torch.randn(900, 6, 2)
    layers = torch.nn.Flatten(), torch.nn.Linear(12, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)
    fitted = CARDRegressor(
        backbone=torch.nn.Sequential(*layers), prior_epochs=2, diffusion_epochs=1
    )
    fitted.fit(x[:300], x[:300, 0, 0]).calibrate(x[300:600], x[300:600, 0, 0])
    usual, odd = fitted.novelty(x[600:]), fitted.novelty(x[600:] + 9)
    assert (usual.p_value <= 0.05).mean() < 0.12 and (odd.p_value <= 0.05).mean() > 0.9
    assert odd.column.isna().all()
    with pytest.warns(CardcpWarning, match="unlike the calibration rows, where"):
        assert fitted.predictor_(x[600:] + 9)["novelty"].tolist() == odd.p_value.tolist()


@given(st.integers(1, 300), st.integers(2, 500), st.floats(0, 1), st.floats(0, 0.5))
def test_the_count_of_novel_rows_is_beta_binomial(rows, total, share, level):
    count, rank = round(share * rows), max(1, int(level * total))
    expected = betabinom(rows, rank, total - rank).sf(count - 1)
    found = at_least(count, rows, rank, total)
    assert found == pytest.approx(expected, abs=1e-9) or (found == 1 and expected > 0.3)


@given(st.floats(0, 9), st.floats(0, 9))
def test_blurring_adds_its_variance_and_keeps_a_mixture_standard(variance, least):
    means, variances = torch.tensor([[[-0.6], [0.6]]]), torch.tensor([[[0.28], [1.0]]])
    mixture = FactorMixture.diagonal(torch.full((1, 2), 0.5).log(), means, variances)
    wider, scale = mixture.blurred(*torch.tensor([variance, least]).view(2, 1, 1))
    expected = (variances + variance).clamp(min=least)
    torch.testing.assert_close(wider.variances * scale**2, expected)
    assert wider.moments()[1].item() == pytest.approx(1)
