"""A diffusion's density, from its probability-flow ODE (Song et al. 2021).

Along dr/dφ = v(r, φ), d log p / dφ = -div v, and at the last φ the density is standard normal.
"""

from itertools import pairwise

import torch
from torch import Tensor

from cardcp.diffusion.denoiser import Denoiser
from cardcp.randomness import RowRandom

STEPS = 16
MOST_EXACT = 32  # with more targets, the divergence is Hutchinson's estimate
PROBES = 8


def flow(
    denoiser: Denoiser, context: Tensor, keys: Tensor, r: Tensor, *, to_noise: bool
) -> tuple[Tensor, Tensor]:
    """Solve the ODE by Heun's method from `r`, shape (n, m, d): residuals to noise, or back.

    Returns:
        The end points, and the log density of the residuals, shape (n, m). A row's probes are
        fixed by its key, so even an estimated density is a function of the row and the point.
    """
    schedule, (n, _, d) = denoiser.schedule, r.shape
    context, r = context.to(denoiser.error_scale), r.to(denoiser.error_scale)
    probes = torch.eye(d).expand(n, d, d)
    if d > MOST_EXACT:
        probes = RowRandom(keys, "divergence").normal(PROBES, d).sign() / PROBES**0.5

    @torch.enable_grad()
    def field(points: Tensor, t: int) -> tuple[Tensor, Tensor]:
        points, t = points.detach().requires_grad_(), max(t, 1)
        a, b = schedule.scales(t)
        v, divergence = (a * points - denoiser(points, t, context)) / b, points.new_zeros(())
        for probe in probes.to(v)[:, :, None].unbind(1):
            (pulled,) = torch.autograd.grad(v, points, probe.expand_as(v), retain_graph=True)
            divergence = divergence + (pulled * probe).sum(-1)
        return v.detach(), divergence

    times = {round(schedule.timesteps * (i / STEPS) ** 2) for i in range(STEPS + 1)}
    start, change = r, r.new_zeros(r.shape[:2])
    for t, s in pairwise(sorted(times, reverse=not to_noise)):
        step = schedule.angles[s] - schedule.angles[t]
        v, divergence = field(r, t)
        next_v, next_divergence = field(r + step * v, s)
        r = r + step / 2 * (v + next_v)
        change += abs(step) / 2 * (divergence + next_divergence)
    normal = torch.distributions.Normal(0.0, 1.0, validate_args=False)
    log_density = normal.log_prob((r if to_noise else start).cpu().double()).sum(-1)
    return r.cpu().double(), log_density + change.cpu()
