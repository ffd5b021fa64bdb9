"""Trained models against distributions that are known."""

import numpy as np
import pytest
import torch

from cardcp.diffusion.samplers import Ancestral, ProbabilityFlow
from cardcp.diffusion.sampling import Sampling
from cardcp.folds import Folds, ensemble_gain
from cardcp.training.fitter import Fitter
from cardcp.training.hardware import Hardware

ODE = Sampling(ProbabilityFlow(16), 2000)
QUICK = {"model.prior.epochs": 15, "model.diffusion.epochs": 50}


def predict_at(built, points, sampling=ODE):
    model, data, _ = built
    model.fit(data, Fitter(Hardware(accelerator="cpu")))
    return model.predict(torch.tensor(points, dtype=torch.float64)[:, None], sampling)


def test_card_learns_two_modes_whose_weights_follow_x(untrained):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.1, 0.9, 2000)
    y = np.where(rng.random(2000) < x, 3.0, -3.0) + 0.3 * rng.normal(size=2000)
    draws = predict_at(untrained("card", x[:, None], y, QUICK), [0.25, 0.75]).distribution.draws
    assert (draws > 0).double().mean((1, 2)).tolist() == pytest.approx([0.25, 0.75], abs=0.06)
    assert ((draws.abs() - 3).abs() < 0.6).double().mean() == pytest.approx(0.95, abs=0.04)


def test_the_denoising_loss_learns_what_one_diagonal_gaussian_cannot(untrained):
    rng = np.random.default_rng(0)
    x, y = rng.random((2000, 1)), rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 2000)
    built = untrained("card", x, y + 2 * x, QUICK | {"model.diffusion.components": 1})
    draws = predict_at(built, [0.5]).distribution.draws[0]
    assert draws.T.corrcoef()[0, 1] == pytest.approx(0.9, abs=0.06)
    assert draws.std(0).tolist() == pytest.approx([1, 1], abs=0.15)


def test_class_draws_and_probabilities_follow_the_truth(untrained):
    rng = np.random.default_rng(0)
    x = rng.random(3000)
    built = untrained(
        "card", x[:, None], rng.random(3000) < x, QUICK | {"model.diffusion.epochs": 5}
    )
    prediction = predict_at(built, [0.2, 0.7])
    assert prediction.logits.softmax(1)[:, 1].tolist() == pytest.approx([0.2, 0.7], abs=0.05)
    assert (prediction.draw().votes[:, 1] / 2000).tolist() == pytest.approx([0.2, 0.7], abs=0.06)


def test_the_papers_recipe_learns_a_gaussian(untrained):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 1000)
    changes = {"model.prior.epochs": 10, "model.diffusion.epochs": 500, "model.diffusion.width": 32}
    changes |= {"model.diffusion.batch_size": 256, "model.diffusion.lr": 0.01}
    built = untrained("card_paper", x[:, None], 2 * x + rng.normal(size=1000), changes)
    draws = predict_at(built, [0.5], Sampling(Ancestral(), 2000)).distribution.draws
    assert (draws.mean(), draws.std()) == pytest.approx((1, 1), abs=0.2)


def test_ensemble_gain_recovers_the_whole_ensembles_error():
    generator = torch.Generator().manual_seed(0)
    shared, own = (torch.randn(k, 50_000, 1, generator=generator) for k in (1, 8))
    gain = ensemble_gain(shared + 2 * own, Folds.cross(torch.arange(50_000), 8, 2, seed=0))
    assert gain.item() == pytest.approx(((1 + 4 / 8) / (1 + 4 / 2)) ** 0.5, abs=0.015)


def test_a_common_value_gets_its_own_mass(untrained):
    rng = np.random.default_rng(0)
    x = rng.random(2000)
    y = np.where(rng.random(2000) < 0.6, 0, 5 + 10 * x + rng.normal(size=2000))
    draws = predict_at(untrained("card", x[:, None], y, QUICK), [0.2, 0.8]).distribution.draws
    assert (draws.abs() < 0.2).double().mean((1, 2)).tolist() == pytest.approx([0.6] * 2, abs=0.06)


@pytest.mark.parametrize("epochs", [3, 10])
def test_a_short_prior_learns_and_does_not_blow_up(untrained, epochs):
    x = np.random.default_rng(0).normal(size=(900, 30))
    changes = {"model.prior.epochs": epochs, "model.prior.neighbours": 0}
    model, data, _ = untrained("prior", x, x[:, :3].sum(1), changes)
    model.fit(data, Fitter(Hardware(accelerator="cpu")))
    assert (model.predict(data.test_rows.x, ODE).mean - data.test_rows.y).std() < 0.8  # of 1.7
