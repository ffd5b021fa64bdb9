"""Joint densities, their level sets and their metrics, against answers that are known."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Categorical, LowRankMultivariateNormal, MixtureSameFamily

from cardcp.conformal.level_sets import JointDensity, LevelSets
from cardcp.conformal.number_scores import Density, HighestDensity
from cardcp.denoisers.joint import JointDenoiser
from cardcp.diffusion.denoiser import Encoding
from cardcp.diffusion.samplers import Ancestral, ClosedForm, ProbabilityFlow
from cardcp.diffusion.sampling import Sampling
from cardcp.diffusion.schedule import Schedule
from cardcp.distributions.factors import FactorMixture
from cardcp.distributions.units import Decoded, Units
from cardcp.metrics.regression import crps, energy, variogram
from cardcp.prediction import NumberPrediction
from cardcp.randomness import RowRandom
from cardcp.targets import Regression


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def random_mixture(n, components, d):
    return FactorMixture(
        normal(n, components).log_softmax(1),
        0.7 * normal(n, components, d, seed=1),
        0.1 + 0.2 * normal(n, components, d, seed=2).square(),
        0.4 * normal(n, components, min(d - 1, 8), d, seed=3),
    )


def reference(mixture):
    each = LowRankMultivariateNormal(mixture.means, mixture.loadings.mT, mixture.variances)
    return MixtureSameFamily(Categorical(logits=mixture.log_weights), each)


def as_joint(mixture, by_ode=False, sampler=None, scale=1.0):
    """An untrained network adds nothing, so its ODE is the mixture's own."""
    n, _, d = mixture.means.shape
    denoiser = JointDenoiser(4, 1, 1, 1, always=by_ode).attach(Regression(d), Schedule.cosine(), d)
    context = torch.cat([mixture.packed(), torch.zeros(n, 4 * by_ode)], 1)
    encoding = Encoding(context, torch.zeros(n, d), scale * torch.ones(n, d))
    sampling = Sampling(sampler or ClosedForm(16), 3000)
    return denoiser.double().distribution(encoding, torch.arange(n), sampling)


def skewed(d):
    return replace(Units.identity(d), knee=torch.arange(d).double(), scale=torch.ones(d) / 1.25)


@pytest.mark.parametrize("d", [2, 5, 40])
def test_the_density_and_its_gradient_are_torchs(d):
    mixture, y = random_mixture(3, 4, d).map(torch.Tensor.requires_grad_), normal(3, d, seed=4)
    ours, theirs = mixture.log_prob(y[:, None])[:, 0], reference(mixture).log_prob(y)
    torch.testing.assert_close(ours, theirs)
    parts = mixture.means, mixture.variances, mixture.loadings
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), parts) for v in (ours, theirs)))


@pytest.mark.parametrize("sampler", [ClosedForm(16), ProbabilityFlow(16), Ancestral(200)])
def test_every_sampler_draws_the_mixture(sampler):
    mixture = random_mixture(1, 2, 3)
    draws = as_joint(mixture, sampler=sampler).draws[0]
    torch.manual_seed(0)
    expected = reference(mixture).sample((50_000,))[:, 0]
    torch.testing.assert_close(draws.mean(0), expected.mean(0), atol=0.06, rtol=0)
    torch.testing.assert_close(draws.T.cov(), expected.T.cov(), atol=0.06, rtol=0.1)
    assert draws.equal(as_joint(mixture).draws[0]) == isinstance(sampler, ClosedForm)


def test_quantiles_invert_the_distribution_function():
    joint, levels = as_joint(random_mixture(4, 3, 3)), torch.tensor([0.01, 0.7]).double()
    for level, y in zip(levels, joint.quantiles(levels).unbind(1), strict=True):
        torch.testing.assert_close(joint.cdf(y), level.expand(4, 3))
        assert ((joint.draws <= y[:, None]).double().mean(1) - level).abs().max() < 0.03


@pytest.mark.parametrize(("d", "error"), [(2, 0.02), (8, 0.01), (40, 0.06)])  # 40 by Hutchinson
def test_the_odes_density_is_that_of_its_exact_denoiser(d, error):
    mixture = random_mixture(8, 3, d)
    y = 2 * mixture.sample(RowRandom(torch.arange(8), "test"), 5)
    by_ode, exact = (as_joint(mixture, way, scale=2.0).log_density(y) for way in (True, False))
    assert (by_ode - exact).abs().mean() / d < error


