"""Distilling `MixtureDenoiser`'s learned correction into a larger Gaussian mixture.

The ODE costs hundreds of passes through the correction for each row, and a mixture's quantiles have
a closed form. So if held-out rows favour the correction, this student is fitted to the ODE's
quantiles, and replaces it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from cardcp.distributions.factors import FactorMixture
from cardcp.networks.mlp import MLP, usual_waves

FEWEST_COMPONENTS = 16
ROWS, POINTS = 4096, 32  # the rows that the teacher solves, and its quantiles for each
STEPS, BATCH, RATE = 600, 128, 0.01


class Student(nn.Module):
    """Reweighs, moves and scales a row's components. If they are few, it copies them first."""

    def __init__(self, inputs: int, components: int, width: int) -> None:
        super().__init__()
        self.copies = math.ceil(FEWEST_COMPONENTS / components)
        outputs, waves = 3 * self.copies * components, usual_waves(inputs)
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            self.network = MLP(inputs, outputs, 1, widths=[width, width], waves=waves)
            self.network.head.weight.mul_(0.01)
            self.network.head.bias.normal_(0, 0.2)  # so that the copies start out different

    def forward(self, inputs: Tensor, mixture: FactorMixture) -> FactorMixture:
        """Take the mixture of one target, and the inputs that gave it, shape (n, p)."""
        parts = mixture.log_weights, mixture.means[..., 0], mixture.variances[..., 0]
        log_weights, means, variances = (part.repeat(1, self.copies) for part in parts)
        weight, shift, spread = self.network(inputs)[0].chunk(3, 1)
        means, variances = means + shift * variances.sqrt(), variances * spread.clamp(-9, 4).exp()
        log_weights = (log_weights + weight).log_softmax(1)
        return FactorMixture.diagonal(log_weights, means[..., None], variances[..., None])

    def fit(
        self,
        inputs: Tensor,
        mixture: FactorMixture,
        teacher: Callable[[Tensor], Tensor],
        generator: torch.Generator,
    ) -> None:
        """Maximise the likelihood of what the `teacher` makes of noise, shape (n, m, 1)."""
        levels = torch.arange(POINTS) + torch.rand(len(inputs), POINTS, generator=generator)
        draws = teacher(torch.special.ndtri(levels / POINTS).clamp(-4, 4)[..., None])
        optimizer = torch.optim.Adam(self.parameters())
        with torch.enable_grad():
            for step in range(STEPS):
                optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 20, 1 - step / STEPS)
                rows = torch.randint(len(inputs), (BATCH,), generator=generator)
                optimizer.zero_grad()
                (-self(inputs[rows], mixture[rows]).log_prob(draws[rows]).mean()).backward()
                nn.utils.clip_grad_norm_(self.parameters(), 1.0)
                optimizer.step()
        optimizer.zero_grad()
