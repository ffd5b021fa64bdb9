"""What the samplers and the training loop ask of a denoiser."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cardcp.diffusion.schedule import Schedule


@dataclass(frozen=True)
class Encoding:
    """All that a denoiser needs to know of x, worked out once per row and never per step.

    Attributes:
        context: Shape (n, any), for the denoiser's own use.
        centre: Shape (n, d). The residual that is diffused is r = (y - centre) / scale.
        scale: Shape (n, d). The paper's process has centre = f and scale = 1.
    """

    context: Tensor
    centre: Tensor
    scale: Tensor


class Denoiser(nn.Module, ABC):
    """Estimates clean residuals from noisy ones, given x and f = f_φ(x)."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self.schedule = schedule

    @abstractmethod
    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        """Encode rows `x`, shape (n, p), and the prior's means or logits `f`, shape (n, d)."""

    @abstractmethod
    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        """Estimate r_0 from `r_t`, shape (n, m, d), at one time or at times of shape (n, m)."""

    @abstractmethod
    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """Return each member's loss on each of its rows, shape (K, B).

        The arguments have shape (K, B, ...): a batch for each of the denoiser's K members.
        """
