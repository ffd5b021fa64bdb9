"""The forward process.

CARD's forward process, y_t = √ᾱ_t y_0 + (1 - √ᾱ_t) f + √(1 - ᾱ_t) ε, is an ordinary diffusion of
the residual r = y - f:

    r_t = a_t r_0 + b_t ε,    a_t = √ᾱ_t,    b_t = √(1 - ᾱ_t).

So everything in this package works on residuals. Time runs from 0, the data, to T, pure noise.
"""

import math
from typing import Self

import torch
from torch import Tensor, nn


class Schedule(nn.Module):
    """The scales of signal and noise at each time, held as the angle φ_t: a = cos φ, b = sin φ."""

    a: Tensor
    b: Tensor

    def __init__(self, angles: Tensor) -> None:
        """Take the angles of times 0 to T, shape (T + 1,), rising from 0 to just under π/2."""
        super().__init__()
        self.timesteps = len(angles) - 1
        self.angles: list[float] = angles.tolist()
        self.register_buffer("a", angles.cos().float(), persistent=False)
        self.register_buffer("b", angles.sin().float(), persistent=False)

    @classmethod
    def linear(cls, timesteps: int) -> Self:
        """The paper's: β rises linearly from 1e-4 to 0.02. It reaches noise only if T is large."""
        beta = torch.linspace(1e-4, 0.02, timesteps, dtype=torch.float64)
        alpha_bar = torch.cat([beta.new_ones(1), (1 - beta).cumprod(0)])
        return cls(alpha_bar.sqrt().acos())

    @classmethod
    def cosine(cls, timesteps: int) -> Self:
        """Even steps in φ, which reach noise whatever T is."""
        return cls(torch.linspace(0, math.pi / 2 - 1e-3, timesteps + 1, dtype=torch.float64))

    def scales(self, t: int | Tensor) -> tuple[Tensor, Tensor]:
        """Return a_t and b_t with a last axis of length one, to multiply residuals by."""
        return self.a[t][..., None], self.b[t][..., None]

    def diffuse(self, r0: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Noise each residual to a random time, drawn in antithetic pairs t and T + 1 - t.

        Args:
            r0: Clean residuals, shape (n, m, d).
            generator: The source of the times and the noise, on the device of `r0`.

        Returns:
            r_t, shape (n, m, d); t, shape (n, m); and the noise ε, shape (n, m, d).
        """
        count = r0.shape[0] * r0.shape[1]
        half = ((count + 1) // 2,)
        t = torch.randint(1, self.timesteps + 1, half, generator=generator, device=r0.device)
        t = torch.cat([t, self.timesteps + 1 - t])[:count].view(r0.shape[:2])
        noise = torch.randn(r0.shape, generator=generator, device=r0.device, dtype=r0.dtype)
        a, b = self.scales(t)
        return a * r0 + b * noise, t, noise
