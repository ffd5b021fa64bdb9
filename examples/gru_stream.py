"""A GRU reads sequences of any length from an endless stream, and predicts their next value."""

import itertools
import tempfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import DataLoader, IterableDataset

import cardcp


class Walks(IterableDataset):
    """Random walks that drift. The wilder a walk has been, the wilder its next step."""

    def __init__(self, seed: int, count: int | None = None) -> None:
        self.seed, self.count = seed, count

    def __iter__(self) -> Iterator[tuple[Tensor, float]]:
        random = np.random.default_rng(self.seed)
        for _ in itertools.islice(itertools.count(), self.count):
            drift, noise = random.normal(), random.uniform(0.05, 1)
            steps = drift + noise * random.normal(size=random.integers(10, 30))
            yield torch.tensor(steps[:-1, None]).float(), steps[-1]


def collate(items: list[tuple[Tensor, float]]) -> tuple[PackedSequence, Tensor]:
    pasts, targets = zip(*items, strict=True)
    return pack_sequence(pasts, enforce_sorted=False), torch.tensor(targets)


class GRU(nn.Module):
    """The diffusion reads what the last linear layer does: here, the final state."""

    def __init__(self, outputs: int, width: int = 32) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(1, width), nn.Linear(width, outputs)

    def forward(self, x: PackedSequence) -> Tensor:
        return self.head(self.gru(x)[1][0])


def loader(seed: int, count: int | None = None) -> DataLoader:
    return DataLoader(Walks(seed, count), batch_size=64, collate_fn=collate)


model = cardcp.CARDRegressor(backbone=GRU, trainer={"max_steps": 500})
model.fit(loader(seed=0)).calibrate(loader(seed=1, count=1000), alpha=0.1)

with tempfile.TemporaryDirectory() as folder:
    model.save(folder)
    loaded = cardcp.load(folder, backbone_class=GRU)

test = loader(seed=2, count=1000)
lengths = np.diff(loaded.predict_interval(test))[:, 0]
calm = np.array([past.std() < 0.4 for past, _ in test.dataset])
print(f"Coverage: {loaded.covers(test).mean():.1%}")
print(
    f"Mean length: {lengths[calm].mean():.2f} after a calm past, {lengths[~calm].mean():.2f} else"
)
