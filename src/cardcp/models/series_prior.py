"""f_φ for series. Its folds hold out blocks of time, whose residuals the diffusion learns."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cardcp.batch import moved
from cardcp.data.series.layout import Layout
from cardcp.data.series.windows import Cut, Windows
from cardcp.errors import CardcpError, UnsuitableError
from cardcp.folds import Folds
from cardcp.models.base import Backbone, MakeTrainer
from cardcp.models.prior import Conditions, OutOfFold, Prior, member_folds
from cardcp.networks.series import filled, lags_of, variogram
from cardcp.prediction import PathPrediction
from cardcp.training.recipe import PriorRecipe

LATEST = 8  # how many of the latest steps' changes a denoiser reads
PATIENCE = 8  # epochs


class SeriesPrior(Prior):
    """A denoiser's x is, for each target, f_φ's log scale at each step and a summary of the past.

    Args:
        shows: The denoiser's `image_input`. Unless it is `paths`, horizons with gaps are dropped.
    """

    def __init__(
        self, layout: Layout, backbone: Backbone, seed: int, recipe: PriorRecipe, shows: str
    ) -> None:
        if recipe.loss is not None:
            raise UnsuitableError("model.prior.loss is not for series. Leave it out.")
        per_target = layout.horizon + len(lags_of(layout.context)) + 2 * LATEST + 4
        inputs = len(layout.targets) * per_target
        super().__init__(layout.target, backbone(layout.shape, recipe.members), inputs, seed)
        self.layout, self.shows = layout, shows
        self.recipe = replace(recipe, members=self.network.members, patience=PATIENCE)

    @property
    def frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.network.parameters())

    def fit(self, data: Any, make_trainer: MakeTrainer) -> None:
        if not self.frozen:
            folds = self.folds(data)
            loaders = data.fold_dataloaders(folds, self.recipe.batch_size, int(self.seed))
            self._train(self.network, loaders, folds, data, make_trainer)

    def folds(self, data: Any) -> Folds:
        every = torch.ones(1, data.training_size, dtype=torch.bool)
        return Folds(every) if self.frozen else super().folds(data)

    @torch.no_grad()
    def out_of_fold(self, data: Any) -> OutOfFold:
        folds = self.folds(data)
        held_out = data.blocks.held_out(data.train_rows, folds)

        def read(windows: Windows) -> Tensor:
            own = Folds(held_out[:, data.blocks.of_steps(windows)[:, 0]].to(data.job_device))
            return torch.cat(self(self.encode(windows), own)[:2], 1).cpu()

        self.to(data.job_device).eval()
        rows = data.feature_cache.rows(data.ordered_dataloader(), read)
        self.cpu()
        is_kept = folds.held_out.any(0) & (~rows.y.isnan().any(1) | (self.shows == "paths"))
        if is_kept.sum() < 3:
            raise CardcpError("Too few horizons are left for the diffusion. Give longer series.")
        rows = rows.take(is_kept.nonzero()[:, 0])
        groups = rows.group.unique(return_inverse=True)[1]
        return OutOfFold(rows._replace(group=groups), Folds(folds.held_out[:, is_kept]))

    def denoiser_folds(self, given: OutOfFold, members: int, seed: int) -> Folds:
        return member_folds(given.rows.group, members, 0.15, seed)

    def encode(self, x: Any) -> dict[str, Tensor]:
        cut = self._cut(x)
        return moved(cut.inputs(cut.scales(self.layout)), self.seed.device)

    def forward(self, x: Mapping[str, Tensor], folds: Folds | None = None) -> Conditions:
        """With `folds`, each window is read by the members that held it out."""
        outputs, layout = self.network(x).float(), self.layout
        f, log_scale = (folds.average(outputs) if folds else outputs.mean(0)).chunk(2, 1)
        given, season = x["past"].mT, layout.season
        past = filled(given, season)
        sizes = variogram(given, layout.shape, x["grain"])
        steps = (-1 - torch.arange(LATEST)) % layout.context
        latest = [
            (past - past.roll(lag, -1))[..., steps] / sizes[..., :1].exp() for lag in (1, season)
        ]
        rest = x["level"], x["grain"], given.isnan().float().mean(-1), past.mean(-1).asinh()
        by_target = log_scale.clamp(-9, 9).unflatten(1, (layout.horizon, -1)).mT
        parts = by_target, sizes / 2, torch.cat(latest, -1).asinh(), torch.stack(rest, -1)
        return Conditions(f, torch.cat(parts, -1).flatten(1), f)

    @torch.no_grad()
    def predict(
        self, x: Any, keys: Callable[[Tensor], Tensor]
    ) -> tuple[PathPrediction, Conditions]:
        scales = (cut := self._cut(x)).scales(self.layout)
        given = self(moved(cut.inputs(scales), self.seed.device))
        f, horizon = given.f.cpu().double(), self.layout.horizon
        by_target = given.x.unflatten(1, (len(self.layout.targets), -1))
        log_scale = by_target[..., :horizon].mT.flatten(1)
        mean = scales.bounded(scales.decoded(f))
        sd = (torch.pi / 2) ** 0.5 * log_scale.cpu().exp() * scales.tiled(scales.scale, f)
        naive, naive_sd = seasonal_naive(cut.past, self.layout.naive_season, horizon)
        own = {"prior_sd": sd, "naive": naive, "naive_sd": naive_sd}
        if isinstance(x, Windows):
            own |= {"series": x.series_keys, "origins": x.indices, "periods": x.periods}
        keyed = keys(torch.cat([cut.past.flatten(1), scales.scale], 1))
        return PathPrediction(mean, keyed, prior_mean=mean, scales=scales, **own), given

    def _cut(self, x: Any) -> Cut:
        """Take `Windows`, or a dict of `past` and, if there are any such inputs, `known`."""
        if isinstance(x, Windows):
            return x.cut()
        context, horizon, _, d, k = self.layout.shape
        past = x.get("past") if isinstance(x, Mapping) else x
        known = x.get("known") if isinstance(x, Mapping) else None
        if isinstance(past, Tensor) and past.shape[1:] == (context, d):
            known = torch.zeros(past.shape[0], context + horizon, 0) if known is None else known
            if known.shape[1:] == (context + horizon, k):
                return Cut(past.cpu().double(), known.cpu().float())
        raise CardcpError(
            f"x must be a dict of past, shape (n, {context}, {d}), and known, shape "
            f"(n, {context + horizon}, {k}). To forecast from a frame, use CARDForecaster."
        )


def seasonal_naive(past: Tensor, season: int, horizon: int) -> tuple[Tensor, Tensor]:
    """Return the last season repeated, and its sd as a seasonal random walk's: each (n, H d)."""
    steps = torch.arange(horizon)
    point = filled(past.mT, season).mT[:, steps % season - season]
    variance = (past[:, season:] - past[:, :-season]).square().nanmean(1, keepdim=True).nan_to_num()
    return point.flatten(1), (variance * (1 + steps // season)[:, None]).sqrt().flatten(1)
