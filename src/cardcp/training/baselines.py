"""The one stage of a baseline that learns by gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cardcp.data.batches import Batch
from cardcp.metrics.regression import crps
from cardcp.networks.adversaries import Adversaries
from cardcp.training.recipe import Optimization
from cardcp.training.stage import Stage

Loss = Callable[[Tensor, Tensor], Tensor]
"""Takes outputs and y, and returns each member's loss on each row, shape (K, B)."""


class LikelihoodModule(Stage[nn.Module]):
    """Trains and validates by one loss."""

    stage = "prior"

    def __init__(self, network: nn.Module, loss: Loss, seed: int, **optimization: Any) -> None:
        super().__init__(network, seed, Optimization(**optimization))
        self.loss = loss

    def training_loss(self, batch: Batch) -> Tensor:
        return self.loss(self.network(batch.x), batch.y).mean()

    def validation_loss(
        self, network: nn.Module, batch: Batch, generator: torch.Generator
    ) -> Tensor:
        return self.loss(network(batch.x), batch.y)[batch.held_out].mean()


class AdversarialModule(Stage[Adversaries]):
    """min_G max_D E[D(x, G(η, x))] - E[exp D(x, y)], with both stepping at once.

    That value says little of how good G is, so the CRPS of held-out rows chooses the epoch.
    """

    stage = "prior"

    def training_loss(self, batch: Batch) -> Tensor:
        drawn = _draws(self.network, batch.x[0], 1, self.generator)[:, 0]
        reversed_ = 2 * drawn.detach() - drawn  # the same, with the opposite gradient
        return -self.network.value(batch.x[0], batch.y[0], reversed_)

    def validation_loss(
        self, network: Adversaries, batch: Batch, generator: torch.Generator
    ) -> Tensor:
        draws = _draws(network, batch.x[0], 16, generator)
        return (crps(draws.float(), batch.y[0]).mean() + 1e-30).log()


def _draws(network: Adversaries, x: Tensor, n: int, generator: torch.Generator) -> Tensor:
    noise = torch.randn(len(x), n, network.noise, generator=generator, device=x.device)
    return network.draws(x, noise)
