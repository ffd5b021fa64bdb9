"""The mathematics of forecasts, against known answers."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cardcp.conformal.band_methods import BandCP, band_thresholds
from cardcp.conformal.bands import BandScore
from cardcp.conformal.threshold import threshold
from cardcp.denoisers.paths import PathDenoiser
from cardcp.diffusion.samplers import ProbabilityFlow
from cardcp.diffusion.sampling import Sampling
from cardcp.diffusion.schedule import Schedule
from cardcp.distributions.draws import Draws
from cardcp.metrics import forecast
from cardcp.models.series_prior import seasonal_naive
from cardcp.prediction import PathPrediction, Scales
from cardcp.targets.forecast import Forecast


def walks(n, draws, horizon, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(n, draws, horizon, generator=generator).double().cumsum(2)


def predicted(paths, low=-math.inf, whole=False):
    one = torch.ones(len(paths), 1).double()
    scales = Scales(0 * one, one, low * one, math.inf * one, one == whole)
    draws = Draws(scales.possible(paths))
    own = {"scales": scales, "paths": scales.bounded(paths, 0.5)}
    return PathPrediction(draws.mean, torch.arange(len(paths)), distribution=draws, **own)


def test_bands_of_a_wrong_model_cover_exchangeable_windows():
    method, y = BandCP(BandScore(alpha=0.1)), walks(6000, 1, 8, 1)[:, 0]
    independent = walks(3000, 100 * 8, 1, 0).view(3000, 100, 8)
    method.calibrate(prediction := predicted(independent), y[:3000])
    bands, y = method.predict(prediction), y[3000:]
    shares = [*forecast.held(bands.step, y).mean(0), bands.covers(y).double().mean()]
    shares += [bands.summaries["sum"].covers(y.sum(1, True)).double().mean()]
    assert np.array(shares) == pytest.approx(0.9, abs=0.025)


def test_the_true_model_needs_no_calibration():
    method = BandCP(BandScore(alpha=0.1))
    method.calibrate(predicted(walks(3000, 200, 5, 0)), walks(3000, 1, 5, 1)[:, 0])
    assert method.state["thresholds"].numpy() == pytest.approx(1, abs=0.06)


@given(st.integers(0, 1000), st.floats(0, 3), st.booleans())
def test_a_band_holds_whatever_scores_within_its_threshold(seed, level, whole):
    prediction, score = predicted(walks(20, 30, 4, seed), 0, whole), BandScore(alpha=0.2)
    y = prediction.scales.possible(walks(20, 1, 4, seed + 1)[:, 0])
    scores, bands = score(prediction, y), score.region(prediction, torch.full((8,), level).double())
    assert forecast.held(bands.step, y)[scores[:, :4] <= level].all()
    assert bands.summaries["max"].covers(y.amax(1, True))[scores[:, 5] <= level].all()
    assert bands.covers(y)[scores[:, -1] <= level].all() and (bands.path.lower >= 0).all()


def test_a_gap_has_no_score_and_an_impossible_value_a_finite_one():
    y = torch.tensor([[-1, 0.5, math.nan]]).double()
    scores = BandScore(alpha=0.1)(predicted(walks(1, 50, 3, 0), 0, True), y)[0]
    assert scores.isfinite().tolist() == [True, True, False, True, True, True, True]


def test_a_threshold_is_split_cps_unless_it_narrows_the_band():
    scores = torch.rand(399, 1, generator=torch.Generator().manual_seed(0))
    assert band_thresholds(2 * scores, 30, 0.1) == threshold(2 * scores[:, 0], 0.1)
    assert band_thresholds(scores, 81, 0.1) == scores.sort(0).values[379]  # 0.9 + 1.5 × 0.3 / 9
    assert band_thresholds(scores, 9, 0.1) == 1


def test_wql_of_a_point_forecast_is_its_relative_error():
    y = torch.tensor([[10, 20, math.nan], [-5, 5, 10]]).double()
    prediction = predicted(torch.full((2, 9, 3), 10.0).double())
    metrics = forecast.summary(forecast.by_row(prediction, y))
    assert (metrics["wql"], metrics["crps"]) == pytest.approx((30 / 50, 30 / 5))
    assert metrics["total_crps"] == pytest.approx((10 + 20) / 2)


def test_seasonal_naive_repeats_the_last_season():
    point, sd = seasonal_naive(torch.tensor([1.0, 5, 3, 7, 5, 9])[None, :, None], 2, 3)
    assert point.tolist() == [[5, 9, 5]] and sd[0].tolist() == pytest.approx([2, 2, 8**0.5])


@pytest.mark.parametrize(("depth", "gaps"), [(0, 0), (0, 0.3), (1, 0)])
def test_the_denoiser_learns_the_covariance_of_two_random_walks(depth, gaps):
    generator, horizon = torch.Generator().manual_seed(0), 4
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        denoiser = PathDenoiser(32, depth).attach(Forecast("ab", horizon), Schedule.cosine(), 10)
    optimizer = torch.optim.Adam(denoiser.parameters(), 0.01)
    mixing, x, f = torch.tensor([[1, 0.8], [0, 0.6]]), torch.zeros(256, 10), torch.zeros(256, 8)
    for step in range(250):
        y = (torch.randn(256, horizon, 2, generator=generator).cumsum(1) @ mixing).flatten(1)
        y.view(-1, 2)[torch.rand(256 * horizon, generator=generator) < gaps] = math.nan
        optimizer.zero_grad()
        denoiser.loss(x[None], f[None], y[None], generator).mean().backward()
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 250)
        optimizer.step()
    with torch.no_grad():
        encoding = denoiser.encode(x[:1], f[:1])
        draws = Sampling(ProbabilityFlow(8), 4000).draws(denoiser, encoding, torch.arange(1))[0]
    paths = draws.view(-1, horizon, 2)
    assert paths.std(0).T.flatten().tolist() == pytest.approx([1, 2**0.5, 3**0.5, 2] * 2, rel=0.1)
    assert paths.sum(1).std(0).tolist() == pytest.approx([30**0.5] * 2, rel=0.1)
    assert paths[:, -1].T.corrcoef()[0, 1] == pytest.approx(0.8, abs=0.06)
