"""The metrics of `Trainer.test`, exact on any number of ranks."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torchmetrics import MeanMetric, Metric

from cardcp.metrics.own import checked_metrics, update


def hits(probabilities: Tensor, y: Tensor) -> Tensor:
    """Return whether each row's class, or its whole set of labels, is the likeliest."""
    return probabilities.argmax(1) == y if y.ndim == 1 else ((probabilities > 0.5) == y).all(1)


class Accuracy(MeanMetric):
    """Unlike torchmetrics' own, it need not be told the task and the number of classes."""

    def update(self, probabilities: Tensor, y: Tensor) -> None:  # type: ignore[override]
        super().update(hits(probabilities, y).float())


class TestMetrics(nn.Module):
    """A stage's own metrics, and a user's, which read the point prediction or the probabilities."""

    def __init__(self, ours: Mapping[str, Metric], theirs: Mapping[str, Metric] | None) -> None:
        super().__init__()
        self.ours = nn.ModuleDict(ours)
        self.theirs = nn.ModuleDict(checked_metrics(theirs or {}))
        self._seen = 0

    def start(self) -> None:
        self._seen = 0
        for metric in (*self.ours.values(), *self.theirs.values()):
            metric.reset()  # type: ignore[operator]

    def step(self, module: LightningModule, ours: Tensor, point: Tensor, y: Tensor) -> None:
        """Update the metrics, skipping rows that a `DistributedSampler` repeats as padding."""
        sampler: Any = getattr(module.trainer.test_dataloaders, "sampler", None)
        rows = len(y)
        if isinstance(sampler, DistributedSampler):
            total = len(sampler.dataset)  # type: ignore[arg-type]
            rows = len(range(sampler.rank, total, sampler.num_replicas)) - self._seen
        self._seen += len(y)
        if rows > 0:
            for metric in self.ours.values():
                update(metric, ours[:rows], y[:rows])
            for metric in self.theirs.values():
                update(metric, point[:rows], y[:rows])

    def end(self, module: LightningModule, stage: str) -> None:
        for name, metric in (*self.ours.items(), *self.theirs.items()):
            module.log(f"{stage}/test_{name}", metric.compute().float())  # type: ignore[operator]
