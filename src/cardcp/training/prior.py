"""Stage 1: pretrain f_φ."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import MeanSquaredError, Metric

from cardcp.batch import Batch
from cardcp.errors import CardcpError, check_choice
from cardcp.folds import Folds
from cardcp.networks.mlp import MLP
from cardcp.targets import TARGETS
from cardcp.training.recipe import Optimization
from cardcp.training.stage import Stage
from cardcp.training.testing import Accuracy, TestMetrics, hits


class PriorModule(Stage[nn.Module]):
    """Fits a network by the loss of its task: squared error, or cross-entropy.

    Args:
        network: From a batch's x to means or logits, shape (B, d), or (K, B, d) for an ensemble.
        task: `regression`, `classification` or `multilabel`.
        noise_weighting: The squared error is divided by σ(x) to this power. Above 0, the network
            has 2d outputs: the means, and then log σ(x).
        seed: By default, `torch.initial_seed()`.
        reach: For each target, the error beyond which a row counts less, as an outlier.
        loss: In place of the task's. It takes outputs of shape (B, d) and y, and gives their mean.
        metrics: For `Trainer.test`, by name. Each takes the means or the probabilities, and y.
        optimization: The fields of `Optimization`, such as `lr`.
    """

    def __init__(
        self,
        network: nn.Module,
        task: str,
        noise_weighting: float = 0.0,
        seed: int | None = None,
        reach: list[float] | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        metrics: Mapping[str, Metric] | None = None,
        **optimization: Any,
    ) -> None:
        super().__init__(network, seed, Optimization(**optimization))
        self.save_hyperparameters(ignore=["network", "loss", "metrics"])
        self.target = TARGETS[check_choice("task", task, TARGETS)]
        if loss is not None and noise_weighting:
            raise CardcpError("noise_weighting is for the usual loss. Set it to 0 with yours.")
        self.noise_weighting, self.reach, self.loss = noise_weighting, reach, loss
        ours = {"rmse": MeanSquaredError(squared=False)} if self.target.continuous else {}
        self.tested = TestMetrics(ours or {"accuracy": Accuracy()}, metrics)
        norms = nn.BatchNorm1d, nn.BatchNorm2d
        layers = (layer for layer in network.modules() if isinstance(layer, norms))
        # 0 freezes the statistics, and None averages all batches. Both are left alone.
        self._momenta = [(layer, layer.momentum) for layer in layers if layer.momentum]

    def forward(self, x: Any) -> Tensor:
        return self.network(x)

    def on_train_batch_start(self, *_: object) -> None:
        """Raise batch norm's momentum at first, or a short stage would end with old statistics."""
        for layer, own in self._momenta:
            layer.momentum = max(own, 3 / (3 + self.global_step))

    def on_train_end(self) -> None:
        super().on_train_end()
        for layer, own in self._momenta:
            layer.momentum = own

    def training_loss(self, batch: Batch, weights: Tensor | None) -> Tensor:
        outputs, y = self._outputs(self.network, batch)
        y = y.expand(*outputs.shape[:2], *[-1] * (self.target.task != "classification"))
        if self.loss is None:
            return self.target.loss(outputs, y, self.noise_weighting, self.reach, weights)
        if weights is None:
            return self.loss(outputs.flatten(0, 1), y.flatten(0, 1))
        # A user's loss takes no weights, so rows are repeated by theirs, rounded at random.
        weights = weights.expand(outputs.shape[:2]).flatten()
        chances = torch.rand(len(weights), generator=self.generator, device=self.device)
        if not len(rows := torch.repeat_interleave((weights + chances).long())):
            return 0 * outputs.sum()
        return self.loss(outputs.flatten(0, 1)[rows], y.flatten(0, 1)[rows])

    def validation_outputs(
        self, network: nn.Module, batch: Batch, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Each of our MLPs runs only on rows that it holds out, since no other output is read."""
        if self.folds is None or not isinstance(network, MLP) or network.members == 1:
            return self._outputs(network, batch)
        held_out = self.held_out(batch, network.members, len(batch.x))
        rows = held_out.argsort(dim=1, descending=True, stable=True)[:, : held_out.sum(1).max()]
        own = network(batch.x[rows])
        outputs = own.new_zeros(*held_out.shape, own.shape[-1])
        return outputs.scatter_(1, rows[..., None].expand_as(own), own), batch.y

    def validation_loss(self, outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        if not self.target.continuous:
            right = hits(self.target.point(folds.average(outputs)), y)
            self.log(f"{self.stage}/validation_accuracy", right.float().mean())
        if self.loss is None:
            return self.target.validation_loss(outputs, y, folds)
        return self.loss(folds.average(outputs).to(self.device), y.to(self.device))

    def on_test_epoch_start(self) -> None:
        self.tested.start()

    def test_step(self, batch: Any) -> None:
        outputs, y = self._outputs(self.network, Batch.of(batch))
        point = self.target.point(outputs.float().mean(0))
        point = point.chunk(2, -1)[0] if self.noise_weighting else point
        self.tested.step(self, point, point, y if self.target.continuous else y.long())

    def on_test_epoch_end(self) -> None:
        self.tested.end(self, self.stage)

    def predict_step(self, batch: Any) -> Tensor:
        return self(Batch.of(batch).x)

    def _outputs(self, network: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each member's outputs, shape (K, B, any), and y."""
        outputs = network(batch.x)
        if self.folds is not None:  # our loaders and networks have been checked already
            return outputs if outputs.ndim == 3 else outputs[None], batch.y
        y = self.target.shaped(batch.y)
        outputs = outputs if outputs.ndim == 3 else outputs.reshape(1, len(y), -1)
        if y.ndim > 1 and outputs.shape[-1] != y.shape[1] * (1 + bool(self.noise_weighting)):
            raise CardcpError(
                f"The network has {outputs.shape[-1]} outputs, but y has {y.shape[1]} columns. "
                "Give it one for each, or two with noise_weighting."
            )
        return outputs, y
