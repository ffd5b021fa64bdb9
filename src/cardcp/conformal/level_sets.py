"""Regions of several targets that are level sets of a density, in the targets' own units.

Shapes: n rows, m points per row, d targets, M components. z is y in the network's units.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from cardcp.conformal.regions import Boxes
from cardcp.diffusion.joint import Joint
from cardcp.distributions.bisection import bisect
from cardcp.distributions.factors import FactorMixture
from cardcp.distributions.units import Units
from cardcp.randomness import RowRandom

PROBES, FLOW_PROBES = 1024, 256  # Monte Carlo points per row, for a mixture and for the ODE
REFERENCE_DRAWS = 256
CORE = 0.1  # a region keeps all that is within so many nats of its peak, and is never empty
GRID = 96  # points along each axis, from which an outline is traced
FEW_TARGETS = 3  # with more, the ODE costs so much that only a quarter of its probes are used


@dataclass(frozen=True)
class JointDensity:
    """p(y | x) = p(z | x) / Π dy/dz.

    dy/dz leaves out `Units.warp`, which gives each atom of y a gap in z, because an atom has no
    density. `log_volume` includes the warp.
    """

    joint: Joint
    units: Units

    def __getitem__(self, rows: slice) -> "JointDensity":
        return JointDensity(self.joint[rows], self.units)

    def __call__(self, z: Tensor) -> Tensor:
        """Return log p(y | x) at `z`, shape (n, m, d), as shape (n, m)."""
        return (self.joint.log_density(z) - self.log_slope(z)).nan_to_num(-1e300)

    def at(self, y: Tensor) -> Tensor:
        """Return log p(y | x) at one y a row, shape (n,)."""
        return self(self.units.encode(y)[:, None])[:, 0]

    def log_slope(self, z: Tensor) -> Tensor:
        units = self.units.plain
        slope = units.slope(units.decode(z)) if units.compressed else units.scale
        return slope.log().sum(-1).expand(z.shape[:-1])

    def log_volume(self, z: Tensor) -> Tensor:
        """Return the log of the volume of y for a unit of z. An atom counts as wide as its gap."""
        if not (warp := self.units.warp):
            return self.log_slope(z)
        return self.log_slope(plain := warp.inverse(z)) + warp.slope(plain).log().sum(-1)

    @cached_property
    def core(self) -> tuple[Tensor, Tensor]:
        """A z near each row's mode, shape (n, d), and the highest level that a region may have."""
        joint = self.joint
        z = joint.mixture.means
        if joint.learned:
            z = joint.from_noise(torch.zeros_like(z[:, :1]))[0]
        peak, best = self(z).max(1)
        return z[torch.arange(len(z)), best], peak - CORE

    def usual_level(self, alpha: float) -> Tensor:
        """Return the level, shape (n,), below which the mixture has the mass `alpha`."""

        def level(rows: slice) -> Tensor:
            mixture = self.joint.mixture[rows]
            z = mixture.sample(RowRandom(self.joint.keys[rows], "level"), REFERENCE_DRAWS)
            return (mixture.log_prob(z) - self.log_slope(z)).quantile(alpha, 1)

        return torch.cat([level(rows) for rows in self.joint.chunks(REFERENCE_DRAWS)])

    def envelope(self) -> FactorMixture:
        """Return Gaussian bumps in z, whose sum is nowhere below the mixture's density of y.

        log dy/dz is convex, so its tangent at each mean bounds it, and merely shifts that bump.
        """
        mixture, units = self.joint.mixture, self.units
        tangent = units.scale * (units.mean + units.scale * mixture.means).tanh() * (units.knee > 0)
        shift = mixture.times_covariance(tangent[..., None])[..., 0]
        lift = (tangent * shift).sum(-1) / 2 - self.log_slope(mixture.means)
        return replace(mixture, log_weights=mixture.log_weights + lift, means=mixture.means - shift)


