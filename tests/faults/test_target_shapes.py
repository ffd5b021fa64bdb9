"""Atoms, bounds, far values and tallies, through the estimators."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from cardcp import CARDClassifier, CardcpError, CARDRegressor, NumberScore, load
from cardcp.data.target_columns import fit_targets, units_of

QUICK = {"prior_epochs": 10, "diffusion_epochs": 3}
SHORT = {"prior_epochs": 15, "diffusion_epochs": 25}


def weather(n, seed=0):
    """Return x, the rain, and the chance that it is 0, which is 0.6 on average."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(n, 2))
    dry = expit(x[:, 0] + 0.5)
    return x, np.where(random.random(n) < dry, 0, random.gamma(2, 3, n)), dry


@pytest.fixture(scope="module")
def rain():
    return CARDRegressor(**SHORT).fit(*weather(1500)[:2])


def test_dry_days_are_a_point_mass(rain):
    x, y, dry = weather(600, 1)
    chance = rain.cdf(x, 0)
    assert chance.mean() == pytest.approx(dry.mean(), abs=0.03)
    assert np.abs(chance - dry).mean() < 0.06
    assert not rain.cdf(x, -1e-9).any()
    np.testing.assert_allclose(rain.cdf(x, 1e-9), chance, atol=1e-6)
    assert (rain.sample(x, 100) == 0).mean() == pytest.approx(chance.mean(), abs=0.01)
    assert np.array_equal(rain.predict_quantiles(x, [0.5])[:, 0] == 0, chance >= 0.5)
    np.testing.assert_allclose(np.exp(rain.log_prob(x, 0 * y)), chance, rtol=1e-6)
    truth = np.where(
        y == 0, np.log(dry), np.log(1 - dry) + stats.gamma(2, scale=3).logpdf(y + 1e-9)
    )
    assert rain.log_prob(x, y).mean() == pytest.approx(truth.mean(), abs=0.05)


def test_the_atom_and_the_density_make_one(rain):
    x, grid = weather(1, 2)[0], np.linspace(1e-6, 80, 2000)
    density = np.exp(rain.log_prob(x.repeat(len(grid), 0), grid))
    assert np.trapezoid(density, grid) + rain.cdf(x, 0)[0] == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("score", ["quantile", "density"])
def test_calibrated_and_saved_it_keeps_its_atom(rain, score, tmp_path):
    rain.save(tmp_path / "plain")
    model = load(tmp_path / "plain").calibrate(*weather(600, 3)[:2], score=score)
    x, y, dry = weather(1000, 4)
    assert 0.87 < model.covers(x, y).mean() < 0.95
    assert model.predict_interval(x).min() == 0
    assert model.cdf(x, 0).mean() == pytest.approx(dry.mean(), abs=0.04)


