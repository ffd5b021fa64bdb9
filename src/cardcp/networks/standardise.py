"""Scaling a network's features for another to read."""

import torch
from torch import Tensor, nn


class Standardise(nn.Module):
    """Subtracts the mean and divides by the sd, plus a floor for nearly constant features."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, x: Tensor) -> None:
        sd = x.std(0)
        self.mean.copy_(x.mean(0))
        self.scale.copy_(sd + 0.1 * sd.mean() + 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.scale
