"""Stage 2: train the denoiser around a frozen f_φ."""

import torch
from torch import Tensor

from cardcp.data.batches import Batch, Batches
from cardcp.diffusion.denoiser import Denoiser
from cardcp.randomness import derive_seed
from cardcp.training.recipe import Recipe
from cardcp.training.stage import Stage


class DiffusionModule(Stage[Denoiser]):
    """Fits a denoiser by its own loss.

    It is given f_φ's output for every training row, shape (n, d), and never f_φ itself, which
    therefore cannot change.
    """

    key = "model.diffusion"
    f: Tensor

    def __init__(
        self, network: Denoiser, batches: Batches, recipe: Recipe, seed: int, f: Tensor
    ) -> None:
        super().__init__(network, batches, recipe, seed)
        self.register_buffer("f", f, persistent=False)

    def training_loss(self, batch: Batch) -> Tensor:
        return self.network.loss(batch.x, self.f[batch.rows], batch.y, self.generator).mean()

    def validation_loss(self, batch: Batch) -> Tensor:
        # The same noise each time, so that epochs differ by their weights alone.
        generator = torch.Generator(self.device).manual_seed(derive_seed(self.seed, "validation"))
        losses = self.average.loss(batch.x, self.f[batch.rows], batch.y, generator)
        return losses[batch.held_out].mean()
