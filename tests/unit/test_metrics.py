import math

import numpy as np
import pytest
import torch
from scipy import stats
from torchmetrics.functional.regression import continuous_ranked_probability_score

from cardcp.conformal.chance import covered_count
from cardcp.distributions.draws import Draws
from cardcp.metrics import coverage, regression
from cardcp.prediction import NumberPrediction


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def metrics_of(draws, y):
    zeros = torch.zeros_like(y)
    prediction = NumberPrediction(zeros, zeros[:, 0], torch.ones(y.shape[1]), Draws(draws), zeros)
    return regression.summary(regression.by_row(prediction, y))


def test_the_true_distribution_gets_the_textbook_metrics():
    metrics = metrics_of(normal(4000, 1000, 1), normal(4000, 1, seed=1))
    for prefix in ("", "prior_"):
        assert metrics[f"{prefix}rmse"] == pytest.approx(1, abs=0.03)
        assert metrics[f"{prefix}crps"] == pytest.approx(math.pi**-0.5, abs=0.02)
        assert metrics[f"{prefix}nll"] == pytest.approx(stats.norm.entropy(), abs=0.04)
        assert metrics[f"{prefix}picp"] == pytest.approx(0.95, abs=0.012)
        assert metrics[f"{prefix}qice"] < 0.007
    assert metrics["nll_card"] == pytest.approx(math.log(4 * math.pi) / 2 + 0.25, abs=0.02)


def test_targets_beyond_the_draws_count_in_the_end_bins():
    metrics = metrics_of(normal(4, 100, 1), torch.tensor([[-9.0], [-9], [9], [9]]).double())
    assert metrics["qice"] == pytest.approx((2 * 0.4 + 8 * 0.1) / 10)
    assert metrics["picp"] == 0


def test_crps_agrees_with_torchmetrics_and_the_gaussian_form():
    draws, y = normal(5, 2000, 1), normal(5, 1, seed=1)
    ours = regression.crps(draws, y)
    theirs = continuous_ranked_probability_score(draws[..., 0], y[:, 0])
    assert ours.mean().item() == pytest.approx(theirs.item(), abs=1e-3)
    closed = regression.gaussian_crps(torch.zeros(1), torch.ones(1), y)
    torch.testing.assert_close(ours, closed, atol=0.05, rtol=0)
    assert regression.crps(torch.tensor([[[0.0], [2.0]]]), torch.tensor([[5.0]])) == 3


def test_chance_range_matches_a_simulation():
    scores = np.random.default_rng(0).random((20_000, 150))
    covered = (scores[:, 50:] <= np.sort(scores[:, :50])[:, [45]]).mean(1)
    count = covered_count({"alpha": 0.1, "n_level": 50, "n_test": 100, "method": "cp"})
    assert count.ppf([0.025, 0.975]) / 100 == pytest.approx(
        np.quantile(covered, [0.025, 0.975]), abs=0.011
    )


def test_coverage_by_group_by_hand():
    rows = {"covered": np.array([1, 0, 1, 1, 0], bool), "y": np.array([0, 0, 2, 2, 2])}
    rows |= {"size": np.array([1.0, 1, 2, 3, 0]), "predicted": np.arange(5.0), "projections": None}
    metrics = coverage.summary(rows, 0.1, ["a", "b", "c"])
    expected = {"coverage_class_a": 0.5, "coverage_class_c": 2 / 3, "worst_class_coverage": 0.5}
    expected |= {"coverage_size_0": 0, "coverage_size_1": 0.5, "coverage_size_2_3": 1}
    expected |= {"singleton_share": 0.4, "infinite_share": 0.2, "coverage_decile_1": 1}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert "coverage_class_b" not in metrics


def test_worst_slab_finds_a_real_hole_and_invents_none():
    rng = np.random.default_rng(0)
    projections, chance = rng.normal(size=(9000, 50)), rng.random(9000)
    assert coverage.worst_slab(projections, chance < 0.9) == pytest.approx(0.9, abs=0.025)
    covered = chance < np.where(projections[:, 17] > 0.6, 0.6, 1.0)
    assert coverage.worst_slab(projections, covered) == pytest.approx(0.6, abs=0.04)