SHAPES = {
    "a cap": (lambda z: np.minimum(z + 3.3, 3.7), [3.7]),
    "amid the rest": (lambda z: np.where(np.abs(z) < 0.5, 0.1, z), [0.1]),
    "both ends": (lambda z: np.clip(0.5 + z / 2, 0, 1), [0, 1]),
    "whole amounts": (lambda z: np.round(5000 * np.maximum(z, 0)), [0]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_repeated_value_is_an_atom(shape):
    random, (make, atoms) = np.random.default_rng(0), SHAPES[shape]
    x = random.normal(size=(1200, 1))
    y = make(0.6 * x[:, 0] + 0.8 * random.normal(size=len(x)))
    model = CARDRegressor(**SHORT).fit(x, y)
    draws = model.sample(x[:300], 50)
    for atom in atoms:
        mass = model.cdf(x, atom) - model.cdf(x, atom - 1e-9)
        assert mass.mean() == pytest.approx((y == atom).mean(), abs=0.03)
        assert (draws == atom).mean() == pytest.approx(mass[:300].mean(), abs=0.02)


@pytest.mark.parametrize("settings", [{"sampler": "ode"}, {"denoiser": "mlp"}], ids=str)
def test_the_reverse_process_draws_the_atom(settings):
    x, y, _ = weather(1000)
    model = CARDRegressor(prior_epochs=15, diffusion_epochs=60, settings=settings).fit(x, y)
    assert (model.sample(x[:200], 50) == 0).mean() == pytest.approx((y == 0).mean(), abs=0.06)


def test_several_targets_have_atoms_and_soft_bounds():
    x, y, _ = weather(1600)
    y = np.c_[y, np.exp(x[:, 1] + np.random.default_rng(1).normal(size=len(y)))]
    model = CARDRegressor(**SHORT, denoiser="mixture").fit(x[:1000], y[:1000])
    draws = model.sample(x[:300], 50)
    assert (draws[..., 0] == 0).mean() == pytest.approx((y[:1000, 0] == 0).mean(), abs=0.06)
    assert draws[..., 1].min() > 0
    model.calibrate(x[1000:1300], y[1000:1300], score="density")
    assert model.covers(x[1300:], y[1300:]).mean() > 0.84
    assert model.predict_interval(x[:20]).min() >= 0


@pytest.mark.parametrize("sigma", [0.6, 1.5])
def test_a_prices_low_quantiles_are_above_zero_and_right(sigma):
    random = np.random.default_rng(0)
    x = random.normal(size=(3000, 2))
    y = np.exp(3 + 0.7 * x[:, 0] + sigma * random.normal(size=len(x)))
    model = CARDRegressor(**SHORT).fit(x[:1000], y[:1000])
    low = model.predict_quantiles(x[1000:], [0.001, 0.05])
    assert low.min() > 0 and model.sample(x[:200], 200).min() > 0
    assert (y[1000:] < low[:, 1]).mean() == pytest.approx(0.05, abs=0.025)


@given(st.integers(0, 99), st.sampled_from([*SHAPES, "shares"]), st.floats(0.01, 1))
def test_the_warp_rises_and_is_undone(seed, shape, error):
    z = np.random.default_rng(seed).normal(size=300)
    y = torch.tensor(np.sort(expit(3 * z) if shape == "shares" else SHAPES[shape][0](z)))[:, None]
    units = units_of(*fit_targets(y, ["y"], robust=True), False).warped(torch.tensor([error]))
    t = units.encode(y)
    assert units.warp and (t.diff(dim=0) >= 0).all()
    torch.testing.assert_close(units.decode(t), y, rtol=1e-7, atol=1e-9)
    smooth, step = t[~units.is_atom(y)][:, None], 1e-7
    slope = (units.decode(smooth + step) - units.decode(smooth - step)) / (2 * step)
    torch.testing.assert_close(slope, units.slope(units.decode(smooth)), rtol=1e-3, atol=1e-7)


def test_a_rare_group_of_far_targets_is_learned():
    random = np.random.default_rng(0)
    x = np.c_[random.normal(size=(6000, 2)), np.arange(6000) % 250 == 0]
    mean = 10 + x[:, 0] + 1000 * x[:, 2]
    model = CARDRegressor().fit(x[:3000], random.normal(mean)[:3000])
    predicted, mean, marked = model.predict(x[3000:]), mean[3000:], x[3000:, 2] == 1
    assert predicted[marked].mean() == pytest.approx(1010, rel=0.15)
    assert predicted.sum() == pytest.approx(mean.sum(), rel=0.05)
    assert np.abs(predicted - mean)[~marked].mean() < 0.2


@pytest.mark.parametrize(("prior", "rows"), [("auto", 15), ("auto", 30), ("lightgbm", 400)])
def test_one_wild_target_does_no_harm(prior, rows):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows + 300, 3))
    y, errors = 10 + 3 * x[:, 0] + 0.3 * random.normal(size=len(x)), []
    for value in (y[7], 1e9):
        y[7] = value
        model = CARDRegressor(prior=prior).fit(x[:rows], y[:rows])
        errors.append(np.sqrt(np.mean((model.predict(x[rows:]) - y[rows:]) ** 2)))
    assert errors[1] < errors[0] + 0.25 * y[rows:].std()


@pytest.mark.parametrize("sign", [1, -1])
def test_whole_prices_and_debts_never_reach_zero(sign):
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 2))
    y = sign * (3 + np.round(50 * np.exp(1.3 * x[:, 0] + random.normal(size=600))))
    assert (sign * CARDRegressor(**QUICK).fit(x, y).sample(x, 100)).min() >= 1


@pytest.fixture(scope="module")
def prices():
    random = np.random.default_rng(0)
    x = pd.DataFrame({"a": random.normal(size=900), "shop": "old", "ratio": 1.0})
    return x, np.exp(0.5 * x.a + random.normal(size=900)).to_numpy()


@pytest.fixture(scope="module")
def priced(prices):
    """Returns a fresh copy of a model of the first 500 prices, each kind of which trains once."""

    @cache
    def trained(whole, bounds):
        x, y = prices[0][["a"]], prices[1].round() if whole else prices[1]
        settings = bounds and {"data.bounds": [*bounds]}
        return CARDRegressor(**QUICK, settings=settings).fit(x[:500], y[:500])

    return lambda whole=False, bounds=None: deepcopy(trained(whole, bounds))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("context", [{"by": "shop"}, {"weights": "ratio"}], ids=str)
