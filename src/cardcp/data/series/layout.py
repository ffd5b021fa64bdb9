"""The `Preprocessing` of series: what is fitted to the training steps and saved with the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cardcp import tables
from cardcp.data.columns import KINDS, Column, fit_column
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.series.clock import CYCLES, Clock, calendar, in_days
from cardcp.data.series.panel import Panel
from cardcp.data.series.reading import LongTable, Roles, Source
from cardcp.data.target_columns import TargetColumn
from cardcp.errors import CardcpError
from cardcp.networks.series import Shape
from cardcp.targets.forecast import Forecast

LONGEST_SEASON = 400  # steps, if the season must be found from the values
SEASON_SERIES, SEASON_STEPS = 200, 2000  # at most so many are searched for a season
COVARIATE_LIMIT = 10.0  # an encoded covariate is clipped at this many standard deviations
NEVER = -(2**62)  # the end of training, for a series that did not train


@dataclass(frozen=True, kw_only=True)
class Layout(Preprocessing):
    """How a table of series becomes windows. It holds none of the series' values.

    Attributes:
        roles: The names of the id, time, target and known columns.
        column_kinds: The kind that each of those columns was read as.
        season: The steps in a cycle, or 1.
        naive_season: The season if repeating it beats repeating the last value, and else 1.
        cycles: The lengths, in days, of the calendar's cycles that are inputs.
        covariates: The encoders of the known columns.
        whole: For each target, whether some training series is of whole numbers. None if
            forecasts are never rounded.
        negative: For each target, whether it has a negative training value.
        bounds: The lower and upper bound that the user declared.
        trained_until: For a hash of each series' name, the first step that training did not see.
        calibrated: The number of steps after training that the first calibration saw.
    """

    roles: Roles
    column_kinds: dict[str, str]
    clock: Clock
    horizon: int
    context: int
    season: int
    naive_season: int
    cycles: list[float]
    covariates: list[Column]
    whole: list[bool] | None
    negative: list[bool]
    bounds: list[float | None] = field(default_factory=lambda: [None, None])
    trained_until: dict[str, int]
    calibrated: int

    @classmethod
    def of_training(
        cls, panel: Panel, until: Tensor, long: LongTable, roles: Roles, **keys: Any
    ) -> Self:
        """Fit to each series' steps before `until`.

        Args:
            keys: `calibrated` and `bounds`, and `context`, `season` and `discrete` or None.
        """
        spans = torch.stack([panel.starts, panel.starts + until], 1).tolist()
        series = [panel.values[start:stop] for start, stop in spans if stop > start]
        clock, longest, discrete = panel.clock, int(until.max()), keys.pop("discrete")
        season = keys.pop("season") or (clock.season if clock.dated else _season(series))
        context = keys.pop("context") or min(_context(panel.horizon, season), longest)
        season = season if season <= context else 1
        rows = np.concatenate([np.arange(start, stop) for start, stop in spans])
        given = panel.covariates.iloc[rows[panel.given.numpy()[rows]]]
        nothing = torch.zeros(len(given), 1).double()
        has = torch.stack([~values.isnan().all(0) for values in series])
        whole = torch.stack([~(values % 1 > 0).any(0) for values in series])
        if discrete is True and not whole.all():
            raise CardcpError(
                "data.discrete=true needs whole numbers. Round them, or leave it out."
            )
        ends = zip(panel.keys.tolist(), (panel.first + until).tolist(), strict=True)
        return cls(
            [],
            [TargetColumn(name) for name in roles.target],
            source=asdict(long.reading.dialect),
            kind="forecast",
            roles=roles,
            column_kinds={name: long.reading.kinds[name] for name in roles.names},
            clock=clock,
            horizon=panel.horizon,
            context=context,
            season=season,
            naive_season=_naive_season(series, season, panel.horizon),
            cycles=[c for c in CYCLES if clock.dated and 2 <= c / clock.days <= longest / 2],
            covariates=[fit_column(str(n), values, nothing, True) for n, values in given.items()],
            whole=None if discrete is False else (whole & has).any(0).tolist(),
            negative=(panel.values[rows] < 0).any(0).tolist(),
            trained_until={f"{key:x}": end for key, end in ends},
            **keys,
        )

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        own = {"roles": Roles(**stored["roles"]), "clock": Clock(**stored["clock"])}
        own["covariates"] = [KINDS[column["kind"]](**column) for column in stored["covariates"]]
        return super().restored({**stored, **own})

    @cached_property
    def target(self) -> Forecast:
        return Forecast(self.roles.target, self.horizon)

    @property
    def form(self) -> str:
        return "series"

    @property
    def outputs(self) -> int:
        return self.target.outputs

    @property
    def kinds(self) -> dict[str, Any]:
        return self.column_kinds

    @property
    def shape(self) -> Shape:
        known = 2 * (len(self.cycles) + (CYCLES[1] in self.cycles))
        known += sum(column.width for column in self.covariates)
        return Shape(self.context, self.horizon, self.season, len(self.targets), known)

    def time_kind(self, name: str) -> str:
        return "date" if self.clock.dated else "number"

    def panel(self, history: Source, future: Source | None = None) -> Panel:
        """Read new rows as the training rows were read."""
        trained, kinds = tables.Dialect(**self.source), self.kinds
        long = history.read_new(self.roles, kinds, trained, self.clock)
        ahead = {name: kind for name, kind in kinds.items() if name not in self.roles.target}
        later = future.read_new(self.roles, ahead, trained, self.clock) if future else None
        return Panel.of(long, self.roles, self.horizon, fit=False, future=later)

    def known(self, panel: Panel) -> Tensor:
        """Return the calendar's and the covariates' inputs at each place, shape (T, k)."""
        raw = [torch.from_numpy(c.parse(panel.covariates[c.name])) for c in self.covariates]
        return self.encode_known(torch.tensor(in_days(panel.times)), raw)

    def encode_known(self, days: Tensor, raw: Sequence[Tensor]) -> Tensor:
        """Return the known inputs, (T, k), from times in days and raw covariates, each (T,)."""
        own = (column.encode(values) for column, values in zip(self.covariates, raw, strict=True))
        parts = [each.float().clamp(-COVARIATE_LIMIT, COVARIATE_LIMIT) for each in own]
        return torch.cat([calendar(days, self.cycles), *parts], 1)

    def unseen_from(self, panel: Panel, calibration: bool) -> Tensor:
        """Return each series' first step after training, or after `calibration` too: (S,)."""
        until = [self.trained_until.get(f"{key:x}", NEVER) for key in panel.keys.tolist()]
        return (torch.tensor(until) + calibration * self.calibrated - panel.first).clamp(min=0)


