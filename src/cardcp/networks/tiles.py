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
from cardcp.tracing import chunks, is_traced, together

CHUNK = 128  # rows at once, so that their cells stay in cache
MOST_MULTIPLIED = 64  # up to this many inputs, a graph selects them fastest by a matrix product


def squashed(x: Tensor) -> Tensor:
    """Spread standardised inputs about evenly from 0 to 1."""
    return (1.7 * x.double()).sigmoid().float()


def cells(scaled: Tensor, grid: Tensor) -> Tensor:
    """Return each row's cell. `scaled` is `squashed` inputs times the cuts, with D as axis -2.

    Each step rounds alike on every machine, so a row on an edge keeps its cell when exported.
    """
    return scaled.add_(grid[1]).floor_().mul_(grid[2]).sum(-2).long()


class Tiles(nn.Module):
    """The fitted tilings. Until there are any, it returns g unchanged.

    Attributes:
        columns: The inputs that each tiling divides, shape (T, D).
        grids: For each of those, its number of cuts, their offset, and its stride: (3, T, D).
        starts: Where each tiling's cells start among the `values`, shape (T,).
        values: Shape (cells, d).
        trust: β, shape (d,).
    """

    def __init__(self, targets: int) -> None:
        super().__init__()
        self.columns: Tensor = nn.Buffer(torch.zeros(0, 0, dtype=torch.int64))
        self.grids: Tensor = nn.Buffer(torch.zeros(3, 0, 0))
        self.starts: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.int64))
        self.values: Tensor = nn.Buffer(torch.zeros(0, targets))
        self.trust = nn.Buffer(torch.ones(targets))
        self.register_load_state_dict_pre_hook(take_saved_shapes)

    def forward(self, x: Tensor, g: Tensor) -> Tensor:
        """Return f, shape (n, d), given the networks' outputs."""
        if not len(self.starts):
            return g
        u, grids = squashed(x), self.grids.float()
        if is_traced() and u.shape[1] <= MOST_MULTIPLIED:
            picking = torch.eye(u.shape[1])[:, self.columns.T] * grids[0].T
            scaled = (u @ picking.flatten(1)).unflatten(1, picking.shape[1:])
            places, axis = cells(scaled, grids.mT.contiguous()) + self.starts, 1
        else:
            grids, parts = grids[..., None], chunks(u.T.contiguous(), CHUNK, 1)
            found = [cells(some[self.columns].mul_(grids[0]), grids) for some in parts]
            places, axis = together(found, 1) + self.starts[:, None], 0
        sums = [values.take(places).sum(axis) for values in self.values.T.contiguous()]
        return self.trust * g + torch.stack(sums, 1)