@dataclass(frozen=True)
class LevelSets:
    """Every y with log p(y | x) ≥ `level`, shape (n,)."""

    density: JointDensity
    level: Tensor

    def covers(self, y: Tensor) -> Tensor:
        return self.density.at(y) >= self.level

    @property
    def size(self) -> Tensor:
        return self.log_size.exp()

    @property
    def log_size(self) -> Tensor:
        """The log volume, by importance sampling. Unlike the volume, it does not overflow."""
        return self._probed[0].where(self.level > -math.inf, math.inf)

    @cached_property
    def hull(self) -> Boxes:
        """The box around each region: a proven bound for a mixture, and sampled for a diffusion."""
        ends = self._ends().where(self.level[:, None] > -math.inf, math.inf)
        decoded = self.density.units.decode(torch.stack([-ends[0], ends[1]]))
        return Boxes(*decoded.where(ends.isfinite(), torch.stack([-ends[0], ends[1]])))

    def outline(self, row: int) -> list[Tensor]:
        """Return the closed curves round one row's region of two targets, each of shape (m, 2)."""
        from contourpy import contour_generator

        own = LevelSets(self.density[row : row + 1], self.level[row : row + 1])
        if own.level == -math.inf:
            return []
        low, high = own._ends()[:, 0]
        steps = torch.linspace(-0.02, 1.02, GRID, dtype=torch.float64)[:, None]
        axes = torch.lerp(-low, high, steps).T
        heights = (own.density(torch.cartesian_prod(*axes)[None]) - own.level).view(GRID, GRID)
        heights[[0, -1]] = heights[:, [0, -1]] = -1.0  # which closes every curve
        across, up = axes.numpy()
        curves = contour_generator(across, up, heights.T.clamp(min=-50).numpy()).lines(0.0)
        return [self.density.units.decode(torch.tensor(curve)) for curve in curves]

    @property
    def _finite_level(self) -> Tensor:
        return self.level.where(self.level > -math.inf, 0.0)

    def _ends(self) -> Tensor:
        """Return the greatest -z and the greatest z in each region, shape (2, n, d).

        Whatever the other targets are, a bump is at most its peak times exp(-(z - μ)² / 2σ²).
        """
        bumps = self.density.envelope()
        means, variances = torch.stack([-bumps.means, bumps.means]), bumps.marginal_sds**2
        heights = (bumps.log_peaks - self._finite_level[:, None])[..., None]

        def inside(z: Tensor) -> Tensor:
            beyond = (z[:, :, None] - means).clamp(min=0)
            return (heights - beyond.square() / (2 * variances)).logsumexp(2) >= 0

        reach = (2 * variances * (heights + math.log(means.shape[2])).clamp(min=0)).sqrt()
        core = self.density.core[0]
        ends = bisect(inside, core := torch.stack([-core, core]), (means + reach).amax(2))
        if not (joint := self.density.joint).learned:
            return ends.maximum(core)
        if means.shape[-1] <= FEW_TARGETS:
            return ends.maximum(self._probed[1])
        low, high = joint.draws.aminmax(dim=1)  # probes would cost d times more, and miss the ends
        return ends.maximum(torch.stack([-low, high]) + (high - low) / 2)

    @cached_property
    def _probed(self) -> tuple[Tensor, Tensor]:
        """Return the log volume, and the greatest -z and z among the probes that fell inside."""
        joint, level, volumes, ends = self.density.joint, self._finite_level, [], []
        probe = _flow_probes if joint.learned else _mixture_probes
        for rows in joint.chunks(FLOW_PROBES if joint.learned else PROBES):
            density, core = self.density[rows], self.density.core[0][rows, None]
            z, log_p, log_q = probe(density, level[rows], RowRandom(joint.keys[rows], "volume"))
            inside = log_p >= level[rows, None]
            weights = (density.log_volume(z) - log_q).where(inside, -math.inf)
            volumes.append(weights.logsumexp(1) - math.log(z.shape[1]))
            z = z.where(inside[..., None], core)
            ends.append(torch.stack([-z, z]).amax(2) + 0.1 * (z.amax(1) - z.amin(1)))
        return torch.cat(volumes), torch.cat(ends, 1)


def _mixture_probes(density: JointDensity, level: Tensor, random: RowRandom) -> tuple[Tensor, ...]:
    """Return points z for importance sampling, with log p(y | x) and the proposal's log density.

    The model's own draws would miss a region that reaches far into its tails. So each bump is
    widened to fill its own ellipsoid above the level, and is chosen by that one's volume.
    """
    bumps, d = density.envelope(), len(density.units.scale)
    peaks = bumps.log_peaks
    overlap = peaks.logsumexp(1, True) - peaks.amax(1, True)  # the most that the others can add
    heights = (peaks + overlap).minimum(bumps.log_prob(bumps.means)) - level[:, None]
    squared_radii = (2 * heights).maximum(heights.amax(1, True).clamp(1e-3, 1))
    volumes = bumps.log_weights - peaks + d / 2 * squared_radii.log()
    logits = volumes + heights.clamp(max=0) + (peaks - level[:, None]).clamp(max=0)
    widened = bumps.widened((squared_radii / (d + 1)).sqrt())
    proposal = replace(widened, log_weights=logits.log_softmax(1))
    z = proposal.sample(random, PROBES)
    return z, density(z), proposal.log_prob(z)


def _flow_probes(density: JointDensity, level: Tensor, random: RowRandom) -> tuple[Tensor, ...]:
    """Return what `_mixture_probes` does, by running the ODE from noise of several widths."""
    d, widths = len(density.units.scale), torch.tensor([0.4, 0.7, 0.85, 1, 1.2, 1.5, 2, 3]).double()
    count = FLOW_PROBES if d <= FEW_TARGETS else FLOW_PROBES // 4
    noise = random.normal(count, d) * widths.repeat(count // len(widths))[:, None]
    z, log_p = density.joint.from_noise(noise)
    ratios = noise.square().sum(-1, True) / 2 * (1 - widths**-2) - d * widths.log()
    return z, log_p - density.log_slope(z), log_p + ratios.logsumexp(-1) - math.log(len(widths))
