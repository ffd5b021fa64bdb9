"""What the LightningModules share: the optimiser, weight averaging and the choice of epoch.

Shapes: K members of an ensemble, B rows of a batch, n rows in all.
"""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from cardcp.batch import Batch
from cardcp.errors import DivergenceError
from cardcp.folds import Folds
from cardcp.randomness import derive_seed
from cardcp.training.recipe import Optimization
from cardcp.training.soap import SHORT, Soap

Network = TypeVar("Network", bound=nn.Module)


class Stage(LightningModule, ABC, Generic[Network]):
    """Trains `network`, and at the end leaves in it the averaged weights that validated best.

    It logs `<stage>/loss` and `<stage>/validation_loss`, and for callbacks also `validation_loss`.
    All its state is in parameters and buffers, so a resumed stage ends exactly as an unbroken one.
    It averages the weights itself, since Lightning's `EMAWeightAveraging` has no warm-up, and a
    short stage would be averaged with its random start.

    Attributes:
        stage: The prefix of its metrics.
        folds: The ids that each member holds out. None under a user's Trainer, whose loaders
            already separate the training rows from the validation rows.
        average: The moving average of the weights, which is what validates.
    """

    stage = "prior"
    key: ClassVar[str] = "model.prior"  # where its settings are, for messages
    folds: Folds | None = None

    def __init__(self, network: Network, seed: int | None, optimization: Optimization) -> None:
        super().__init__()
        optimization.check(self.key)
        self.network, self.optimization = network, optimization
        self.seed = torch.initial_seed() if seed is None else seed
        self.average = copy.deepcopy(network).requires_grad_(False)
        self.best = copy.deepcopy(self.average)
        self.best_loss = nn.Buffer(torch.tensor(math.inf))
        self.best_epoch = nn.Buffer(torch.tensor(0))

    @abstractmethod
    def training_loss(self, batch: Batch, weights: Tensor | None) -> Tensor:
        """Return the loss of `self.network`, drawing any noise from `self.generator`.

        Args:
            weights: Multiply each member's loss on each row. They broadcast to (K, B).
        """

    @abstractmethod
    def validation_outputs(
        self, network: Network, batch: Batch, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return what `validation_loss` needs of a batch, shape (K, B, ...), and its y."""

    def validation_loss(self, outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        """Return the loss on all the held-out rows. By default the outputs are losses."""
        return outputs[folds.held_out].mean()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings = self.optimization
        named = [pair for pair in self.network.named_parameters() if pair[1].requires_grad]
        decayed = {name for name, value in named if name.endswith("weight") and value.ndim > 1}
        groups: list[dict[str, Any]] = [
            {"params": [value for name, value in named if name in decayed]},
            {"params": [value for name, value in named if name not in decayed], "weight_decay": 0},
        ]
        optimizer = (Soap if settings.optimizer == "soap" else torch.optim.AdamW)(
            groups,
            lr=settings.lr,
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            amsgrad=settings.amsgrad,
            fused=self.trainer.precision != "16-mixed",  # fused steps would clip scaled gradients
        )
        if self.device.type == "cpu":  # or every step asks the driver for GPUs, which takes 0.4 ms
            vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None
        steps = self.trainer.estimated_stepping_batches
        if isinstance(optimizer, Soap):
            optimizer.bounded = steps < SHORT
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: settings.lr_factor(step, steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def setup(self, stage: str) -> None:
        self._home = next(self.network.parameters(), self.best_loss).device

    def teardown(self, stage: str) -> None:
        """Lightning leaves a module on the CPU, which would split a `Card` that was on a GPU."""
        self.to(self._home)

    def on_fit_start(self) -> None:
        if self.trainer.ckpt_path is None:
            self.average.load_state_dict(self.network.state_dict())
            self.best_loss.fill_(math.inf)
        pairs = zip(self.network.parameters(), self.average.parameters(), strict=True)
        learned = [pair for pair in pairs if pair[0].requires_grad]
        self._weights, self._averages = [w for w, _ in learned], [a for _, a in learned]
        self._buffer_pairs = list(zip(self.average.buffers(), self.network.buffers(), strict=True))
        self._validated = False
        if self.folds is not None:
            self.folds = Folds(self.folds.held_out.to(self.device))

    def epoch_seed(self) -> int:
        return derive_seed(self.seed, self.key, self.current_epoch, self.global_rank)

    def on_train_epoch_start(self) -> None:
        self.generator = torch.Generator(self.device).manual_seed(self.epoch_seed())
        self._losses: list[Tensor] = []

    def training_step(self, batch: Any) -> Tensor:
        batch = Batch.of(batch)
        weights = batch.weight
        if self.folds is not None and batch.id is not None:
            trains = (~self.folds.held_out[:, batch.id]).float()
            trains = trains / trains.mean().clamp(min=1e-6)
            weights = trains if weights is None else trains * weights
        loss = self.training_loss(batch, weights)
        self._losses.append(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.optimization.clip:
            nn.utils.clip_grad_norm_(self._weights, self.optimization.clip, foreach=True)

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        decay = min(self.optimization.ema, self.global_step / (self.global_step + 9))
        torch._foreach_lerp_(self._averages, self._weights, 1 - decay)  # type: ignore[arg-type]
        for average, current in self._buffer_pairs:
            average.copy_(current)
        self._validated = False

    def on_train_epoch_end(self) -> None:
        loss = self._mean_over_ranks(torch.stack(self._losses).mean())
        every = self.trainer.check_val_every_n_epoch or 1
        if self.ending or not (self.current_epoch + 1) % every:
            self.log(f"{self.stage}/loss", loss, prog_bar=True)
            self.log(f"{self.stage}/epoch", self.current_epoch + 1.0)

    def on_validation_epoch_start(self) -> None:
        # The same noise each time, so that epochs differ by their weights alone.
        self._noise = torch.Generator(self.device).manual_seed(derive_seed(self.seed, "validation"))
        self._parts: list[tuple[Tensor, Tensor, Tensor, Tensor | None]] = []

    def validation_step(self, batch: Any) -> None:
        """With `folds`, the sanity check scores the untrained weights, so epoch 0 can be chosen."""
        if self.trainer.sanity_checking and (self.global_step or self.folds is None):
            return
        batch = Batch.of(batch)
        network = self.average if self.trainer.state.fn == "fit" else self.network
        outputs, y = self.validation_outputs(network, batch, self._noise)
        held_out = self.held_out(batch, *outputs.shape[:2])
        self._parts.append((outputs.float().cpu(), y.cpu(), held_out.cpu(), batch.weight))

    def on_validation_epoch_end(self) -> None:
        totals = torch.zeros(2, dtype=torch.float64)
        if self._parts:
            outputs, y, held_out, weights = zip(*self._parts, strict=True)
            weight = None if weights[0] is None else torch.cat(weights).cpu()
            folds = Folds(torch.cat(held_out, 1), weight)
            if len(rows := folds.unseen(folds.held_out.shape[1])):
                taken = torch.cat(outputs, 1)[:, rows], torch.cat(y)[rows], folds[rows]
                totals += len(rows) * totals.new_tensor([self.validation_loss(*taken), 1])
        total, rows = self.trainer.strategy.reduce(totals.to(self.device), reduce_op="sum")
        if not rows:
            return
        loss, patience = self._finite(total / rows), self.optimization.patience
        self.log(f"{self.stage}/validation_loss", loss, prog_bar=True)
        self.log("validation_loss", loss, logger=False)
        if self.trainer.state.fn != "fit":
            return
        epoch, self._validated = 0 if self.trainer.sanity_checking else self.current_epoch + 1, True
        if loss < self.best_loss + self.optimization.tolerance:
            self.best.load_state_dict(self.average.state_dict())
            self.best_loss.clamp_(max=loss)
            self.best_epoch.fill_(epoch)
        elif patience and epoch - self.best_epoch >= patience:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        """Keep the last weights if no validation ran after them."""
        if not self._validated:
            self._mean_over_ranks(torch.stack([weight.sum() for weight in self._averages]).sum())
            self.best.load_state_dict(self.average.state_dict())
        self.network.load_state_dict(self.best.state_dict())

    def held_out(self, batch: Batch, members: int, rows: int) -> Tensor:
        """Return which members hold out each row of a validation batch, shape (K, B)."""
        if self.folds is None:
            return torch.ones(members, rows, dtype=torch.bool, device=self.device)
        return self.folds.held_out[:, batch.id]

    @property
    def ending(self) -> bool:
        """Whether the epoch now ending is the last."""
        trainer = self.trainer
        out_of_epochs = self.current_epoch + 1 == trainer.max_epochs
        return trainer.should_stop or out_of_epochs or self.global_step == trainer.max_steps

    def _mean_over_ranks(self, loss: Tensor) -> float:
        """Average before checking for divergence, so that all ranks raise together."""
        return self._finite(self.trainer.strategy.reduce(loss.float().to(self.device)))

    def _finite(self, loss: Tensor) -> float:
        if not loss.isfinite():
            raise DivergenceError(
                f"Training diverged: the loss turned NaN or infinite in epoch "
                f"{self.current_epoch + 1}. Lower {self.key}.lr, which is {self.optimization.lr:g}."
            )
        return loss.float().item()


def weighted_mean(losses: Tensor, weights: Tensor | None) -> Tensor:
    return (losses if weights is None else weights * losses).mean()
