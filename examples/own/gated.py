"""A denoiser of one's own: one hidden layer of r_t and the time, gated by x and f."""

import torch
from torch import Tensor, nn

import cardcp


class Gated(cardcp.Denoiser):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.width = width

    def setup(self, inputs: int, outputs: int) -> None:
        self.gate = nn.Sequential(nn.Linear(inputs + outputs, self.width), nn.Tanh())
        self.hidden = nn.Sequential(nn.Linear(outputs + 1, self.width), nn.SiLU())
        self.exit = nn.Linear(self.width, outputs)

    def velocity(self, r_t: Tensor, time: Tensor, context: Tensor) -> Tensor:
        return self.exit(self.gate(context) * self.hidden(torch.cat([r_t, time], -1)))
