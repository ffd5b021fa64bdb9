"""Peak memory of the default command on a lazy Dataset, at ten times the rows.

    python -m benchmarks.lazy

Each row is a sequence of 8 KB that is made when it is asked for. Both stages take 200 steps.
"""

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from benchmarks.harness import Targets, trained

STEPS, CHANNELS, ROWS = 64, 32, (10_000, 100_000)
BACKBONES = {"its own backbone": ["backbone._target_=benchmarks.lazy.Pooled"], "the default": []}


class Sequences(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        x = torch.randn(STEPS + 1, CHANNELS, generator=torch.Generator().manual_seed(row))
        return x[:-1], x[:-1, 0].mean() + 0.05 * x[-1, 0]


class Pooled(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.head = nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x.mean(1))


if __name__ == "__main__":
    targets, added = Targets(), (ROWS[1] - ROWS[0]) * STEPS * CHANNELS * 4 / 1e9
    keys = "data._target_=benchmarks.lazy.Sequences", "+trainer.max_steps=200", "trainer.threads=1"
    for name, backbone in BACKBONES.items():
        peaks = []
        for rows in ROWS:
            with trained(*keys, f"+data.rows={rows}", *backbone) as run:
                print(f"{name}, {rows:,} rows: {run.cost}", flush=True)
                peaks.append(run.cost.gigabytes)
        label = f"{name}: growth over the {added:.2f} GB of data added"
        targets.check(label, (peaks[1] - peaks[0]) / added, high=0.25)
    targets.finish()
