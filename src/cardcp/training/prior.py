"""Stage 1: pretrain f_φ."""

from typing import Any

import torch
from torch import Tensor, nn

from cardcp.data.batches import Batch
from cardcp.errors import CardcpError, check_choice
from cardcp.folds import Folds
from cardcp.targets import TARGETS
from cardcp.training.recipe import Optimization
from cardcp.training.stage import Stage

IMAGES = 64  # that are validated at once


class PriorModule(Stage[nn.Module]):
    """Fits a network by the loss of its task: squared error, or cross-entropy.

    Args:
        network: From a batch x to means or logits, shape (B, d), or (K, B, d) for an ensemble.
        task: `regression` or `classification`.
        noise_weighting: See `Regression.loss`. Above 0, the network has 2d outputs.
        seed: By default, torch's own.
        reach: See `Regression.loss`.
        optimization: The fields of `Optimization`, such as `lr`.
    """

    stage = "prior"

    def __init__(
        self,
        network: nn.Module,
        task: str,
        noise_weighting: float = 0.0,
        seed: int | None = None,
        reach: list[float] | None = None,
        **optimization: Any,
    ) -> None:
        super().__init__(network, seed, Optimization(**optimization))
        self.save_hyperparameters(ignore="network")
        self.target = TARGETS[check_choice("task", task, TARGETS)]
        self.noise_weighting, self.reach = noise_weighting, reach
        self._norms = [
            m for m in network.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)
        ]

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def predict_step(self, batch: Any) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def on_train_batch_start(self, *_: object) -> None:
        """Batch norm forgets its start quickly, or a short stage would end with wrong scales."""
        for layer in self._norms:
            layer.momentum = max(0.1, 3 / (3 + self.global_step))

    def training_loss(self, batch: Any) -> Tensor:
        own = isinstance(batch, Batch)
        outputs, y = (self.network(batch.x), batch.y) if own else self._stacked(self.network, batch)
        return self.target.loss(outputs, y, self.noise_weighting, self.reach)

    def validation_loss(self, network: nn.Module, batch: Any, generator: torch.Generator) -> Tensor:
        if not isinstance(batch, Batch):
            outputs, y = self._stacked(network, batch)
            every = Folds(outputs.new_ones(outputs.shape[:2], dtype=torch.bool))
            return self.target.validation_loss(outputs.float(), y[0], every)
        chunks = batch.x.split(IMAGES if batch.x.ndim > 3 else batch.x.shape[1], 1)
        outputs = torch.cat([network(chunk) for chunk in chunks], 1).float()
        return self.target.validation_loss(outputs, batch.y[0], Folds(batch.held_out))

    def _stacked(self, network: nn.Module, pair: Any) -> tuple[Tensor, Tensor]:
        """Return the outputs and the targets of a plain (x, y), with the leading axes (K, B)."""
        outputs, y = network(pair[0]), self.target.shaped(pair[1])
        outputs = outputs if outputs.ndim == 3 else outputs.reshape(1, len(y), -1)
        if y.ndim > 1 and outputs.shape[-1] != y.shape[1] * (1 + bool(self.noise_weighting)):
            raise CardcpError(
                f"The network has {outputs.shape[-1]} outputs, but y has {y.shape[1]} columns. "
                "Give it one for each, or two with noise_weighting."
            )
        return outputs, y.expand(len(outputs), *y.shape)
