"""`denoiser=mlp`: a residual network that predicts the velocity, and reads x once per row."""

import math

import torch
from torch import Tensor, nn

from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.errors import check_count

FREQUENCIES = 8  # of the sinusoidal embedding of time


class MLPDenoiser(Denoiser):
    """A denoiser of `depth` residual blocks of `width` units. It starts at zero velocity."""

    def __init__(self, width: int = 128, depth: int = 3) -> None:
        super().__init__()
        self.width = check_count("model.diffusion.width", width)
        self.depth = check_count("denoiser.depth", depth)

    def setup(self, inputs: int, outputs: int) -> None:
        width = self.width
        self.condition = _two_layers(inputs + outputs, width)
        self.entry = nn.Linear(outputs + 2 * FREQUENCIES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), _two_layers(width, width)) for _ in range(self.depth)
        )
        self.exit = nn.Linear(width, outputs)
        nn.init.zeros_(self.exit.weight)
        nn.init.zeros_(self.exit.bias)

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        plain = super().encode(x, f)
        return Encoding(self.condition(plain.context), plain.centre, plain.scale)

    def velocity(self, r_t: Tensor, time: Tensor, context: Tensor) -> Tensor:
        angles = math.pi / 2 * time.sqrt() * torch.arange(1, FREQUENCIES + 1, device=time.device)
        h = self.entry(torch.cat([r_t, angles.sin(), angles.cos()], -1)) + context
        for block in self.blocks:
            h = h + block(h)
        return self.exit(h)


def _two_layers(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width))
