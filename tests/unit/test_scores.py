"""The threshold, the scores, and the regions that they give."""

import math

import crepes
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cardcp.conformal.class_scores import APS, LAC, RAPS, SAPS
from cardcp.conformal.number_scores import Density, Quantile, Residual
from cardcp.conformal.regions import Balls
from cardcp.conformal.temperature import fit_temperature
from cardcp.conformal.threshold import rank, threshold
from cardcp.diffusion.samplers import ProbabilityFlow
from cardcp.diffusion.schedule import Schedule
from cardcp.distributions.draws import Draws
from cardcp.distributions.factors import FactorMixture
from cardcp.distributions.quantiles import QuantileFunction, trace
from cardcp.distributions.spline import MonotoneSpline
from cardcp.prediction import ClassPrediction, NumberPrediction
from cardcp.randomness import RowRandom

PLAIN = {"alpha": 0.1, "temperature": 1.0, "empty": "allow"}
CLASS_SCORES = [
    APS(**PLAIN),
    LAC(**PLAIN),
    RAPS(**PLAIN, penalty=1, k_reg=1),
    SAPS(**PLAIN, penalty=0.5),
]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def two_modes(n):
    """n rows of N(-1, 0.1²) / 2 + N(1, 0.1²) / 2, by way of the ODE."""
    means, schedule = torch.tensor([[[-1.0], [1.0]]]).double(), Schedule.cosine(1000)
    mixture = FactorMixture.diagonal(torch.tensor([[0.5, 0.5]]).log(), means, 0 * means + 0.01)

    def transport(rows, z):
        def denoise(r, t):
            return mixture.denoise(r, *schedule.scales(t))

        return ProbabilityFlow(16)(denoise, schedule, lambda: z[..., None])[..., 0]

    zeros, keys = torch.zeros(n, 1).double(), torch.arange(n)
    knots = (each.expand(n, -1) for each in trace(transport, 1))
    return NumberPrediction(
        zeros, keys, None, QuantileFunction(MonotoneSpline(*knots), zeros, zeros + 1, keys, 9)
    )


def test_threshold_of_one_to_nineteen_is_eighteen():
    assert threshold(torch.arange(1.0, 20), 0.1) == 18


@given(st.integers(0, 10_000), st.integers(1, 999))
def test_rank_is_exact_whatever_floating_point_does(n, per_mille):
    assert rank(n, per_mille / 1000) == -(-(n + 1) * (1000 - per_mille) // 1000)


@pytest.mark.parametrize("n", [20, 57, 200, 2000])
@pytest.mark.parametrize("alpha", [0.05, 0.1, 0.25])
def test_threshold_agrees_with_crepes(n, alpha):
    residuals = normal(n, seed=n)
    theirs = crepes.ConformalRegressor().fit(residuals.numpy())
    upper = theirs.predict_int(torch.zeros(1).numpy(), confidence=1 - alpha)[0, 1]
    assert threshold(residuals.abs(), alpha) == upper


def test_class_scores_by_hand():
    keys = torch.zeros(3, dtype=torch.long)
    prediction = ClassPrediction(torch.tensor([[0.3, 0.5, 0.2]] * 3).log(), keys)
    u = RowRandom(keys, "score").uniform(1)[0].item()
    expected = [
        [0.5 + 0.3 * u, 0.5 * u, 0.8 + 0.2 * u],
        [0.7, 0.5, 0.8],
        [1.5 + 0.3 * u, 0.5 * u, 2.8 + 0.2 * u],
        [0.5 + 0.5 * u, 0.5 * u, 1.0 + 0.5 * u],
    ]
    for score, values in zip(CLASS_SCORES, expected, strict=True):
        assert score(prediction, torch.arange(3)).tolist() == pytest.approx(values, abs=1e-6)


@given(
    score=st.sampled_from(CLASS_SCORES),
    classes=st.sampled_from([2, 7, 32, 250]),
    coarseness=st.sampled_from([1e-6, 1.0, 100.0]),  # rounding makes ties
    seed=st.integers(0, 1000),
)
def test_a_set_is_exactly_the_classes_that_score_low_enough(score, classes, coarseness, seed):
    logits = (2 * normal(6, classes, seed=seed) / coarseness).round() * coarseness
    prediction = ClassPrediction(logits.float(), torch.arange(6) + seed)
    scores = torch.stack([score(prediction, torch.full((6,), c)) for c in range(classes)], 1)
    assert all(len(row.unique()) == classes for row in scores)
    for thresholds in (scores[:, 0], scores[:, 0] - 1e-13, torch.full((6,), math.inf)):
        for each in (thresholds, thresholds[:, None].expand(-1, classes)):
            assert torch.equal(
                score.region(prediction, each).members, scores <= thresholds[:, None]
            )


def test_ties_favour_no_class():
    prediction = ClassPrediction(torch.zeros(4000, 4), torch.arange(4000))
    members = LAC(alpha=0.1, temperature=1).region(prediction, torch.zeros(4000)).members
    assert members.double().mean(0).tolist() == pytest.approx([0.25] * 4, abs=0.03)


@pytest.mark.parametrize("score", [Residual, Quantile, Density])
@pytest.mark.parametrize("d", [1, 2])
def test_a_region_holds_y_from_the_moment_the_threshold_reaches_its_score(score, d):
    draws = Draws(1000 + normal(2000, 50, d))
    prediction = NumberPrediction(draws.mean, torch.arange(2000), None, draws)
    score, y = score(alpha=0.1, units=[1, 3][:d]), 1000 + 2 * normal(2000, d, seed=1)
    scores = score(prediction, y)
    assert score.region(prediction, scores).covers(y).all()
    assert not score.region(prediction, scores - 1e-9).covers(y)[scores.isfinite()].any()
    everything = score.region(prediction, torch.full((2000,), math.inf).double())
    assert everything.covers(1e9 * y).all() and (everything.size == math.inf).all()


def test_density_gives_an_interval_round_each_mode():
    height = torch.tensor([stats.norm.pdf(1.645) / 0.1 / 2])  # leaves 10% of the mass out
    region = Density(alpha=0.1).region(two_modes(1), -height)
    expected = torch.tensor([[-1.1645, -0.8355], [0.8355, 1.1645]]).double()
    torch.testing.assert_close(region.pieces(0), expected, atol=0.015, rtol=0)
    assert region.size.item() == pytest.approx(0.658, abs=0.03)
    assert region.hull.size.item() == pytest.approx(2.329, abs=0.03)


def test_a_density_region_always_holds_the_mode():
    region = Density(alpha=0.1).region(two_modes(1), torch.tensor([-math.inf]))
    assert region.pieces(0).abs().tolist() == [pytest.approx([1, 1], abs=0.06)]


def test_volume_of_two_overlapping_discs():
    centres = torch.tensor([[0.0, 0.0], [1.0, 0.0]]).double().expand(300, -1, -1)
    balls = Balls(centres, torch.ones(300).double(), torch.tensor([1.0, 5.0]), torch.arange(300))
    lens = 2 * math.pi / 3 - 3**0.5 / 2
    assert balls.size.mean().item() == pytest.approx(5 * (2 * math.pi - lens), rel=0.01)


def test_temperature_undoes_overconfidence_and_stays_finite_without_errors():
    logits = 1.5 * normal(20_000, 6)
    y = (logits / 2).softmax(1).multinomial(1, generator=torch.Generator().manual_seed(1))[:, 0]
    assert fit_temperature(lambda t: logits / t, y) == pytest.approx(2, rel=0.05)
    assert fit_temperature(lambda t: 5 * torch.eye(2) / t, torch.arange(2)) > 1
