"""f_φ for series: from a window to the centre and the log scale of each step of its horizon.

Shapes: K members, B windows, L steps of the past, H of the horizon, d targets, k known inputs, and
P seasons of S steps.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, layer_norm, pad, silu

from cardcp.errors import CardcpError, check_count, check_number
from cardcp.networks.mlp import MemberLinear

MOST_SEASONS = 14  # past seasons whose shapes are blended
SHARED_STEPS, MOST_SHARED = 8, 32  # of up to 32 targets, each sees the others' last 8 steps
STEP_WIDTH = 32
MOST_COMPARED = 100  # past steps on which a window is regressed on its known inputs


class Shape(NamedTuple):
    """The sizes of a window."""

    context: int
    horizon: int
    season: int
    targets: int
    known: int


class SeriesMLP(nn.Module):
    """K residual MLPs, each of which reads every target's past with the same weights.

    A forecast is the sum of a level, a blend of the last seasons' shapes, a share of the last
    value's deviation from those two, and a free term. The window's variogram sets that share, so an
    untrained network is already close to exponential smoothing. A small network for each step then
    adds what the known inputs explain.
    """

    def __init__(
        self, shape: Shape, members: int, *, width: int = 128, depth: int = 2, dropout: float = 0.1
    ) -> None:
        super().__init__()
        context, horizon, season, d, k = self.shape = shape
        self.members = members
        self.dropout = check_number("backbone.dropout", dropout, zero=True, below=1)
        self.seasons = min(MOST_SEASONS, context // season)
        self.shared = min(SHARED_STEPS, context) * (1 < d <= MOST_SHARED)
        inputs = context + 4 + len(lags_of(context)) + 3 * k + d * (self.shared + (d > 1))
        self.entry = MemberLinear(inputs, check_count("backbone.width", width), members)
        layers = 2 * check_count("backbone.depth", depth)
        self.layers = nn.ModuleList(MemberLinear(width, width, members) for _ in range(layers))
        self.head = MemberLinear(width, 2 * horizon + self.seasons, members)
        self.anchor = nn.Parameter(torch.zeros(members, 1, horizon))
        self.by_step = nn.Buffer(_interpolation(shape), persistent=False)
        last = [self.head]
        if k:
            self.step_condition = MemberLinear(width, 2 * STEP_WIDTH, members)
            self.step_entry = MemberLinear(3 * k + 3, STEP_WIDTH, members)
            self.step_middle = MemberLinear(STEP_WIDTH, STEP_WIDTH, members)
            self.step_exit = MemberLinear(STEP_WIDTH + 1, 2, members)
            last += [self.step_condition, self.step_exit]
        with torch.no_grad():
            for layer in last:
                layer.weight.mul_(0.01)
                layer.bias.zero_()

    def forward(self, x: Mapping[str, Tensor]) -> Tensor:
        """Take `Cut.inputs`, with the axes (K, B) or (B,). Return shape (K, B, 2 H d)."""
        context, horizon, season, d, k = self.shape
        given = x["past"].mT  # (…, d, L)
        past, changes = filled(given, season), variogram(given, self.shape, x["grain"])
        seen = (~given.isnan()).float()
        rest = x["level"], x["grain"], seen.mean(-1), seen[..., -horizon:].mean(-1)
        parts = [drawn_in(past), torch.stack(rest, -1), changes / 2]
        known = x["known"]
        spans = known[..., context, :], known[..., context:, :].mean(-2)
        common = [*spans, known[..., context - season : context, :].mean(-2)]
        common += [parts[0][..., -self.shared :].flatten(-2)] if self.shared else []
        parts += [each[..., None, :].expand(*past.shape[:-1], -1) for each in common]
        parts += [torch.eye(d).to(past).expand(*past.shape[:-1], d)] if d > 1 else []

        h = self.entry(self._rows(torch.cat(parts, -1)))
        for first, second in zip(self.layers[::2], self.layers[1::2], strict=True):
            inner = silu(first(layer_norm(h, h.shape[-1:])))
            h = h + second(dropout(inner, self.dropout, self.training))
        h = layer_norm(h, h.shape[-1:])
        free, log_scale, blend = self.head(h).split([horizon, horizon, self.seasons], -1)
        usual = torch.arange(self.seasons).to(h).mul(0.3).softmax(0)
        blend, past = 0.3 * blend + 0.8 * usual, self._rows(past)
        changes = self._rows(changes)
        usual_scale = changes @ self.by_step
        kept = self.anchor + 1 - (2 * (usual_scale - changes[..., -1:])).exp()
        extended = partial(self._extended, blend=blend, kept=kept)
        f = extended(past[..., None])[..., 0] + free * usual_scale.exp().clamp(max=1)
        if k:
            own = self._rows(known[..., None, :, :].expand(*given.shape[:-1], -1, -1), 3)
            change, more = self._explained(h, f, past, own, extended)
            f, log_scale = f + change, log_scale + more
        both = torch.stack([f, log_scale + usual_scale - 0.2], 2)
        return both.unflatten(1, (-1, d)).permute(0, 1, 3, 4, 2).flatten(2)

    def _rows(self, values: Tensor, axes: int = 2) -> Tensor:
        """Make each target of each window a row, (K, B d, …). The targets are on axis -`axes`."""
        return values.expand(self.members, *values.shape[-axes - 1 :]).flatten(1, 2)

    def _extended(self, past: Tensor, blend: Tensor, kept: Tensor) -> Tensor:
        """Continue columns of shape (K, n, L, any) by a blend of their seasons: (K, n, H, any)."""
        _, horizon, season, *_ = self.shape
        seasons = past[:, :, -self.seasons * season :].unflatten(2, (-1, season))
        shape = (blend[:, :, None] @ seasons.flatten(3)).view_as(seasons[:, :, 0])
        shape = shape - shape.mean(2, keepdim=True)
        level = seasons[:, :, -math.ceil(self.seasons / 4) :].mean((2, 3))[:, :, None]
        surprise = past[:, :, -1:] - level - shape[:, :, -1:]
        repeated = shape.repeat(1, 1, math.ceil(horizon / season), 1)[:, :, :horizon]
        return level + repeated + kept[..., None] * surprise

    def _explained(
        self,
        h: Tensor,
        f: Tensor,
        past: Tensor,
        known: Tensor,
        extended: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, ...]:
        """Return a change to f and to the log scale, from how the known inputs differ from usual.

        Each window's own slopes on those inputs, by ridge regression, are a first guess.
        """
        context, horizon, season, *_ = self.shape
        before, ahead = known.split([context, horizon], 2)
        with torch.no_grad():
            unusual = ahead - extended(before)
        lag, every = min(season, context - 1), 1 + context // MOST_COMPARED
        moves, change = (
            each[:, :, lag::every] - each[:, :, : context - lag : every]
            for each in (before, past[..., None])
        )
        slopes = (moves.mT @ change) / (moves.square().sum(2)[..., None] + 1 + moves.shape[2] / 50)
        guess, lead = unusual @ slopes, torch.linspace(-1, 1, horizon).to(f).expand_as(f)
        rest = torch.stack([drawn_in(guess[..., 0]), drawn_in(f.detach()), lead], -1)
        inputs = torch.cat([ahead, unusual, before[:, :, -1:].expand_as(ahead), rest], -1)
        shift, gain = self.step_condition(h)[:, :, None].chunk(2, -1)
        inner = silu(self.step_entry(inputs.flatten(1, 2)).unflatten(1, (-1, horizon)) + shift)
        inner = silu(self.step_middle(inner.flatten(1, 2))).view_as(inner) * (1 + gain)
        outputs = self.step_exit(torch.cat([inner, guess], -1).flatten(1, 2))
        return outputs.unflatten(1, (-1, horizon)).unbind(-1)


class OwnForecasters(nn.Module):
    """Copies of a user's module, with the interface of `SeriesMLP`.

    Each gets a dict of `past`, (B, L, d), whose gaps are filled; `observed`, which is false at
    those; and `known`, (B, L + H, k). It gives (B, H, d), or quantiles on a further last axis.
    """

    def __init__(self, modules: Iterable[nn.Module], shape: Shape) -> None:
        super().__init__()
        self.each, self.shape = nn.ModuleList(modules), shape
        self.members, (context, horizon, _, d, k) = len(self.each), shape
        blank = {"past": torch.zeros(2, context, d), "known": torch.zeros(2, context + horizon, k)}
        try:
            with torch.no_grad():  # which also sizes any lazy layers
                self.eval()(blank | {"grain": torch.zeros(2, d)})
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
            raise CardcpError(
                "A backbone for series takes a dict of past, observed and known, and gives shape "
                f"(B, {horizon}, {d}). But: {error!r}. Correct it, or use backbone=auto."
            ) from error

    def forward(self, x: Mapping[str, Tensor]) -> Tensor:
        _, horizon, season, d, _ = self.shape
        given = {"past": filled(x["past"].mT, season).mT, "observed": ~x["past"].isnan()}
        given["known"] = x["known"]
        outputs = [
            each({name: part[i] if part.ndim == 4 else part for name, part in given.items()})
            for i, each in enumerate(self.each)
        ]
        quantiles = torch.stack(outputs).reshape(self.members, x["past"].shape[-3], horizon, d, -1)
        f = quantiles.median(-1).values
        spread = (quantiles - f[..., None]).abs().mean(-1).detach().clamp(min=1e-3).log()
        noise = variogram(x["past"].mT, self.shape, x["grain"]) @ _interpolation(self.shape).to(f)
        log_scale = spread if quantiles.shape[-1] > 1 else noise.mT.expand_as(f)
        return torch.cat([f.flatten(2), log_scale.flatten(2)], 2)


def drawn_in(values: Tensor) -> Tensor:
    """Shrink large values to about their root. `asinh` takes ten times as long."""
    return values * (1 + values * values / 4).rsqrt().sqrt()


def _seasons(past: Tensor, season: int) -> tuple[Tensor, Tensor]:
    """Split the last axis into seasons, (…, P, S). Return them and their mean shape, (…, 1, S)."""
    seasons = pad(past, (-past.shape[-1] % season, 0), value=math.nan).unflatten(-1, (-1, season))
    return seasons, (seasons - seasons.nanmean(-1, True)).nanmean(-2, True).nan_to_num()


def filled(past: Tensor, season: int) -> Tensor:
    """Fill gaps along the last axis: the nearest earlier season's level, plus the usual shape."""
    seasons, shape = _seasons(past, season)
    seen = ~(levels := (seasons - shape).nanmean(-1)).isnan()
    places = (torch.arange(seen.shape[-1], device=past.device) * seen).cummax(-1).values
    levels = levels.gather(-1, places.maximum(seen.byte().argmax(-1, keepdim=True))).nan_to_num()
    guesses = (levels[..., None] + shape).flatten(-2)[..., -past.shape[-1] :]
    return past.where(~past.isnan(), guesses)


