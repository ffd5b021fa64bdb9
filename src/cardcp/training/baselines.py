"""The LightningModules of the baselines: the ensemble, MC dropout and GCDS."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cardcp.batch import Batch
from cardcp.folds import Folds
from cardcp.metrics.regression import crps
from cardcp.networks.adversaries import Adversaries
from cardcp.training.recipe import Optimization
from cardcp.training.stage import Stage, weighted_mean

Loss = Callable[[Tensor, Tensor], Tensor]
"""Takes outputs and y, and returns each member's loss on each row, shape (K, B)."""


class LikelihoodModule(Stage[nn.Module]):
    """Trains and validates by one loss."""

    def __init__(self, network: nn.Module, loss: Loss, seed: int, recipe: Optimization) -> None:
        super().__init__(network, seed, recipe)
        self.loss = loss

    def training_loss(self, batch: Batch, weights: Tensor | None) -> Tensor:
        return weighted_mean(self.loss(self.network(batch.x), batch.y), weights)

    def validation_outputs(
        self, network: nn.Module, batch: Batch, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        return self.loss(network(batch.x), batch.y), batch.y


class AdversarialModule(Stage[Adversaries]):
    """min_G max_D E[D(x, G(η, x))] - E[exp D(x, y)], with both stepping at once.

    That value says little of how good G is, so the CRPS of held-out rows chooses the epoch.
    """

    def training_loss(self, batch: Batch, weights: Tensor | None) -> Tensor:
        drawn = _draws(self.network, batch.x, 1, self.generator)[:, 0]
        reversed_ = 2 * drawn.detach() - drawn  # the same value, with the opposite gradient
        return weighted_mean(-self.network.value(batch.x, batch.y, reversed_), weights)

    def validation_outputs(
        self, network: Adversaries, batch: Batch, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        return crps(_draws(network, batch.x, 16, generator).float(), batch.y)[None], batch.y

    def validation_loss(self, outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        return (super().validation_loss(outputs, y, folds) + 1e-30).log()


def _draws(network: Adversaries, x: Tensor, n: int, generator: torch.Generator) -> Tensor:
    noise = torch.randn(len(x), n, network.noise, generator=generator, device=x.device)
    return network.draws(x, noise)
