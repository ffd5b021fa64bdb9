"""Stage 2: train the denoiser around a frozen f_φ."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cardcp.data.batches import Batch
from cardcp.diffusion.denoiser import Denoiser
from cardcp.errors import CardcpError
from cardcp.training.recipe import Optimization
from cardcp.training.stage import Stage

VALIDATED = 2**19  # rows × outputs at once


class DiffusionModule(Stage[Denoiser]):
    """Fits a denoiser by its own loss.

    Args:
        denoiser: That of a `Card`, which has given it a target and a schedule.
        prior: The `Prior` that gives f for each batch (x, y). It is no part of this module, so it
            is neither trained nor saved. A `Batch` needs none: its x starts with f's columns.
        seed: Of the timesteps and the noise. By default, torch's own.
        optimization: The fields of `Optimization`, such as `lr`.
    """

    stage, key = "diffusion", "model.diffusion"

    def __init__(
        self,
        denoiser: Denoiser,
        prior: Callable[[Tensor], Any] | None = None,
        seed: int | None = None,
        **optimization: Any,
    ) -> None:
        if not hasattr(denoiser, "schedule"):
            raise CardcpError("This denoiser is in no model. Pass that of a Card: card.denoiser.")
        super().__init__(denoiser, seed, Optimization(**optimization))
        self.save_hyperparameters(ignore=["denoiser", "prior"])
        self.__dict__["prior"] = prior

    def on_validation_start(self) -> None:
        if isinstance(self.prior, nn.Module):
            self.prior.to(self.device).eval()

    on_train_start = on_validation_start

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """In format 1, only the mixture had an `error_scale`."""
        own = {k: v for k, v in self.state_dict().items() if k.endswith(".error_scale")}
        checkpoint["state_dict"] = own | checkpoint["state_dict"]

    def training_loss(self, batch: Any) -> Tensor:
        return self._row_losses(self.network, *self._stacked(batch)[:2], self.generator).mean()

    def validation_loss(self, network: Denoiser, batch: Any, generator: torch.Generator) -> Tensor:
        batch, size = self._stacked(batch), max(64, VALIDATED // network.target.outputs)
        chunks = zip(batch.x.split(size, 1), batch.y.split(size, 1), strict=True)
        losses = [self._row_losses(network, x, y, generator) for x, y in chunks]
        return torch.cat(losses, 1)[batch.held_out].mean()

    def _row_losses(
        self, denoiser: Denoiser, rows: Tensor, y: Tensor, generator: torch.Generator
    ) -> Tensor:
        f, x = rows.tensor_split([denoiser.target.outputs], -1)
        return denoiser.loss(x, f, y, generator)

    @torch.no_grad()
    def _stacked(self, batch: Any) -> Batch:
        """Give every member the same rows of a plain (x, y)."""
        if isinstance(batch, Batch):
            return batch
        if not callable(prior := self.prior):
            raise CardcpError("Batches of (x, y) need f_φ. Pass prior=card.prior.")
        given, target = prior(batch[0]), self.network.target
        y = target.spread(target.shaped(batch[1]), self.network.error_scale, self.global_step)
        parts = torch.cat([given.f, given.x], 1), y, y.new_ones(len(y), dtype=torch.bool)
        x, y, held_out = (part.expand(self.network.members, *part.shape) for part in parts)
        return Batch(x, y, held_out)
