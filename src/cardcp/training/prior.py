"""Stage 1: pretrain f_φ."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from cardcp.data.batches import Batch, Batches, Folds
from cardcp.training.recipe import Recipe
from cardcp.training.stage import Stage

GROUP = 500  # validation rows that share a variance
IMAGES = 64  # that are validated at once


class PriorModule(Stage[nn.Module]):
    """Fits each member by cross-entropy or squared error.

    With `weighting` above 0, a member also outputs the log of its error's size, σ(x), and squared
    errors are weighted by σ(x) to the power -`weighting`. The best fit is still E[y | x], but it
    becomes precise where the noise is small, which is where the diffusion stage needs it to be.
    """

    key = "model.prior"

    def __init__(
        self, network: nn.Module, batches: Batches, recipe: Recipe, seed: int, weighting: float = 0
    ) -> None:
        super().__init__(network, batches, recipe, seed)
        self.weighting = weighting
        self._norms = [
            m for m in network.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)
        ]

    def on_train_batch_start(self, *_: object) -> None:
        """Batch norm forgets its start quickly, or a short stage would end with wrong scales."""
        for layer in self._norms:
            layer.momentum = max(0.1, 3 / (3 + self.global_step))

    def training_loss(self, batch: Batch) -> Tensor:
        outputs = self.network(batch.x)
        if not batch.y.is_floating_point():
            return cross_entropy(outputs.flatten(0, 1), batch.y.flatten())
        if not self.weighting:
            return mse_loss(outputs, batch.y)
        mean, log_sigma = outputs.float().chunk(2, -1)
        error, log_sigma = mean - batch.y, log_sigma.clamp(-9, 3)
        weights = (-self.weighting * log_sigma.detach()).exp()
        fit = (weights / weights.mean((0, 1)) * error.square()).mean()
        # Laplace's likelihood for σ, scaled to stay a tenth as strong as the fit, and to add 0.
        spread = (log_sigma + error.detach().abs() / log_sigma.exp()).mean()
        return fit + 0.1 * fit.detach() * (spread - spread.detach())

    def validation_loss(self, batch: Batch) -> Tensor:
        pieces = batch.x.split(IMAGES if batch.x.ndim > 3 else batch.x.shape[1], 1)
        outputs = torch.cat([self.average(piece) for piece in pieces], 1).float()
        y, folds = batch.y[0], Folds(batch.held_out)
        if not y.is_floating_point():
            # Logits are temperature-scaled afterwards, so mere overconfidence is no fault.
            logits = folds.average(outputs)
            return torch.stack(
                [cross_entropy(logits / 2 ** (i / 2), y) for i in range(-2, 7)]
            ).min()
        errors = outputs[..., : y.shape[1]] - y
        squared = (ensemble_gain(errors, folds) * folds.average(errors)).square().mean(1) + 1e-30
        groups: Sequence[Tensor] = [squared]
        if self.weighting:  # rows with little noise get their say, in groups of like σ
            order = folds.average(outputs[..., y.shape[1] :]).mean(1).argsort()
            groups = squared[order].tensor_split(1 + len(y) // GROUP)
        # A Gaussian's NLL, up to a constant, with a variance for each group.
        return torch.stack([0.5 * group.mean().log() for group in groups]).mean()


def ensemble_gain(errors: Tensor, folds: Folds) -> Tensor:
    """Return the size of the whole ensemble's error on a new row, as a share of a held-out pair's.

    The squared error of the mean of k members is B + V / k, where V is their own noise. Rows that
    two members held out show k = 1 and k = 2, which gives k = K without setting any row aside.
    Absolute errors stand in for root mean squares, which one outlier would decide.

    Args:
        errors: Every member's error on every row, shape (K, n, d).
        folds: If they do not hold each row out twice, the gain is taken as 1.

    Returns:
        Shape (d,).
    """
    if (folds.held_out.sum(0) != 2).any():
        return errors.new_ones(errors.shape[-1])
    single = folds.average(errors.abs()).mean(0).square()
    pair = folds.average(errors).abs().mean(0).square()
    whole = pair - (single - pair) * (1 - 2 / len(errors))
    return (whole / pair.clamp(min=1e-30)).clamp(0.25, 1).sqrt()
