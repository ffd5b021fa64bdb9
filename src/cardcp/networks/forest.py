"""Binary trees of any shape, as arrays of nodes.

Shapes: n rows, p inputs, N nodes in all, T rounds of G trees each, and w numbers in a leaf.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MOST_WALKS = 2**16  # rows times trees, at once


@dataclass(frozen=True)
class Forest:
    """A row goes left where its input is at most the cut. The rounds' leaves are summed.

    Attributes:
        roots: Shape (T, G).
        children: Left and right, shape (N, 2). A leaf's are negative.
        columns: The input that each node splits on, shape (N,).
        cuts: The value that each node splits at, shape (N,).
        gaps_left: Whether a missing value goes left, shape (N,).
        values: Shape (N, w).
    """

    roots: Tensor
    children: Tensor
    columns: Tensor
    cuts: Tensor
    gaps_left: Tensor
    values: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """Turn shape (n, p) into shape (n, G · w)."""
        chunks = x.split(max(1, MOST_WALKS // self.roots.numel()))
        return torch.cat([self.values[self._leaves(rows)].sum(1).flatten(1) for rows in chunks])

    def _leaves(self, x: Tensor) -> Tensor:
        """Return the leaf that each row reaches in each tree, shape (n, T, G)."""
        leaves, (n, p) = self.roots.flatten().repeat(len(x)), x.shape
        walks, at = torch.arange(len(leaves), device=x.device), leaves
        starts, gaps = walks // self.roots.numel() * p, bool(x.isnan().any())
        x, children = x.flatten(), self.children.flatten()
        while len(on := (children.index_select(0, 2 * at) >= 0).nonzero()[:, 0]):
            if len(on) < len(at):
                walks, at, starts = (each.index_select(0, on) for each in (walks, at, starts))
            values = x.index_select(0, starts + self.columns.index_select(0, at))
            right = values > self.cuts.index_select(0, at)
            if gaps:
                right |= values.isnan() & ~self.gaps_left.index_select(0, at)
            at = children.index_select(0, 2 * at + right)
            leaves.scatter_(0, walks, at)
        return leaves.view(n, *self.roots.shape)


def check_nodes(children: Tensor, columns: Tensor, inputs: int) -> None:
    """Raise a ValueError unless every walk stays among the nodes and the inputs, and ends.

    Args:
        children: Shape (N, 2). A leaf's left child is negative. A child comes after its parent.
        columns: Shape (N,).
        inputs: The width of x.
    """
    splits = (children[:, 0] >= 0).nonzero()
    own, read = children[splits[:, 0]], columns[splits]
    if not len(children) or ((own <= splits) | (own >= len(children))).any():
        raise ValueError("a tree's node has a child that does not exist")
    if ((read < 0) | (read >= inputs)).any():
        raise ValueError("a tree's node splits on a column that does not exist")
