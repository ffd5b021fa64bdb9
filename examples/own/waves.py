"""A torch Dataset of one's own: a wave, with noise that grows with a second input."""

import torch
from torch import Tensor
from torch.utils.data import Dataset


class Waves(Dataset):
    def __init__(self, rows: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.x = torch.rand(rows, 2, generator=generator)
        noise = self.x[:, 1] * torch.randn(rows, generator=generator)
        self.y = (6 * self.x[:, 0]).sin() + 0.3 * noise

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.x[row], self.y[row]
