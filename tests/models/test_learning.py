"""Trained models against distributions that are known."""

import numpy as np
import pytest
import torch

from cardcp import CARDClassifier, CARDRegressor
from cardcp.folds import Folds, ensemble_gain


def draws_at(points, x, y, **diffusion):
    """Train CARD, and draw by the reverse process."""
    settings = {"sampler": "ode"} | {f"model.diffusion.{k}": v for k, v in diffusion.items()}
    model = CARDRegressor(prior_epochs=15, diffusion_epochs=50, settings=settings)
    return model.fit(x[:, None], y).sample(np.c_[points], 2000)


def test_card_learns_two_modes_whose_weights_follow_x():
    rng = np.random.default_rng(0)
    x = rng.uniform(0.1, 0.9, 1800)
    y = np.where(rng.random(1800) < x, 3.0, -3.0) + 0.3 * rng.normal(size=1800)
    draws = draws_at([0.25, 0.75], x, y)
    assert (draws > 0).mean(1) == pytest.approx([0.25, 0.75], abs=0.06)
    assert (abs(abs(draws) - 3) < 0.6).mean() == pytest.approx(0.95, abs=0.04)


def test_the_denoising_loss_learns_what_one_diagonal_gaussian_cannot():
    rng = np.random.default_rng(0)
    x, y = rng.random(1800), rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 1800)
    (draws,) = draws_at([0.5], x, y + 2 * x[:, None], components=1)
    assert np.corrcoef(draws.T)[0, 1] == pytest.approx(0.9, abs=0.06)
    assert draws.std(0) == pytest.approx([1, 1], abs=0.15)


def test_class_draws_and_probabilities_follow_the_truth():
    rng = np.random.default_rng(0)
    x, points = rng.random(3000), [[0.2], [0.7]]
    model = CARDClassifier(prior_epochs=15, diffusion_epochs=5, settings={"sampler": "ode"})
    model.fit(x[:, None], rng.random(3000) < x)
    assert model.predict_proba(points)[:, 1] == pytest.approx([0.2, 0.7], abs=0.05)
    assert model.sample(points, 2000).argmax(2).mean(1) == pytest.approx([0.2, 0.7], abs=0.06)


def test_the_papers_recipe_learns_a_gaussian():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 1000)
    keys = {"epochs": 500, "width": 32, "batch_size": 256, "lr": 0.01}
    settings = {f"model.diffusion.{key}": value for key, value in keys.items()}
    model = CARDRegressor(model="card_paper", prior_epochs=10, settings=settings)
    draws = model.fit(x[:, None], 2 * x + rng.normal(size=1000)).sample([[0.5]], 2000)
    assert (draws.mean(), draws.std()) == pytest.approx((1, 1), abs=0.2)


def test_ensemble_gain_recovers_the_whole_ensembles_error():
    generator = torch.Generator().manual_seed(0)
    shared, own = (torch.randn(k, 50_000, 1, generator=generator) for k in (1, 8))
    gain = ensemble_gain(shared + 2 * own, Folds.cross(torch.arange(50_000), 8, 2, seed=0))
    assert gain.item() == pytest.approx(((1 + 4 / 8) / (1 + 4 / 2)) ** 0.5, abs=0.015)


def test_a_common_value_gets_its_own_mass():
    rng = np.random.default_rng(0)
    x = rng.random(1800)
    y = np.where(rng.random(1800) < 0.6, 0, 5 + 10 * x + rng.normal(size=1800))
    assert (abs(draws_at([0.2, 0.8], x, y)) < 0.2).mean(1) == pytest.approx([0.6] * 2, abs=0.06)


@pytest.mark.parametrize("epochs", [3, 10])
def test_a_short_prior_learns_and_does_not_blow_up(epochs):
    x = np.random.default_rng(0).normal(size=(900, 30))
    y = x[:, :3].sum(1)
    model = CARDRegressor(model="prior", prior_epochs=epochs).fit(x[:810], y[:810])
    assert (model.predict(x[810:]) - y[810:]).std() < 0.8  # of 1.7
