"""Given the exact denoiser of a known distribution, the samplers must return that distribution."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from cardcp.denoisers.categorical import class_posterior
from cardcp.denoisers.paper import Softplus
from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.samplers import Ancestral, ProbabilityFlow
from cardcp.diffusion.sampling import Sampling
from cardcp.diffusion.schedule import Schedule
from cardcp.distributions.draws import Draws
from cardcp.distributions.factors import FactorMixture
from cardcp.distributions.quantiles import QuantileFunction
from cardcp.distributions.spline import MonotoneSpline, lengthen
from cardcp.targets import Regression

# Weights, means and standard deviations of the residual.
MIXTURES = {
    "two far modes": ([0.3, 0.7, 0.0], [-1.4, 0.6, 0.0], [0.1, 0.15, 1.0]),
    "three modes": ([0.25, 0.45, 0.3], [-1.2, 0.0, 1.1], [0.2, 0.3, 0.15]),
    "skewed": ([0.6, 0.3, 0.1], [-0.4, 0.3, 1.5], [0.4, 0.7, 1.3]),
    "gaussian": ([1.0, 0.0, 0.0], [0.3, 0.0, 0.0], [0.6, 1.0, 1.0]),
}
CENTRE, SCALE = 20.0, 3.0
ODE = ProbabilityFlow(steps=16)
SCHEDULES = pytest.mark.parametrize("schedule", [Schedule.linear, Schedule.cosine])


class Exact(Denoiser):
    def encode(self, names):
        context = torch.tensor([MIXTURES[name] for name in names], dtype=torch.float64)
        ones = torch.ones(len(names), 1, dtype=torch.float64)
        return Encoding(context, CENTRE * ones, SCALE * ones)

    def forward(self, r_t, t, context):
        weights, means, sds = context.unbind(1)
        mixture = FactorMixture.diagonal(weights.log(), means[..., None], sds[..., None] ** 2)
        return mixture.denoise(r_t, *self.schedule.scales(t))


def components(name):
    weights, means, sds = map(np.array, MIXTURES[name])
    return weights, stats.norm(CENTRE + SCALE * means, SCALE * sds)


def cdf(name, y):
    weights, normals = components(name)
    return normals.cdf(np.asarray(y)[..., None]) @ weights


def quantiles(name, levels):
    return np.array([optimize.brentq(lambda y, p=p: cdf(name, y) - p, -50, 90) for p in levels])


def distribution(names, sampler=ODE, schedule=Schedule.cosine, n_samples=20_000):
    denoiser = Exact().attach(Regression(), schedule(1000), 1)
    keys = torch.tensor([list(MIXTURES).index(name) for name in names])
    return Sampling(sampler, n_samples).distribution(denoiser, denoiser.encode(names), keys)


@SCHEDULES
@pytest.mark.parametrize("sampler", [ODE, Ancestral()], ids=["ode", "ancestral"])
def test_both_samplers_return_the_mixture(sampler, schedule):
    draws = distribution(list(MIXTURES), sampler, schedule, n_samples=10_000).draws
    for name, row in zip(MIXTURES, draws[..., 0].numpy(), strict=True):
        # Perfect draws exceed this distance once in a thousand times.
        assert stats.kstest(row, lambda y, name=name: cdf(name, y)).statistic < 0.0195, name


@pytest.mark.parametrize("name", MIXTURES)
def test_quantiles_and_mean_match_the_closed_forms(name):
    levels = [0.005, 0.025, 0.1, 0.2, 0.4, 0.5, 0.6, 0.8, 0.9, 0.975, 0.995]
    predicted = distribution([name])
    found = predicted.quantiles(torch.tensor(levels))[0, :, 0].numpy()
    np.testing.assert_allclose(found, quantiles(name, levels), atol=0.02 * SCALE)
    np.testing.assert_allclose(cdf(name, found), levels, atol=0.005)
    weights, normals = components(name)
    assert predicted.mean.item() == pytest.approx(weights @ normals.mean(), abs=0.01 * SCALE)


@pytest.mark.parametrize("name", MIXTURES)
def test_density_matches_the_closed_form(name):
    y = np.linspace(CENTRE - 6 * SCALE, CENTRE + 9 * SCALE, 1500)
    found = distribution([name] * len(y)).log_prob(torch.tensor(y)[:, None]).exp().numpy()
    weights, normals = components(name)
    true = normals.pdf(y[:, None]) @ weights
    assert np.trapezoid(found, y) == pytest.approx(1, abs=0.002)
    assert np.trapezoid(abs(found - true), y) / 2 < 0.015  # total variation
    bulk = true > true.max() / 10
    np.testing.assert_allclose(found[bulk], true[bulk], rtol=0.12)


def test_little_mass_is_smeared_between_modes():
    draws = (distribution(["two far modes"]).draws - CENTRE) / SCALE
    assert ((draws > -1.0) & (draws < 0.0)).double().mean() < 0.002


def test_a_row_does_not_depend_on_the_rows_beside_it():
    alone, among = distribution(["skewed"]), distribution(["two far modes", "skewed"])
    torch.testing.assert_close(alone.draws[0], among.draws[1])
    torch.testing.assert_close(alone.mean[0], among.mean[1])
    far = torch.tensor([[90.0], [90.0]], dtype=torch.float64)
    torch.testing.assert_close(alone.log_prob(far[:1])[0], among.log_prob(far)[1])


def test_ancestral_sampler_is_algorithm_2_to_the_letter():
    timesteps, f = 50, 1.7
    beta = torch.linspace(1e-4, 0.02, timesteps, dtype=torch.float64)
    bar = torch.cat([torch.ones(1), (1 - beta).cumprod(0)])
    noises = torch.randn(timesteps, 5, generator=torch.Generator().manual_seed(0)).double()

    def epsilon(y, t):
        return (y * t / timesteps).sin()

    y = f + noises[0]
    for t in range(timesteps, 0, -1):
        y0 = (y - (1 - bar[t].sqrt()) * f - (1 - bar[t]).sqrt() * epsilon(y, t)) / bar[t].sqrt()
        if t > 1:
            g0 = beta[t - 1] * bar[t - 1].sqrt() / (1 - bar[t])
            g1 = (1 - bar[t - 1]) * (1 - beta[t - 1]).sqrt() / (1 - bar[t])
            variance = beta[t - 1] * (1 - bar[t - 1]) / (1 - bar[t])
            y = g0 * y0 + g1 * y + (1 - g0 - g1) * f + variance.sqrt() * noises[timesteps + 1 - t]

    def denoise(r, t):
        return (r - (1 - bar[t]).sqrt() * epsilon(r + f, t)) / bar[t].sqrt()

    ours = Ancestral()(denoise, Schedule.linear(timesteps), iter(noises).__next__)
    torch.testing.assert_close(ours + f, y0)


@pytest.mark.parametrize("sampler", [ODE, Ancestral(200)], ids=["ode", "ancestral"])
def test_one_hot_draws_follow_the_class_probabilities(sampler):
    p, f = torch.tensor([[0.6, 0.3, 0.08, 0.02]]), torch.tensor([[0.4, 0.1, 0.4, 0.1]])
    schedule, generator = Schedule.cosine(1000), torch.Generator().manual_seed(0)

    def denoise(r, t):
        return class_posterior(p.log(), f, r, *schedule.scales(t)).softmax(-1) - f

    y0 = f + sampler(denoise, schedule, lambda: torch.randn(1, 20_000, 4, generator=generator))
    assert (y0 - y0.round()).abs().max() < 0.05
    torch.testing.assert_close(y0.mean(1), p, atol=0.012, rtol=0)


def test_several_targets_keep_their_joint_modes():
    means = torch.tensor([[[-1.0, -1.0], [1.0, 1.0]]])
    mixture = FactorMixture.diagonal(
        torch.tensor([[0.25, 0.75]]).log(), means, torch.full((1, 2, 2), 0.04)
    )
    schedule, generator = Schedule.cosine(1000), torch.Generator().manual_seed(0)
    draws = ODE(
        lambda r, t: mixture.denoise(r, *schedule.scales(t)),
        schedule,
        lambda: torch.randn(1, 20_000, 2, generator=generator),
    )[0]
    upper = draws[:, 0] > 0
    assert (upper == (draws[:, 1] > 0)).double().mean() > 0.999
    assert upper.double().mean() == pytest.approx(0.75, abs=0.01)
    torch.testing.assert_close(draws[upper].T.cov(), 0.04 * torch.eye(2), atol=0.003, rtol=0)


@SCHEDULES
def test_forward_process_is_antithetic_and_ends_in_noise(schedule):
    schedule, r0 = schedule(1000), torch.full((4000, 1, 1), 3.0)
    r_t, t, noise = schedule.diffuse(r0, torch.Generator().manual_seed(0))
    assert (t[:2000] + t[2000:] == 1001).all()
    assert (t.min(), t.max()) == (1, 1000)
    a = torch.tensor(schedule.angles)[t][..., None].cos()
    torch.testing.assert_close(r_t, 3 * a + (1 - a * a).sqrt() * noise, atol=1e-3, rtol=0)
    assert schedule.a[-1] < 0.01


def test_density_of_draws_is_scipys_kernel_estimate():
    mixing = np.array([[1.0, 0.8], [0.0, 0.5]])
    draws = np.random.default_rng(0).normal(size=(300, 2)) @ mixing
    found = Draws(torch.tensor(draws)[None]).log_prob(torch.tensor([[0.3, -0.2]]).double())
    assert found.item() == pytest.approx(stats.gaussian_kde(draws.T).logpdf([0.3, -0.2]).item())


@given(st.lists(st.tuples(st.floats(0.01, 2), st.floats(1e-4, 50)), min_size=3, max_size=12))
def test_spline_rises_through_its_knots_and_inverts(steps):
    z, y = torch.tensor(steps, dtype=torch.float64).cumsum(0).T[:, None]
    spline = MonotoneSpline(z, y)
    grid = torch.linspace(-1, z.max() + 1, 200, dtype=torch.float64)[None].requires_grad_()
    values = spline(grid)
    back, slope = spline.invert(values.detach())
    torch.testing.assert_close(spline(z), y)
    assert (values.diff() > 0).all()
    torch.testing.assert_close(back, grid.detach(), atol=1e-6, rtol=0)
    torch.testing.assert_close(slope, torch.autograd.grad(values.sum(), grid)[0], atol=0, rtol=1e-4)


def test_ode_does_not_magnify_a_noise_network_that_errs_differently_at_each_timestep():
    schedule, generator = Schedule.linear(1000), torch.Generator().manual_seed(0)
    errors = 0.01 * torch.randn(1001, 500, generator=generator)

    def denoise(r, t):  # standard normal residuals, which should not move
        a, b = schedule.scales(t)
        return (r - b * (b * r + errors[t])) / a

    assert ODE(denoise, schedule, lambda: torch.zeros(500)).std() < 0.05


def test_far_outliers_keep_a_density_that_agrees_with_the_quantiles():
    predicted = distribution(["two far modes"])
    levels = torch.tensor([1e-12, 1.001e-12], dtype=torch.float64)
    low, high = predicted.quantiles(levels)[0]
    density = predicted.log_prob((low + high)[None] / 2).exp()
    assert (density * (high - low) / levels.diff()).item() == pytest.approx(1, rel=1e-3)
    assert predicted.log_prob(torch.tensor([[1e4]], dtype=torch.float64)) > -60


def test_the_mean_ignores_the_spare_knots_that_a_rougher_row_brings():
    z = torch.linspace(-4.5, 4.5, 25, dtype=torch.float64)[None]
    spline, one = MonotoneSpline(*lengthen(z, z, 400)), torch.ones(1, 1)
    predicted = QuantileFunction(spline, 3 * one, one, torch.zeros(1).long(), 10)
    assert predicted.mean.item() == pytest.approx(3)
    assert predicted.expectation(torch.exp).item() == pytest.approx(np.exp(3.5), rel=1e-3)


def test_the_papers_softplus_is_torchs():
    x = torch.cat([torch.linspace(-30, 30, 601), torch.tensor([-1e30, 1e30])]).requires_grad_()
    ours, theirs = Softplus.apply(x), torch.nn.functional.softplus(x)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=2e-7)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (ours, theirs)))
