"""Gradient-boosted oblivious trees for classes, as tensors, so that they save and run like weights.

Every node of a level shares one split, so a leaf's number is the bits of D comparisons. A leaf
holds a Newton step for every class. Shapes: n rows, p inputs, C classes, T trees, D levels.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from cardcp.networks.buffers import take_saved_shapes

DEPTH, BINS = 6, 64
RATE, PENALTY = 0.075, 1.0  # the learning rate, and the L2 penalty on a leaf
COLUMNS = 0.3  # the share of the inputs that each level may split on
MOST_TREES, PATIENCE = 600, 40


class Trees(nn.Module):
    """Sums the trees of K members, each of which is one boosting run.

    Attributes:
        columns: The input that each level splits on, shape (T, K, D).
        cuts: The value that each level splits at, shape (T, K, D).
        leaves: Shape (T, K, 2^D, C).
        weights: The weights of the networks' logits and of the trees' in `blended`.
    """

    def __init__(self, members: int, classes: int) -> None:
        super().__init__()
        self.columns: Tensor = nn.Buffer(torch.zeros(0, members, DEPTH, dtype=torch.int64))
        self.cuts: Tensor = nn.Buffer(torch.zeros(0, members, DEPTH))
        self.leaves: Tensor = nn.Buffer(torch.zeros(0, members, 2**DEPTH, classes))
        self.weights = nn.Buffer(torch.tensor([1.0, 0.0]))
        self.register_load_state_dict_pre_hook(take_saved_shapes)

    def forward(self, x: Tensor) -> Tensor:
        """Return each member's logits, shape (K, n, C)."""
        (trees, members, size, classes), device = self.leaves.shape, x.device
        if not trees:
            return x.new_zeros(members, x.shape[0], classes)
        place = torch.zeros(trees, members, x.shape[0], dtype=torch.int64, device=device)
        for level in range(DEPTH):
            place = 2 * place + (x.T[self.columns[..., level]] > self.cuts[..., level, None])
        place += size * torch.arange(trees * members, device=device).view(trees, members, 1)
        bags = place.permute(1, 2, 0).reshape(-1, trees)
        sums = nn.functional.embedding_bag(bags, self.leaves.view(-1, classes), mode="sum")
        return sums.view(members, -1, classes)

    def blended(self, other: Tensor, own: Tensor) -> Tensor:
        return self.weights[0] * other + self.weights[1] * own

    def fit(self, x: Tensor, y: Tensor, held_out: Tensor, generator: torch.Generator) -> None:
        """Boost all members at once, stopping early by the loss on `held_out`, a mask (K, n)."""
        (members, n), classes = held_out.shape, self.leaves.shape[-1]
        edges = x.sort(0).values[torch.linspace(0, n - 1, BINS + 1).long()[1:-1]].T.contiguous()
        bins, hot = torch.searchsorted(edges, x.T.contiguous()), one_hot(y, classes).float()
        start = (hot.mean(0) + 1 / n).log()
        logits, best = start.repeat(members, n, 1), (torch.inf, 0)
        trees: list[tuple[Tensor, ...]] = []
        while len(trees) < min(MOST_TREES, best[1] + PATIENCE):
            p = logits.softmax(-1)
            rows = ~held_out & (torch.rand(members, n, generator=generator) < 0.8)
            sums = torch.cat([hot - p, (p * (1 - p)).mean(-1, keepdim=True)], -1) * rows[..., None]
            columns, cuts, place = _grow(bins, sums, generator)
            totals = sums.new_zeros(members * 2**DEPTH, classes + 1)
            totals.index_add_(0, place.flatten(), sums.flatten(0, 1))
            leaves = RATE * totals[:, :-1] / (totals[:, -1:] + PENALTY)
            logits = logits + leaves[place]
            trees.append((columns, edges[columns, cuts], leaves.view(members, -1, classes)))
            loss = cross_entropy(logits[held_out], y.expand(members, -1)[held_out]).item()
            best = min(best, (loss, len(trees)))
        self.columns, self.cuts, self.leaves = map(torch.stack, zip(*trees[: best[1]], strict=True))
        self.leaves[0] += start


def _grow(bins: Tensor, sums: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Return each member's splits, as columns and bins of shape (K, D), and each row's leaf."""
    members, n, width = sums.shape
    place, splits = torch.arange(members)[:, None].repeat(1, n), []
    for level in range(DEPTH):
        tried = torch.randperm(len(bins), generator=generator)[: max(3, int(COLUMNS * len(bins)))]
        cells = (BINS * place.flatten() + bins[tried].repeat(1, members)).expand(width, -1, -1)
        counts = sums.new_zeros(width, len(tried), members * 2**level * BINS)
        counts.scatter_add_(2, cells, sums.view(-1, width).T[:, None].expand_as(cells))
        left = counts.view(width, len(tried), members, 2**level, BINS).cumsum(-1)
        sides = torch.stack([left, left[..., -1:] - left], 1)[..., :-1]
        gains = (sides[:-1].square().sum(0) / (sides[-1] + PENALTY)).sum((0, 3))
        chosen = gains.movedim(1, 0).flatten(1).argmax(1)
        splits.append((column := tried[chosen // (BINS - 1)], cut := chosen % (BINS - 1)))
        place = 2 * place + (bins[column] > cut[:, None])
    columns, cuts = (torch.stack(each, 1) for each in zip(*splits, strict=True))
    return columns, cuts, place