def lags_of(context: int) -> list[int]:
    """Return the variogram's lags: the powers of 3 up to two thirds of the context."""
    return [3**power for power in range(1 + int(math.log(max(1, context / 1.5), 3)))]


def variogram(past: Tensor, shape: Shape, grain: Tensor) -> Tensor:
    """Return the log of the mean absolute change over each of `lags_of`, on the last axis.

    It never falls as the lag grows. With two seasons or more, their shape is subtracted first.
    """
    seasons, usual = _seasons(past, shape.season)
    count = (~past.isnan()).sum(-1, keepdim=True) / shape.season
    rest = (seasons - usual * (count >= 2)[..., None]).flatten(-2)
    lags = lags_of(shape.context)
    changes = [(rest[..., lag:] - rest[..., :-lag]).abs().nanmean(-1) for lag in lags]
    rising = torch.stack(changes, -1).nan_to_num(1).cummax(-1).values
    return (rising + grain[..., None] / 4 + 1e-3).log()


def _interpolation(shape: Shape) -> Tensor:
    """Return the matrix that takes a value for each of `lags_of` to one for each step."""
    count = len(lags_of(shape.context))
    places = (torch.arange(1.0, shape.horizon + 1).log() / math.log(3)).clamp(max=count - 1)
    return (1 - (places - torch.arange(count)[:, None]).abs()).relu()
