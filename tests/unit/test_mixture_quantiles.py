"""The closed forms of a Gaussian mixture, against torch's own and against the ODE."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Categorical, MixtureSameFamily, Normal

from cardcp.denoisers.mixture import NARROWEST, MixtureDenoiser
from cardcp.diffusion.samplers import ClosedForm, ProbabilityFlow
from cardcp.diffusion.sampling import Sampling
from cardcp.diffusion.schedule import Schedule
from cardcp.distributions.factors import FactorMixture
from cardcp.distributions.mixture_quantiles import MixtureQuantiles
from cardcp.distributions.units import Decoded, Units
from cardcp.targets import Regression

LEVELS = torch.tensor([1e-5, 0.01, 0.05, 0.3, 0.5, 0.77, 0.95, 1 - 1e-5], dtype=torch.float64)


def mixtures(seed, n=30, components=6, n_samples=10):
    """Standardised rows with light, narrow and distant components."""
    a, b, c = torch.randn(3, n, components, generator=torch.Generator().manual_seed(seed)).double()
    weights, means, sds = (3 * a).softmax(1), 2 * b, (1.5 * c - 1.5).exp()
    whole = MixtureSameFamily(Categorical(weights), Normal(means, sds))
    means = (means - whole.mean[:, None]) / whole.stddev[:, None]
    sds = (sds / whole.stddev[:, None]).clamp(min=NARROWEST)
    ones = torch.ones(n, 1).double()
    parts = FactorMixture.diagonal(weights.log(), means[..., None], sds[..., None] ** 2)
    exact = MixtureSameFamily(Categorical(weights), Normal(3 + 2 * means, 2 * sds))
    return MixtureQuantiles(parts, 3 * ones, 2 * ones, torch.arange(n), n_samples), exact


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 20))
def test_quantiles_cdf_density_and_mean_are_the_mixtures(seed, components):
    ours, exact = mixtures(seed, components=components)
    quantiles = ours.quantiles(LEVELS)
    assert (exact.cdf(quantiles[..., 0].T).T - LEVELS).abs().max() < 1e-7
    for level, y in zip(LEVELS, quantiles.unbind(1), strict=True):
        assert (ours.cdf(y) - level).abs().max() < 1e-7
        assert torch.allclose(ours.log_prob(y), exact.log_prob(y[:, 0]))
    assert ((ours.mean[:, 0] - exact.mean) / exact.stddev).abs().max() < 1e-3
    assert (ours[7:8].quantiles(LEVELS) - quantiles[7:8]).abs().max() < 1e-9


def test_draws_and_histogram_follow_the_mixture():
    ours, exact = mixtures(0, n_samples=4000)
    ranks = exact.cdf(ours.draws[..., 0].T).sort(0).values
    assert (ranks - torch.linspace(0, 1, 4000)[:, None]).abs().max() < 0.035
    edges, density = ours.histogram
    assert ((density * edges.diff()).cumsum(1) - exact.cdf(edges.T).T[:, 1:]).abs().max() < 0.01


def test_tails_are_heavy_and_agree_with_the_cdf():
    ours, _ = mixtures(1)
    far = ours.quantiles(torch.tensor([1e-9], dtype=torch.float64))[:, 0]
    assert ours.cdf(far)[:, 0].tolist() == pytest.approx([1e-9] * 30, rel=1e-4)
    assert ours.log_prob(far - 1e4).min() > -100


def test_mass_beyond_a_bound_lies_on_it():
    ours, exact = mixtures(2)
    units = Units.identity(1)
    bounded = Decoded(ours, Units(**vars(units) | {"low": units.centre}))
    zero = torch.zeros(30, 1).double()
    assert not bounded.cdf(zero - 1e-9).any()
    assert torch.allclose(bounded.cdf(zero)[:, 0], exact.cdf(zero[:, 0]), atol=1e-5)
    each, unit = exact.component_distribution, Normal(0, 1)
    u = each.mean / each.stddev
    positive = each.mean * unit.cdf(u) + each.stddev * unit.log_prob(u).exp()
    mean = (exact.mixture_distribution.probs * positive).sum(1)
    assert ((bounded.mean[:, 0] - mean) / exact.stddev).abs().max() < 3e-3


@torch.no_grad()
def test_the_closed_form_is_the_odes_answer_unless_the_correction_is_kept():
    torch.manual_seed(0)
    denoiser = MixtureDenoiser().attach(Regression(), Schedule.cosine(1000), 2).double()
    denoiser.encoder.head.bias.normal_(0, 0.5)
    rows = denoiser, denoiser.encode(*torch.randn(5, 3).double().split(2, 1)), torch.arange(5)
    closed, ode = Sampling(ClosedForm(16), 20), Sampling(ProbabilityFlow(16), 20)
    ours, solved = closed.distribution(*rows), ode.distribution(*rows)
    assert isinstance(ours, MixtureQuantiles)
    assert not isinstance(solved, MixtureQuantiles)
    assert (ours.draws - solved.draws).abs().max() < 0.03
    path = closed.trajectory(*rows)
    assert path[:, :, -1].equal(ours.draws)
    assert path[:, :, :-1].equal(ode.trajectory(*rows)[:, :, :-1])

    denoiser.exit.weight.normal_(0, 0.1)
    assert (closed.distribution(*rows).draws - ode.distribution(*rows).draws).abs().max() < 0.03
