"""Whole-number targets, natural bounds, and probabilities of events."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import cardcp
from cardcp import CardcpError, CARDRegressor
from cardcp.conformal.predictive import calibrated_cdf
from cardcp.conformal.regions import Boxes, Intervals
from cardcp.conformal.support import restricted
from cardcp.data.preprocessing import Preprocessing
from cardcp.distributions.draws import Draws
from cardcp.distributions.units import Decoded, Units
from cardcp.targets import Regression

QUICK = {"prior_epochs": 20, "diffusion_epochs": 20}


def counts(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (n, 2))
    return x, rng.poisson(rate(x)).astype(float)


def rate(x):
    return np.exp(2.5 * x[:, 0] - 0.5)


@pytest.fixture(scope="module")
def model():
    return CARDRegressor(**QUICK).fit(*counts(1500, 0))


@pytest.fixture(scope="module")
def calibrated(model, tmp_path_factory):
    model.save(folder := tmp_path_factory.mktemp("counts") / "model")
    cardcp.load(folder).calibrate(*counts(2000, 1)).save(folder)
    return cardcp.load(folder)


def test_draws_quantiles_and_ends_are_counts(calibrated):
    x = counts(200, 2)[0]
    ends = calibrated.predict_interval(x)
    for values in (calibrated.sample(x, 50), calibrated.predict_quantiles(x, [0.1, 0.9]), ends):
        assert (values == values.round()).all() and values.min() == 0 and values.max() > 5
    assert (ends[:, 0] <= ends[:, 1]).all()


def test_counts_are_not_covered_far_too_often(calibrated):
    x, y = counts(4000, 3)
    lower, upper = calibrated.predict_interval(x).T
    assert 0.88 < ((lower <= y) & (y <= upper)).mean() < 0.925


@pytest.mark.parametrize(
    "asked", [{"score": "density"}, {"score": "residual"}, {"method": "ncp"}, {"method": "online"}]
)
def test_every_score_and_method_covers_with_whole_ends(model, asked):
    x, y = counts(1500, 4)
    ends = model.calibrate(*counts(1000, 5), **asked).predict_interval(x)
    assert (ends == ends.round()).all() and ends.min() == 0
    assert (covered := model.covers(x, y)).mean() > 0.87
    pieces = model.predict_region(x)
    inside = [((p[:, 0] <= v) & (v <= p[:, 1])).any() for p, v in zip(pieces, y, strict=True)]
    assert (covered == inside).all()


def test_a_counts_probabilities_sum_to_one_and_are_poissons(model):
    x, k = np.tile([[0.4, 0.0]], (30, 1)), np.arange(30.0)
    mass = np.exp(model.log_prob(x, k))
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert np.abs(mass.cumsum() - stats.poisson.cdf(k, rate(x))).max() < 0.1


def test_calibration_rows_that_are_not_whole_keep_their_coverage(model):
    x, y = counts(2000, 6)
    y += np.random.default_rng(0).uniform(-0.4, 0.4, len(y))
    with pytest.warns(Warning, match="not whole"):
        model.calibrate(x[:1000], y[:1000])
    assert model.covers(x[1000:], y[1000:]).mean() > 0.87


def test_the_declared_choice_stands():
    x, y = counts(100, 7)
    tiny = {"prior_epochs": 2, "diffusion_epochs": 2}
    draws = CARDRegressor(**tiny, settings={"data.discrete": False}).fit(x, y).sample(x, 10)
    assert (draws != draws.round()).any()
    with pytest.raises(CardcpError, match="whole numbers"):
        CARDRegressor(**tiny, settings={"data.discrete": True}).fit(x, y + 0.5)


def test_regions_keep_exactly_their_whole_numbers():
    units = Units(**vars(Units.identity(1)) | {"low": torch.zeros(1).double(), "whole": True})
    ends = torch.tensor([[-2.5, 3.7], [0.2, 2.0], [2.6, 2.9], [-math.inf, math.inf]]).double()
    box = restricted(Boxes(ends[:, :1], ends[:, 1:]), units, inferred=True)
    assert torch.cat([box.lower, box.upper], 1).tolist() == [
        [0, 3],
        [1, 2],
        [3, 3],
        ends[3].tolist(),
    ]
    edges = torch.tensor([[-1.5, 1.2, 3.5, 5.1], [0.1, 1.7, 1.9, 4.0]]).double()
    kept = torch.tensor([[True, False, True], [False, True, False]])
    region = restricted(Intervals(edges, kept), units, inferred=True)
    assert [region.pieces(row).tolist() for row in (0, 1)] == [[[0, 1], [4, 5]], [[2, 2]]]


def test_the_cdf_of_counts_is_near_the_truth(calibrated):
    x = counts(1000, 8)[0]
    for t in (0, 2.5, 6):
        assert np.abs(calibrated.cdf(x, t) - stats.poisson.cdf(t, rate(x))).mean() < 0.04
    assert (calibrated.cdf(x, 2) == calibrated.cdf(x, 2.9)).all()
    assert (calibrated.cdf(x, -1) == 0).all()


def test_the_predictive_system_stays_within_its_band():
    pit = torch.tensor([0.2, 0.3, 0.9]).double()
    found = calibrated_cdf(torch.tensor([0, 0.1, 0.2, 0.6, 0.95, 1]).double(), pit)
    assert found.tolist() == pytest.approx([0, 0.125, 0.25, 0.625, 0.875, 1])


@pytest.mark.parametrize("kind", ["card", "prior"])
def test_calibration_mends_the_cdf_of_a_wrong_model(kind):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3300, 1))
    y = x[:, 0] + rng.normal(size=3300) * np.where(np.arange(3300) < 300, 0.5, 1)
    epochs = QUICK if kind == "card" else {"prior_epochs": 20}
    model = CARDRegressor(model=kind, **epochs).fit(x[:300], y[:300])
    if kind == "card":
        assert stats.kstest(model.cdf(x[2000:], y[2000:]), "uniform").statistic > 0.1
    else:
        with pytest.raises(CardcpError, match="only points"):
            model.cdf(x, y)
    model.calibrate(x[300:2000], y[300:2000])
    assert stats.kstest(model.cdf(x[2000:], y[2000:]), "uniform").statistic < 0.06


def test_a_wide_draw_of_a_heavy_tail_stays_within_about_a_hundred_ranges():
    y = torch.from_numpy(np.random.default_rng(0).lognormal(0, 2, (500, 1)).round())
    known = Preprocessing.fit(
        pd.DataFrame({"x": np.arange(500.0)}), y, ["y"], Regression(), robust=True
    )
    draws = Decoded(Draws(torch.tensor([[[-40.0], [40.0]]]).double()), known.units).draws
    assert draws.min() == 0 and 100 * y.max() <= draws.max() <= 200 * y.max()
