"""Simulated windows, which f_φ trains on beside a few real ones.

A network that sees only a short series learns its accidents, such as the drift of a random walk.
These teach it what holds for series in general: when a trend, a season or a surprise will last.
"""

from functools import partial

import torch
from torch import Tensor

from cardcp.networks.series import Shape


def simulated(known: Tensor, shape: Shape, generator: torch.Generator) -> Tensor:
    """Return shape (n, L + H, d), given the known inputs, (n, L + H, k).

    Each target is a sum of white noise, a random walk, short memory, a trend, a season and an
    effect of the known inputs. Each part has a random size, and is often absent.
    """
    (n, steps, k), d, season = known.shape, shape.targets, shape.season
    normal, uniform = (partial(draw, generator=generator) for draw in (torch.randn, torch.rand))

    def size(chance: float, low: float, high: float) -> Tensor:
        return (uniform(n, d, 1) < chance) * low * (high / low) ** uniform(n, d, 1)

    waves = torch.fft.rfft(normal(n, d, 2 * steps))
    memory, turns = 1 - 0.03 ** uniform(n, d, 1), torch.linspace(0, torch.pi, steps + 1)
    waves = waves * (1 - memory**2).sqrt() / (1 - memory * (-1j * turns).exp())  # of an AR(1)
    harmonics = torch.fft.rfft(normal(n, d, season)) / torch.arange(1, season // 2 + 2) ** 1.5
    cycle = torch.fft.irfft(harmonics, season) * season**0.5
    time = torch.arange(steps)
    values = (
        (size(0.6, 0.1, 2) + 0.01) * normal(n, d, steps)
        + size(0.5, 0.1, 2) * normal(n, d, steps).cumsum(-1)
        + size(0.5, 0.3, 3) * torch.fft.irfft(waves)[..., :steps]
        + size(0.4, 0.02, 1) * normal(n, d, 1) * time
        + size(0.6, 0.5, 10) * cycle[..., time % season]
        + size(0.3, 0.3, 3) * (normal(n, d, k) * (uniform(n, d, k) < 0.5)) @ known.mT
    )
    return values.mT.double()