def _context(horizon: int, season: int) -> int:
    """Return the default context: eight seasons, to span a week of hours, or three long ones."""
    return max(32, 4 * horizon, season * (8 if season <= 48 else 3))


def _changes(series: Sequence[Tensor], lags: Sequence[int]) -> Tensor:
    """Return the log of the mean absolute change over each lag, for a sample of the series.

    The result has a row for each lag, and a column for each target of each sampled series.
    """
    some = [values[-SEASON_STEPS:] for values in series[:: math.ceil(len(series) / SEASON_SERIES)]]
    y = torch.nn.utils.rnn.pad_sequence(some, padding_value=math.nan).flatten(1)
    changes = torch.stack([(y[lag:] - y[:-lag]).abs().nanmean(0) for lag in lags])
    changes[2 * torch.tensor(lags)[:, None] > (~y.isnan()).sum(0)] = math.nan  # too few pairs
    return changes.maximum(1e-3 * changes.nanmean(0)).log().nan_to_num(math.nan, math.nan, math.nan)


def _season(series: Sequence[Tensor]) -> int:
    """Return the least lag over which values change far less than over a shorter one, or 1."""
    usual = min(SEASON_STEPS, int(np.median([len(values) for values in series])))
    changes = _changes(series, range(1, max(1, min(LONGEST_SEASON, usual // 3)) + 1))
    pooled = (changes - changes.nanmean(0)).nanmean(1, keepdim=True)
    dips, shared = (
        (each.nan_to_num(-math.inf).cummax(0).values - each).nanmean(1).nan_to_num()
        for each in (changes, pooled)
    )
    strength = max(dips.max(), shared.max() * math.sqrt(min(25, changes.shape[1])))
    if strength < 4 / math.sqrt(usual):  # noise alone gives dips of this size
        return 1
    near = int((dips >= 0.7 * dips.max()).nonzero()[0]) + 1  # the deepest may be at a multiple
    lags = torch.arange(near, min(len(dips), near * 3 // 2) + 1)
    multiples = lags[:, None] * torch.arange(1, min(4, len(dips) // int(lags[-1])) + 1)
    return int(lags[dips[multiples - 1].sum(1).argmax()])


def _naive_season(series: Sequence[Tensor], season: int, horizon: int) -> int:
    """Return `season` if repeating the last season beats repeating the last value, else 1."""
    steps = np.unique(np.linspace(1, horizon, 24).round().astype(int))
    last, seasonal = (
        _changes(series, (-(-steps // lag) * lag).tolist()).exp().nanmean(0) for lag in (1, season)
    )
    return season if (seasonal / last).log().nanmean() < 0 else 1
