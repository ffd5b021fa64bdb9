"""Ensembles of MLPs whose K members run as one batched matrix product.

Inputs have shape (K, B, p), a batch for each member, or (B, p), the same rows for all.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from cardcp.errors import CardcpError, check_count, check_number
from cardcp.tracing import chunks, together
from cardcp.words import check_word

MOST_AT_ONCE = 2**22  # members × rows × inputs in one pass without gradients
ACTIVATIONS = {"silu": nn.SiLU, "relu": nn.ReLU, "leaky_relu": nn.LeakyReLU}


def usual_waves(inputs: int) -> int:
    """Return how many sine waves a column gets: fewer in a wide table, where they are slow."""
    return min(4, 128 // inputs)


class MemberLinear(nn.Module):
    """A linear layer for each member, initialised as `nn.Linear` is."""

    def __init__(self, inputs: int, outputs: int, members: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class PeriodicFeatures(nn.Module):
    """Each standardised column, with its outliers shrunk, beside learned sine waves of it.

    The waves let an MLP follow sharp changes in a single column. They start small, so that a
    smooth target is fitted smoothly first.
    """

    def __init__(self, inputs: int, waves: int, members: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(members, 1, inputs))
        self.frequency = nn.Parameter(2 * torch.randn(members, 1, waves, inputs))
        self.phase = nn.Parameter(2 * math.pi * torch.rand(members, 1, waves, inputs))
        self.amplitude = nn.Parameter(torch.full((members, 1, waves, inputs), 0.2))
        for unused in () if waves else (self.frequency, self.phase, self.amplitude):
            unused.requires_grad_(False)  # DDP would wait for their gradients

    def forward(self, x: Tensor) -> Tensor:
        x = 2 * self.gain * (x / (16 + x * x).sqrt().sqrt())
        if not self.amplitude.numel():
            return x
        waves = self.amplitude * self.phase.addcmul(x[:, :, None], self.frequency).sin()
        return torch.cat([x, waves.flatten(2)], -1)


class MLP(nn.Module):
    """K independent MLPs. Unless `waves` is None, they read `PeriodicFeatures` of their input."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        members: int,
        *,
        widths: Sequence[int],
        activation: str = "silu",
        dropout: float = 0.0,
        waves: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(widths, list | tuple) or not widths:
            raise CardcpError(f"backbone.widths is {widths!r}. Set it to a list, such as [64,64].")
        sizes = [check_count("Each of backbone.widths", width) for width in widths]
        check_word("backbone.activation", activation)
        check_number("backbone.dropout", dropout, zero=True, below=1)

        self.members, self.widths = members, sizes
        self.embedding: nn.Module = nn.Identity()
        if waves is not None:
            check_count("backbone.waves", waves, least=0)
            self.embedding = PeriodicFeatures(inputs, waves, members)
        shapes = pairwise([inputs * (1 + (waves or 0)), *sizes])
        self.layers = nn.ModuleList(MemberLinear(*shape, members) for shape in shapes)
        self.activation = ACTIVATIONS[activation]()
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.head = MemberLinear(sizes[-1], outputs, members)

    def features(self, x: Tensor, masks: Sequence[Tensor] | None = None) -> Tensor:
        """Return the last hidden layer, shape (K, B, width). Any `masks` multiply the layers."""
        h = self.embedding(x).expand(self.members, -1, -1)
        for depth, layer in enumerate(self.layers):
            h = self.activation(layer(h))
            h = self.dropout(h) if masks is None else h * masks[depth]
        return h

    def forward(self, x: Tensor) -> Tensor:
        """Return each member's outputs, shape (K, B, outputs)."""
        if torch.is_grad_enabled():
            return self.head(self.features(x))
        parts = chunks(x, MOST_AT_ONCE // (self.members * x.shape[-1]), -2)
        return together([self.head(self.features(some)) for some in parts], 1)
