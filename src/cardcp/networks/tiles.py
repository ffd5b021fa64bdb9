"""Correcting the networks by boosted tilings: grids of random offset over a few of the inputs.

    f(x) = β g(x) + Σ_t v_t[the cell of tiling t that x lies in],

where g is the networks' mean. At β = 1 this restores local detail that they smoothed over. A lower
β suits a small and noisy table, which they overfit. No edge of a cell is a training row's value,
and a cell of under five rows holds 0, so the tilings reveal no training row.

Shapes: n rows, T tilings, D columns of each, d targets.
"""

import torch
from torch import Tensor, nn

from cardcp.networks.buffers import take_saved_shapes

CHUNK = 128  # rows at once, so that their cells stay in cache


def squashed(x: Tensor) -> Tensor:
    """Spread standardised inputs about evenly from 0 to 1."""
    return (1.7 * x).sigmoid()


def cells(u: Tensor, grid: Tensor) -> Tensor:
    """Number the cells of `squashed` inputs, (..., D), in a grid of shape (3, ..., D)."""
    cuts, offsets, strides = grid
    return (offsets.addcmul(u, cuts).floor_() * strides).sum(-1).long()


class Tiles(nn.Module):
    """With no tilings it changes nothing.

    Attributes:
        columns: The inputs that each tiling divides, shape (T, D).
        grids: For each of those, its number of cuts, their offset, and its stride: (3, T, D).
        starts: Where each tiling's cells start among the `values`, shape (T,).
        values: Shape (cells, d).
        trust: β, shape (d,).
    """

    columns: Tensor
    grids: Tensor
    starts: Tensor
    values: Tensor
    trust: Tensor

    def __init__(self, targets: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.zeros(0, 0, dtype=torch.int64))
        self.register_buffer("grids", torch.zeros(3, 0, 0))
        self.register_buffer("starts", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("values", torch.zeros(0, targets))
        self.register_buffer("trust", torch.ones(targets))
        self.register_load_state_dict_pre_hook(take_saved_shapes)

    def forward(self, x: Tensor, g: Tensor) -> Tensor:
        """Return f, shape (n, d), given the networks' outputs."""
        if not len(self.starts):
            return g
        places = [cells(u[:, self.columns], self.grids) for u in squashed(x).split(CHUNK)]
        sums = nn.functional.embedding_bag(torch.cat(places) + self.starts, self.values, mode="sum")
        return self.trust * g + sums
