"""The forward process.

CARD's forward process, y_t = √ᾱ_t y_0 + (1 - √ᾱ_t) f + √(1 - ᾱ_t) ε, is an ordinary diffusion of
the residual r = y - f:

    r_t = a_t r_0 + b_t ε,    a_t = √ᾱ_t,    b_t = √(1 - ᾱ_t).

So everything in this package works on residuals. Time runs from 0, the data, to T, pure noise.
"""

import math

import torch
from torch import Tensor, nn

from cardcp.errors import CardcpError, check_number

LEAST_SIGNAL = 1e-30  # the floor of ᾱ, since the samplers divide by it


class Schedule(nn.Module):
    """The scales of signal and noise at each time, held as the angle φ_t: a = cos φ, b = sin φ.

    A schedule of your own is `Schedule(alpha_bar)`, or a subclass that works out `alpha_bar`.
    """

    a: Tensor
    b: Tensor

    def __init__(self, alpha_bar: Tensor) -> None:
        """Take ᾱ_t for t = 0 to T, shape (T + 1,). It falls from 1 to nearly 0."""
        super().__init__()
        self.alpha_bar = values = torch.as_tensor(alpha_bar, dtype=torch.float64).cpu().clone()
        is_curve = values.ndim == 1 and len(values) > 2 and abs(values[0] - 1) < 1e-6
        if not (is_curve and (values.diff() <= 0).all() and values[1] < 1 and values[-1] > -1e-6):
            raise CardcpError(
                "A schedule's alpha_bar must start at 1, for t = 0, and fall towards 0 in two or "
                "more steps. Give the cumulative products of 1 - β, after a leading 1."
            )
        angles = values.clamp(LEAST_SIGNAL, 1).sqrt().acos()
        self.timesteps = len(angles) - 1
        self.angles: list[float] = angles.tolist()
        self.register_buffer("a", angles.cos().float(), persistent=False)
        self.register_buffer("b", angles.sin().float(), persistent=False)

    @staticmethod
    def linear(
        timesteps: int = 1000, beta_start: float = 1e-4, beta_end: float = 0.02
    ) -> "Schedule":
        """The paper's: β rises linearly. With its ends, it reaches noise only if T is large."""
        check_number("schedule.beta_start", beta_start, below=1)
        check_number("schedule.beta_end", beta_end, below=1)
        beta = torch.linspace(beta_start, beta_end, timesteps, dtype=torch.float64)
        return Schedule(torch.cat([beta.new_ones(1), (1 - beta).cumprod(0)]))

    @staticmethod
    def cosine(timesteps: int = 1000) -> "Schedule":
        """Even steps in φ, which reach noise whatever T is."""
        angles = torch.linspace(0, math.pi / 2 - 1e-3, timesteps + 1, dtype=torch.float64)
        return Schedule(angles.cos().square())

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
