"""The reverse process: from standard normal noise r_T to residuals r_0, of any shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Protocol

import numpy as np
from torch import Tensor

from cardcp.diffusion.schedule import Schedule
from cardcp.errors import check_count

# Extrapolating over a step much longer than the last magnifies the denoiser's errors, so such a
# step ignores the earlier velocities. This happens in the first steps of the paper's schedule.
GROWTH = 1.5

Denoise = Callable[[Tensor, int], Tensor]
"""Takes r_t and t, and estimates r_0."""

Noise = Callable[[], Tensor]
"""Returns fresh standard normal noise in the shape of r_t."""


class Sampler(Protocol):
    """A way to run the reverse process."""

    deterministic: ClassVar[bool]

    def __call__(self, denoise: Denoise, schedule: Schedule, noise: Noise) -> Tensor:
        """Return r_0. A deterministic sampler calls `noise` once, for r_T."""


@dataclass(frozen=True)
class Ancestral:
    """The paper's Algorithm 2: r_s = γ_0 r̂_0 + γ_1 r_t + √β̃ z, for each pair of times t > s.

    Its third term, γ_2 f, is absent because γ_0 + γ_1 + γ_2 = 1 and r = y - f. With `steps` left
    out, it visits every timestep.
    """

    steps: int | None = None
    deterministic: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_count("sampler.steps", self.steps)

    def __call__(self, denoise: Denoise, schedule: Schedule, noise: Noise) -> Tensor:
        times = _times(schedule.timesteps, self.steps or schedule.timesteps, power=1)
        r = noise()
        for t, s in pairwise(times[:-1]):
            a_t, b_t = math.cos(schedule.angles[t]), math.sin(schedule.angles[t])
            a_s, b_s = math.cos(schedule.angles[s]), math.sin(schedule.angles[s])
            beta = 1 - (a_t / a_s) ** 2
            gamma_0, gamma_1 = beta * a_s / b_t**2, (a_t / a_s) * (b_s / b_t) ** 2
            r = gamma_0 * denoise(r, t) + gamma_1 * r + math.sqrt(beta) * b_s / b_t * noise()
        return denoise(r, times[-2])


@dataclass(frozen=True)
class ProbabilityFlow:
    """The ODE with the same marginals: dr/dφ = (a r - r̂_0) / b, by third-order Adams-Bashforth.

    In the angle φ, standard normal residuals do not move at all, so few steps suffice for anything
    near them. The steps crowd towards the data, where narrow modes take shape.
    """

    steps: int
    deterministic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("sampler.steps", self.steps)

    def __call__(self, denoise: Denoise, schedule: Schedule, noise: Noise) -> Tensor:
        r = noise()
        angles: list[float] = []
        velocities: list[Tensor] = []
        for t, s in pairwise(_times(schedule.timesteps, self.steps, power=2)):
            if (angle := schedule.angles[t]) == schedule.angles[s]:  # a schedule may be flat
                continue
            if angles and angle - schedule.angles[s] > GROWTH * (angles[-1] - angle):
                angles, velocities = [], []
            angles = [*angles[-2:], angle]
            velocities = [*velocities[-2:], (math.cos(angle) * r - denoise(r, t)) / math.sin(angle)]
            weights = _integration_weights(angles, schedule.angles[s])
            for weight, velocity in zip(weights, velocities, strict=True):
                r = r.add(velocity, alpha=weight)
        return r


@dataclass(frozen=True)
class ClosedForm(ProbabilityFlow):
    """Lets a denoiser give the ODE's exact solution, if it has one. Otherwise it is the ODE."""


def _times(timesteps: int, steps: int, power: float) -> list[int]:
    """Return at most `steps` + 1 distinct times that fall from T to 0."""
    steps = min(steps, timesteps)
    return sorted({round(timesteps * (i / steps) ** power) for i in range(steps + 1)}, reverse=True)


def _integration_weights(nodes: list[float], end: float) -> list[float]:
    """Return the weights that integrate the interpolating polynomial from `nodes[-1]` to `end`."""
    offsets, powers = np.array(nodes) - nodes[-1], np.arange(len(nodes))
    moments = (end - nodes[-1]) ** (powers + 1) / (powers + 1)
    return np.linalg.solve(offsets ** powers[:, None], moments).tolist()
