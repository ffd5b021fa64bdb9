"""The baselines against known answers."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import stats

from cardcp import CARDClassifier, CardcpError, CARDRegressor
from cardcp.distributions.gaussians import Gaussians
from cardcp.networks.pbp import Posterior


@pytest.mark.parametrize(
    ("kind", "epochs", "sds"),
    [
        ("ensemble", 30, [0.3, 0.7]),
        ("gcds", 80, [0.3, 0.7]),
        ("mc_dropout", 20, [0.55, 0.55]),  # it has one noise for all rows
        ("pbp", 3, [0.45, 0.6]),  # so has this, beside the variance of its weights
    ],
)
def test_each_learns_a_line_and_its_noise(kind, epochs, sds):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.1, 0.9, 2000)
    y = 10 + 4 * x + x * rng.normal(size=2000)
    model = CARDRegressor(model=kind, prior_epochs=epochs).fit(x[:, None], y)
    draws = model.sample([[0.3], [0.7]], 4000)
    assert draws.mean(1).tolist() == pytest.approx([11.2, 12.8], abs=0.15)
    assert draws.std(1).tolist() == pytest.approx(sds, abs=0.12)


@pytest.mark.parametrize("kind", ["gcds", "pbp"])
def test_those_for_numbers_refuse_classes(kind):
    with pytest.raises(CardcpError, match="not for classification"):
        CARDClassifier(model=kind).fit(np.arange(40.0)[:, None], np.arange(40) % 2)


def posterior(sizes, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(a + 1, b) for a, b in pairwise(sizes)]
    means, variances = ([f(size=s) for s in shapes] for f in (rng.normal, rng.uniform))
    return Posterior(means, variances, np.full((2, sizes[-1]), 6.0))


def test_pbps_moments_are_those_of_networks_drawn_from_it():
    model, x, rng = posterior([3, 4, 1]), np.array([0.5, -1, 2]), np.random.default_rng(1)
    z = np.tile(x, (200_000, 1))
    for m, v in zip(model.means, model.variances, strict=True):
        weights = rng.normal(m, np.sqrt(v), (len(z), *m.shape))
        out = np.einsum("ni,nio->no", np.c_[z, np.ones(len(z))], weights) / np.sqrt(len(m))
        z = out.clip(0)
    mean, variance, _ = model.forward(x)
    assert (mean[0], variance[0]) == pytest.approx((out.mean(), out.var()), abs=0.01)


def test_pbps_update_follows_the_derivatives_of_log_z():
    model, x, y = posterior([2, 3, 3, 2]), np.array([0.5, -1.0]), np.array([0.3, -0.8])

    def slopes(values):
        found = np.empty_like(values)
        for place in np.ndindex(values.shape):
            ends = []
            for step in (1e-6, -1e-6):
                values[place] += step
                mean, variance, _ = model.forward(x)
                ends.append(stats.norm.logpdf(y, mean, np.sqrt(variance + model.noise)).sum())
                values[place] -= step
            found[place] = (ends[0] - ends[1]) / 2e-6
        return found

    expected = [
        (m + v * slopes(m), v - v * v * (slopes(m) ** 2 - 2 * slopes(v)))
        for m, v in zip(model.means, model.variances, strict=True)
    ]
    model.absorb(x, y)
    for m, v, moments in zip(model.means, model.variances, expected, strict=True):
        np.testing.assert_allclose((m, v), moments, atol=1e-7)


def test_a_mixture_of_gaussians_agrees_with_scipy():
    means, sds = torch.tensor([[[-2.0], [3.0]]]).double(), torch.tensor([[[0.5], [2.0]]]).double()
    ours = Gaussians(means, sds**2, torch.tensor([1]), 20_000)
    parts = stats.norm([-2, 3], [0.5, 2])

    def below(y):
        return parts.cdf(np.asarray(y)[:, None]).mean(1)

    levels = torch.tensor([0.001, 0.3, 0.9]).double()
    np.testing.assert_allclose(below(ours.quantiles(levels)[0, :, 0]), levels, atol=1e-9)
    assert ours.log_prob(torch.ones(1, 1)).exp().item() == pytest.approx(parts.pdf(1).mean())
    assert ours.expectation(torch.square).item() == pytest.approx(parts.moment(2).mean())
    assert stats.kstest(ours.draws[0, :, 0], below).pvalue > 0.01
    edges, density = (part[0] for part in ours.histogram)
    np.testing.assert_allclose((density * edges.diff()).cumsum(0), below(edges[1:]), atol=1e-6)
