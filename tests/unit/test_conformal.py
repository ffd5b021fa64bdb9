import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cardcp.conformal.class_scores import APS, LAC, RAPS
from cardcp.conformal.number_scores import Quantile, Residual
from cardcp.conformal.split import SplitCP
from cardcp.conformal.temperature import fit_temperature
from cardcp.conformal.threshold import rank, threshold
from cardcp.diffusion.draws import Draws
from cardcp.errors import CardcpWarning
from cardcp.prediction import ClassPrediction, NumberPrediction


def classes(n, generator):
    logits = 1.5 * torch.randn(n, 6, generator=generator)
    y = (logits / 2).softmax(1).multinomial(1, generator=generator)[:, 0]
    return ClassPrediction(logits, torch.randint(2**62, (n,), generator=generator)), y


def numbers(n, generator, d=1):
    noise = torch.randn(n, 41, d, generator=generator).double() * torch.arange(1, d + 1)
    draws = Draws(0.5 * noise[:, 1:])
    return NumberPrediction(draws.mean, torch.zeros(n), torch.ones(d), draws), noise[:, 0]


def mean_coverage(score, make, n, repeats=300):
    generator, total = torch.Generator().manual_seed(0), 0
    for _ in range(repeats):
        calibrator = SplitCP(score, 0.1)
        calibrator.calibrate(*make(n, generator))
        prediction, y = make(100, generator)
        total += calibrator.predict(prediction).covers(y).double().mean().item()
    return total / repeats


def test_threshold_of_one_to_nineteen_is_eighteen():
    assert threshold(torch.arange(1.0, 20), 0.1) == 18


@given(st.integers(0, 10_000), st.integers(1, 999))
def test_rank_is_exact_whatever_floating_point_does(n, per_mille):
    assert rank(n, per_mille / 1000) == -(-(n + 1) * (1000 - per_mille) // 1000)


def test_eight_rows_warn_and_keep_everything_and_nine_do_not():
    generator, calibrator = torch.Generator().manual_seed(0), SplitCP(Residual(alpha=0.1), 0.1)
    with pytest.warns(CardcpWarning, match="at least 9 calibration rows"):
        calibrator.calibrate(*numbers(8, generator))
    assert calibrator.predict(numbers(1, generator)[0]).size == math.inf
    calibrator.calibrate(*numbers(9, generator))
    assert calibrator.predict(numbers(1, generator)[0]).size.isfinite()


@pytest.mark.parametrize(
    ("score", "make"),
    [
        (LAC(alpha=0.1), classes),
        (APS(alpha=0.1), classes),
        (RAPS(alpha=0.1, penalty=0.1, k_reg=1, empty="allow"), classes),
        (Residual(alpha=0.1), numbers),
        (Quantile(alpha=0.1), numbers),
        (Quantile(alpha=0.1), lambda n, generator: numbers(n, generator, d=3)),
    ],
)
def test_mean_coverage_is_exact(score, make):
    assert mean_coverage(score, make, n=29) == pytest.approx(27 / 30, abs=0.012)


def test_class_formulas_by_hand():
    p, u = torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([[0.1]])
    assert APS(alpha=0.1).formula(p, u)[0].tolist() == pytest.approx([0.05, 0.53, 0.82])
    raps = RAPS(alpha=0.1, penalty=1, k_reg=1)
    assert raps.formula(p, u)[0].tolist() == pytest.approx([0.05, 1.53, 2.82])


def test_a_score_at_the_threshold_is_inside_its_interval():
    generator = torch.Generator().manual_seed(0)
    prediction, y = numbers(5000, generator, d=2)
    for score in (Residual(alpha=0.1), Quantile(alpha=0.1)):
        assert score.region(prediction, score(prediction, 1000 * y)).covers(1000 * y).all()


def test_temperature_undoes_overconfidence_and_stays_finite_without_errors():
    prediction, y = classes(20_000, torch.Generator().manual_seed(0))
    assert fit_temperature(lambda t: prediction.logits / t, y) == pytest.approx(2, rel=0.05)
    assert fit_temperature(lambda t: 5 * torch.eye(2) / t, torch.arange(2)) > 1