@pytest.mark.parametrize("d", [2, 16, 392])
@pytest.mark.parametrize("mass", [0.01, 0.9, 1 - 1e-9])
def test_a_gaussians_level_set_is_its_ellipsoid(d, mass):
    mixture, squared = random_mixture(1, 1, d), stats.chi2(d).ppf(mass)
    level = mixture.log_peaks[:, 0] - squared / 2
    region = LevelSets(JointDensity(as_joint(mixture), Units.identity(d)), level)
    covariance = reference(mixture).component_distribution.covariance_matrix[0, 0]
    ball = d / 2 * math.log(math.pi * squared) - math.lgamma(d / 2 + 1)
    assert (region.log_size - ball - covariance.logdet() / 2).abs().item() < 0.1 * d**0.3
    reach = (squared * covariance.diag()).sqrt()
    torch.testing.assert_close(region.hull.upper[0], mixture.means[0, 0] + reach)


@pytest.mark.parametrize("by_ode", [False, True])
def test_size_box_and_outline_agree_in_skewed_units(by_ode):
    density = JointDensity(as_joint(random_mixture(2, 3, 2), by_ode), skewed(2))
    region = LevelSets(density, density.usual_level(0.1))
    for row in range(1 if by_ode else 2):
        curves = [curve.numpy() for curve in region.outline(row)]
        area = abs(sum(np.dot(c[:-1, 0], c[1:, 1]) - np.dot(c[1:, 0], c[:-1, 1]) for c in curves))
        assert region.size[row].item() == pytest.approx(area / 2, rel=0.15 if by_ode else 0.08)
        points, box = np.concatenate(curves), (region.hull.lower[row], region.hull.upper[row])
        spare = np.array([points.min(0) - box[0].numpy(), box[1].numpy() - points.max(0)])
        assert (spare > -0.01).all() and (spare < 0.4 * np.ptp(points, axis=0)).all()


def test_the_odes_region_of_more_targets_is_near_the_mixtures():
    mixture = random_mixture(1, 2, 5)
    ode, exact = (JointDensity(as_joint(mixture, way), skewed(5)) for way in (True, False))
    ode, exact = (LevelSets(each, exact.usual_level(0.1)) for each in (ode, exact))
    assert (ode.log_size - exact.log_size).abs() / 5 < 0.1
    assert (ode.hull.lower <= exact.hull.lower).all() and (ode.hull.upper >= exact.hull.upper).all()


def test_scores_match_their_regions_and_hdr_covers_hard_rows_too():
    n, units = 1000, skewed(3)
    scale = torch.tensor([0.2, 1.0]).repeat(n // 2)[:, None]
    joint = as_joint(random_mixture(1, 3, 3)[torch.zeros(n).long()], scale=scale)
    prediction = NumberPrediction(joint.mean, joint.keys, None, Decoded(joint, units))
    y, hard = units.decode(joint.mixture.sample(RowRandom(joint.keys, "test"), 1)[:, 0]), {}
    for score in (Density(alpha=0.1), HighestDensity(alpha=0.1)):
        scores = score(prediction, y)
        own = score.region(prediction, scores)
        assert own.covers(y).all() and own.hull.covers(y).all()
        assert not score.region(prediction, scores - 1e-6).covers(y)[scores.isfinite()].any()
        hard[type(score)] = (scores <= scores.quantile(0.9))[1::2].double().mean()
        least, whole = (
            score.region(prediction[:2], torch.full((2,), end).double())
            for end in (-math.inf, math.inf)
        )
        assert (least.size > 0).all() and whole.covers(1e9 * y[:2]).all()
        assert whole.size.isposinf().all() and whole.hull.lower.isneginf().all()
    assert hard[Density] < 0.83 and hard[HighestDensity] == pytest.approx(0.9, abs=0.025)


def test_energy_is_crps_for_one_target_and_the_variogram_is_its_formula():
    draws, y = normal(200, 200, 1), normal(200, 1, seed=1)
    assert (energy(draws, y).mean() - crps(draws, y).mean()).abs() < 0.01
    expected = 2**0.5 * math.gamma(0.75) / math.pi**0.5  # E√|Z - Z'|
    score = variogram(normal(4000, 4, 2), torch.tensor([[0.0, 4.0]]).double().expand(4000, 2))
    assert score.mean() == pytest.approx((2 - expected) ** 2, abs=0.02)
