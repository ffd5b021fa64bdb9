"""Stage 2: train the denoiser around a frozen f_φ."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from cardcp.batch import Batch
from cardcp.diffusion.denoiser import Denoiser, HeldOut
from cardcp.diffusion.samplers import ClosedForm
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import CardcpError
from cardcp.folds import Folds
from cardcp.metrics import CRPS, PICP, QICE, EnergyScore
from cardcp.metrics.regression import crps
from cardcp.randomness import row_keys
from cardcp.training.recipe import Optimization
from cardcp.training.stage import Stage, weighted_mean
from cardcp.training.testing import Accuracy, TestMetrics

VALIDATED = 2**19  # rows × outputs in one pass of validation
CURVE_POINTS = 6  # about how often training logs the validation CRPS
CURVE_NUMBERS, CURVE_DRAWS = 128, 8  # rows × outputs, and draws a row, for that CRPS


class DiffusionModule(Stage[Denoiser]):
    """Fits a denoiser by its own loss. `Trainer.predict` gives draws of y, shape (B, N, d).

    Args:
        denoiser: A `Card`'s denoiser, to which the card has given a target and a schedule.
        prior: The `Prior` that gives f for each batch (x, y). It is no part of this module, so it
            is neither trained nor saved. `Card.fit` gives none: its cached x starts with f.
        seed: The seed of the timesteps and the noise. By default, `torch.initial_seed()`.
        n_samples: N, the draws a row in `Trainer.test` and `Trainer.predict`.
        metrics: For `Trainer.test`, by name. Each takes the means or the probabilities, and y.
        optimization: The fields of `Optimization`, such as `lr`.
    """

    stage, key = "diffusion", "model.diffusion"
    _crps_epoch = 0  # the last epoch that logged the CRPS

    def __init__(
        self,
        denoiser: Denoiser,
        prior: Any = None,
        seed: int | None = None,
        n_samples: int = 100,
        metrics: Mapping[str, Metric] | None = None,
        **optimization: Any,
    ) -> None:
        if not hasattr(denoiser, "schedule"):
            raise CardcpError("This denoiser is in no model. Pass that of a Card: card.denoiser.")
        super().__init__(denoiser, seed, Optimization(**optimization))
        self.save_hyperparameters(ignore=["denoiser", "prior", "metrics"])
        self.__dict__["prior"] = prior
        self.target: Any = denoiser.target
        self.sampling = Sampling(ClosedForm(16), n_samples)
        ours: dict[str, Metric] = {"accuracy": Accuracy()}
        if self.target.continuous:
            ours = {"crps": CRPS(), "picp": PICP(), "qice": QICE()}
            ours |= {"energy": EnergyScore()} if self.target.outputs > 1 else {}
        self.tested = TestMetrics(ours, metrics)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Move the prior with this module, although it is no submodule."""
        if isinstance(self.prior, nn.Module):
            self.prior._apply(*args, **kwargs)
        return super()._apply(*args, **kwargs)

    def on_validation_start(self) -> None:
        if isinstance(self.prior, nn.Module):
            self.prior.eval()

    on_train_start = on_test_start = on_predict_start = on_validation_start

    def training_loss(self, batch: Batch, weights: Tensor | None) -> Tensor:
        return weighted_mean(self.network.loss(*self._rows(batch), self.generator), weights)

    def validation_outputs(
        self, network: Denoiser, batch: Batch, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        rows, size = self._rows(batch), max(64, VALIDATED // self.target.outputs)
        chunks = zip(*(part.split(size, 1) for part in rows), strict=True)
        losses = torch.cat([network.loss(x, f, y, generator) for x, f, y in chunks], 1)
        if self.target.continuous and self.loggers and not self._parts and self._crps_is_due():
            folds = Folds(self.held_out(batch, *losses.shape))
            self._log_crps(network, HeldOut(rows[0][0], rows[1][0], rows[2][0], folds))
        return losses, rows[2][0]

    def on_test_epoch_start(self) -> None:
        self.tested.start()

    def test_step(self, batch: Any) -> None:
        batch = Batch.of(batch)
        prediction, y = self._prediction(batch.x), self.target.shaped(batch.y)
        if self.target.continuous:
            draws, point = self.target.draws(prediction), prediction.mean
            self.tested.step(self, draws.to(self.device), point.to(self.device), y)
        else:
            point = prediction.probabilities.to(self.device)
            self.tested.step(self, point, point, y.long())

    def on_test_epoch_end(self) -> None:
        self.tested.end(self, self.stage)

    def predict_step(self, batch: Any) -> Tensor:
        return self.target.draws(self._prediction(Batch.of(batch).x))

    def _prediction(self, x: Any) -> Any:
        prior, given = self._prior.predict(x, lambda rows: row_keys(rows, self.seed))
        target = self.target.diffusing(self.network.error_scale)
        encoding = self.network.encode(given.x, given.f)
        return target.diffused(prior, self.network, encoding, self.sampling, 1.0)

    def _crps_is_due(self) -> bool:
        """Whether to log the CRPS now. It needs draws, which are slow, so only a few epochs do."""
        trainer, epoch = self.trainer, self.current_epoch + 1
        waited = epoch - self._crps_epoch >= (trainer.max_epochs or 0) / CURVE_POINTS
        due = not trainer.sanity_checking and (waited or self.ending or trainer.state.fn != "fit")
        if due:
            self._crps_epoch = epoch
        return due

    def _log_crps(self, denoiser: Denoiser, rows: HeldOut) -> None:
        """Log the CRPS in the targets' own units, always from the same few rows and noise."""
        rows = rows.take(slice(max(16, CURVE_NUMBERS // self.target.outputs)))
        sampling, keys = Sampling(ClosedForm(8), CURVE_DRAWS), torch.arange(len(rows.y))
        with torch.autocast(self.device.type, enabled=False):
            draws = sampling.draws(denoiser, denoiser.encode_held_out(rows), keys)
        target = self.target.diffusing(denoiser.error_scale.cpu())
        score = crps(target.decode(draws), target.decode(rows.y.cpu().double()))
        self.log(f"{self.stage}/validation_crps", score.nanmean().float(), batch_size=1)

    @property
    def _prior(self) -> Any:
        if not callable(self.prior):
            raise CardcpError("Batches of (x, y) need f_φ. Pass prior=card.prior.")
        return self.prior

    @torch.no_grad()
    def _rows(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return x, f and y, each with the leading axes (K, B)."""
        if self.folds is None:
            given, scale = self._prior(batch.x), self.network.error_scale
            x, f = given.x, given.f
            y = self.target.spread(self.target.shaped(batch.y), scale, self.global_step)
        else:
            (f, x), y = batch.x.tensor_split([self.target.outputs], -1), batch.y
        if x.ndim == 2:
            x, f, y = (part.expand(self.network.members, *part.shape) for part in (x, f, y))
        return x, f, y