def test_a_guessed_bound_cuts_no_infinite_region(prices, priced, whole, context):
    x, y = prices[0], prices[1].round() if whole else prices[1]
    model = priced(whole)
    given = x[["a", *context.values()]]
    model.calibrate(given[500:], y[500:], **context)
    assert model.predict_interval(given[:200]).min() >= 0
    new = x[:50].assign(shop="new", ratio=1e6)[given.columns]
    assert model.covers(new, -0.5 - y[:50]).all()
    assert (model.predict_interval(new) == [-np.inf, np.inf]).all()


@pytest.mark.parametrize("score", ["quantile", "residual", "density"])
def test_a_declared_bound_always_cuts(prices, priced, score, tmp_path):
    x, y = prices[0][["a", "shop"]], prices[1]
    model = priced(bounds=(-1, 90))
    model.calibrate(x[500:], y[500:], score=score, by="shop").save(tmp_path / "saved")
    ends = load(tmp_path / "saved").predict_interval(x[:20].assign(shop="new"))
    assert (ends == [-1, 90]).all()
    assert model.covers(x[:2].assign(shop="new"), [90, 90.1]).tolist() == [True, False]


@pytest.mark.parametrize("score", ["residual", "density"])
def test_no_score_gives_a_price_a_negative_end(prices, priced, score):
    x, y = prices[0][["a"]], prices[1]
    model = priced().calibrate(x[500:], y[500:], score=score)
    assert model.predict_interval(x).min() >= 0


@dataclass(frozen=True)
class Below:
    limit: torch.Tensor

    def covers(self, y):
        return y[:, 0] <= self.limit


class Excess(NumberScore):
    def __call__(self, prediction, y):
        return (y - prediction.mean)[:, 0]

    def region(self, prediction, threshold):
        return Below(prediction.mean[:, 0] + threshold)


def test_a_region_of_ones_own_class_is_not_cut(prices, priced):
    x, y = prices[0][["a"]], prices[1]
    model = priced().calibrate(x[500:], y[500:], score=Excess)
    assert model.covers(x[500:], y[500:]).mean() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("bounds", [0, [0], [5, 1], ["a", None], [1, None]], ids=str)
def test_bad_bounds_are_refused(prices, bounds):
    with pytest.raises(CardcpError, match=r"data\.bounds"):
        CARDRegressor(settings={"data.bounds": bounds}).fit(prices[0][["a"]], prices[1])


def test_the_cdf_is_calibrated_in_each_segment():
    random = np.random.default_rng(0)
    x = pd.DataFrame({"a": random.normal(size=4500), "site": random.choice(["calm", "wild"], 4500)})
    y = (x.a + random.normal(size=4500) * np.where(x.site == "wild", 3, 0.5)).to_numpy()
    model = CARDRegressor(**QUICK).fit(x[["a"]][:500], y[:500])
    level = model.calibrate(x[500:2500], y[500:2500], by="site").cdf(x[2500:], y[2500:])
    inside = pd.Series(np.abs(level - 0.5) < 0.45).groupby(x.site[2500:].to_numpy()).mean()
    np.testing.assert_allclose(inside, 0.9, atol=0.035)


@pytest.mark.parametrize(("cases", "scale"), [(200, 1), (200, 1 / 7000), (200_000, 1)])
def test_counts_as_weights_are_repeated_rows(cases, scale):
    random = np.random.default_rng(0)
    cells = pd.DataFrame([(a, b) for a in "abcde" for b in "stuvwxyz"], columns=["a", "b"])
    yes = random.binomial(cases, random.uniform(0.1, 0.9, 40))
    model = CARDClassifier(
        diffusion_epochs=2, prior_epochs=12, settings={"model.prior.trees": False}
    )
    model.fit(pd.concat([cells, cells]), np.repeat([1, 0], 40), scale * np.r_[yes, cases - yes])
    assert np.abs(model.predict_proba(cells)[:, 1] - yes / cases).mean() < 0.03


def test_a_failed_call_changes_nothing(prices, priced):
    x, y = prices[0][["a"]], prices[1]
    model = priced().calibrate(x[500:], y[500:])
    before, other = model.predict_interval(x[:9]), x.assign(b=x.a**2)
    for call in (
        lambda: model.fit_calibrate(other, y, score="density"),
        lambda: model.fit_calibrate(other[:12], y[:12], folds=2),
        lambda: model.fit(other, y, sample_weight=-y),
        lambda: model.calibrate(x[500:], y[500:], method="classwise"),
    ):
        with pytest.raises(CardcpError):
            call()
        assert model.n_features_in_ == 1
        assert np.array_equal(model.predict_interval(x[:9]), before)


def test_a_wrong_score_is_refused_before_any_training(prices, capsys):
    with pytest.raises(CardcpError, match="cv_plus"):
        CARDRegressor(verbose=True).fit_calibrate(prices[0][["a"]], prices[1], score="density")
    assert not capsys.readouterr().err
