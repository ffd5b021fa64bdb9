"""Kernel ridge regression with a Gaussian kernel on landmarks. Shapes: R landmarks, K members."""

import torch
from torch import Tensor, nn

from cardcp.folds import Folds
from cardcp.networks.buffers import take_saved_shapes

SHARPNESS, RIDGE = 3.0, 0.5  # the kernel is exp(-SHARPNESS ‖x - x'‖² / its mean over the landmarks)
POOLED = 5  # rows in each landmark, so that none is a row's own x
MOST_ROWS, MOST_NUMBERS = 4000, 10_000_000  # the most rows, and rows × inputs, to fit


class KernelRidge(nn.Module):
    """Predicts how far y lies from its mean. It keeps the landmarks `x`, and their coefficients."""

    def __init__(self) -> None:
        super().__init__()
        self.x: Tensor = nn.Buffer(torch.empty(0, 0))
        self.dual: Tensor = nn.Buffer(torch.empty(0, 0))
        self.register_load_state_dict_pre_hook(take_saved_shapes)

    def fit(self, x: Tensor, y: Tensor, folds: Folds) -> None:
        """Fit to the first rows. For `held_out`, fit again without each member's held-out rows."""
        most = min(MOST_ROWS, MOST_NUMBERS // x.shape[1])
        x, y = x[:most], y[:most].double()
        self.x = _landmarks(x)
        design, among = self._kernel(x), self._kernel(self.x)
        penalty = RIDGE * among + 1e-6 * torch.eye(len(among))

        def dual(rows: Tensor) -> Tensor:
            own, centred = design[rows], y[rows] - y[rows].mean(0)
            return torch.linalg.solve(own.T @ own + penalty, own.T @ centred).float()

        self.dual = dual(torch.ones(len(y), dtype=torch.bool))
        self._member_duals = torch.stack([dual(~rows) for rows in folds[:most].held_out])

    def forward(self, x: Tensor) -> Tensor:
        return self._kernel(x).to(x) @ self.dual

    def held_out(self, x: Tensor, folds: Folds) -> Tensor:
        """After `fit`, predict each training row without the rows of its fold."""
        return folds.average(self._kernel(x).to(x) @ self._member_duals)

    def _kernel(self, x: Tensor) -> Tensor:
        known = self.x.double()
        mean = 2 * known.var(0, correction=0).sum().clamp(min=1e-12)
        return (-SHARPNESS / mean * torch.cdist(x.double(), known).square()).exp()


def _landmarks(x: Tensor) -> Tensor:
    """Return the means of disjoint sets of nearby rows, rescaled to the rows' variance."""
    distances, free = torch.cdist(x, x), torch.ones(len(x), dtype=torch.bool)
    means: list[Tensor] = []
    for row in range(len(x)):
        if free[row] and (free.sum() >= POOLED or not means):
            near = distances[row].where(free, torch.inf).argsort(stable=True)[:POOLED]
            free[near] = False
            means.append(x[near].mean(0))
    offsets = torch.stack(means) - x.mean(0)
    spread = x.var(0).sum() / offsets.square().mean(0).sum().clamp(min=1e-12)
    return x.mean(0) + offsets * spread.sqrt().clamp(max=POOLED**0.5)
