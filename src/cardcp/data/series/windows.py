"""Windows of a panel: the `context` steps before an origin, and the horizon from it on.

A window is held as its series and its origin, and `cut` fetches its values. Its scale and its
inputs use nothing from the origin on, except the known columns.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from cardcp.data.rows import Rows
from cardcp.data.series.clock import in_days
from cardcp.data.series.layout import Layout
from cardcp.data.series.panel import Panel
from cardcp.errors import CardcpError
from cardcp.prediction import Scales

WANTED_HORIZONS = 200  # disjoint horizons over all series, to calibrate and again to test
MANY_ZEROS = 0.1  # a past with this share of zeros, and no negative value, is bounded at 0
FEWEST_WHOLE = 8  # whole values in a past that get it rounded, if no training series was whole
SCALED_LIMIT = 1e4  # a scaled target is clipped at this size
MOST_CALIBRATED = 2000  # windows × targets in a calibration
MOST_NUMBERS = 200_000  # windows × targets × steps in a calibration


class Cut(NamedTuple):
    """The values of some windows, with any leading axes.

    Attributes:
        past: Shape (…, context, d), in the targets' own units, with NaN for a gap.
        known: Shape (…, context + horizon, k).
    """

    past: Tensor
    known: Tensor

    def scales(self, layout: Layout) -> Scales:
        """Centre on the latest values, and scale by the mean absolute deviation of the past.

        The past also decides whether a forecast is rounded, and whether it is bounded at 0.
        """
        past, seen = self.past, ~self.past.isnan()
        count = seen.sum(-2)
        is_recent = count[..., None, :] - seen.cumsum(-2) < min(layout.season, layout.horizon)
        centre = past.where(is_recent, math.nan).nanmean(-2).nan_to_num()
        spread = (past - past.nanmean(-2, keepdim=True)).abs().nanmean(-2).nan_to_num()
        varies = spread > 1e-13 * centre.abs()
        whole = ~(past.frac().abs() > 0).any(-2) & (layout.whole is not None)
        whole &= past.new_tensor(layout.whole or 0).bool() | (varies & (count >= FEWEST_WHOLE))
        scale = spread.where(varies, 0.1 * centre.abs().where(centre != 0, 1) / count.clamp(min=1))
        is_positive = ~past.new_tensor(layout.negative).bool()
        is_positive = is_positive | ((past == 0).sum(-2) >= MANY_ZEROS * count)
        low, high = (math.nan if end is None else end for end in layout.bounds)
        inferred = torch.zeros_like(scale).where(is_positive & ~(past < 0).any(-2), -math.inf)
        return Scales(
            centre,
            scale.maximum(whole.to(scale)),
            inferred if math.isnan(low) else torch.full_like(scale, low),
            torch.full_like(scale, math.inf if math.isnan(high) else high),
            whole,
        )

    def inputs(self, scales: Scales) -> dict[str, Tensor]:
        """Return what a network reads. `grain` is the distance between whole numbers, or 0.

        `level` is 1 at the lower bound, and falls to 0 far from it. The level itself is no input:
        a network would learn that a series returns to where it was in training.
        """
        past = (self.past - scales.centre[..., None, :]) / scales.scale[..., None, :]
        return {
            "past": past.float(),
            "known": self.known,
            "level": 1 / (1 + (scales.centre - scales.low) / scales.scale).float(),
            "grain": (scales.whole / scales.scale).float(),
        }


def scaled(y: Tensor, scales: Scales, uniform: Tensor) -> Tensor:
    """Return scaled targets, (…, H d). Whole numbers first get noise of ±0.5 from `uniform`."""
    cells = (uniform - 0.5) * scales.tiled(scales.whole, y)
    y = (y + cells - scales.tiled(scales.centre, y)) / scales.tiled(scales.scale, y)
    return y.clamp(-SCALED_LIMIT, SCALED_LIMIT).float()


@dataclass(frozen=True)
class Windows:
    """Windows of one panel. Indexing it, like a tensor's first axis, gives a subset.

    Attributes:
        known: The inputs at each of the panel's places, shape (T, k).
        series: The number in the panel of each window's series.
        origins: The first step of each window's horizon, counted from its series' start.
    """

    panel: Panel
    layout: Layout
    known: Tensor
    series: Tensor
    origins: Tensor

    @classmethod
    def of(cls, panel: Panel, layout: Layout) -> Self:
        """Return the window at the end of each series, in the order of their first rows."""
        series = torch.arange(len(panel.keys))
        return cls(panel, layout, layout.known(panel), series, panel.lengths).in_order()

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, rows: Any) -> Self:
        return self.at(self.series[rows], self.origins[rows])

    def at(self, series: Tensor, origins: Tensor) -> Self:
        return replace(self, series=series, origins=origins)

    def between(self, start: Tensor, stop: Tensor, stride: int = 1) -> Self:
        """Return the `usable` windows whose horizons lie from `start` to `stop`, oldest first.

        Both give a step of each series, shape (S,). The last horizon ends at `stop`.
        """
        last = stop - self.layout.horizon
        counts = ((last - start.clamp(min=1)) // stride + 1).clamp(min=0)
        series = torch.repeat_interleave(counts)
        back = torch.arange(len(series)) - (counts.cumsum(0) - counts)[series]
        order = back.argsort(descending=True, stable=True)
        return self.at(series[order], (last[series] - stride * back)[order]).usable()

    def usable(self) -> Self:
        """Keep the windows that have a past for every target, and a value in their horizon."""
        stop = self.origins + self.layout.horizon
        future = self.panel.has_values(self.series, self.origins, stop)
        return self[self._has_past.all(1) & future.any(1)]

    def for_calibration(self) -> Self:
        """Keep a fixed random sample, in order, to bound the cost of drawing each one's paths."""
        target = self.layout.target
        most = min(MOST_CALIBRATED // len(target.names), MOST_NUMBERS // target.outputs)
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        return self[order[: max(100, most)].sort().values]

    def latest(self, stop: Tensor) -> Self:
        """Return the windows that calibrate: the latest before `stop` that did not train."""
        return self.between(self._recent_start(stop, 2), stop).for_calibration()

    def arrived(self, stop: Tensor) -> Self:
        """Return the recent windows before `stop` that update an online calibration.

        The origins are fixed steps of the clock, about four to a horizon, so they do not depend on
        where one update ends and the next begins.
        """
        stride, start = max(1, self.layout.horizon // 4), self._recent_start(stop, 4)
        start = start.clamp(min=self.layout.context // 2)  # skip origins with too short a past
        return self.between(start, stop - (stop + self.panel.first) % stride, stride)

    def checked(self) -> Self:
        """Return these windows, or refuse one that lacks a past or a known column's future."""
        panel, layout = self.panel, self.layout
        for row, j in (~self._has_past).nonzero()[:1].tolist():
            series, origin = int(self.series[row]), int(self.origins[row])
            raise CardcpError(
                f"There is nothing to forecast {panel.name(series)} from: {layout.roles.target[j]} "
                f"has no value in the {layout.context} steps before {panel.time(series, origin)}. "
                "Leave that series out."
            )
        places = self._places().flatten()
        blank = torch.tensor(panel.covariates.iloc[places.numpy()].isna().to_numpy(bool))
        is_level = [None in getattr(column, "levels", ()) for column in layout.covariates]
        lacking = blank & ~(panel.given[places, None] & torch.tensor(is_level, dtype=torch.bool))
        for place, column in lacking.nonzero()[:1].tolist():
            row, step = divmod(place, layout.horizon)
            series, name = int(self.series[row]), panel.covariates.columns[column]
            raise CardcpError(
                f"{name} is missing for {panel.name(series)} at "
                f"{panel.time(series, int(self.origins[row]) + step)}. Give it for each of the "
                f"next {layout.horizon} steps: as future= in Python, or in rows with no target."
            )
        return self

    def cut(self) -> Cut:
        """Fetch the values. Before its series starts, a past is NaN and known inputs repeat."""
        context, places = self.layout.context, self._places(-self.layout.context)
        is_early = torch.arange(context) < context - self.origins[..., None]
        past = _rows(self.panel.values, places[..., :context])
        return Cut(past.masked_fill_(is_early[..., None], math.nan), _rows(self.known, places))

    def targets(self) -> Tensor:
        """Return the horizons' values, step after step, shape (…, H d)."""
        return _rows(self.panel.values, self._places()).flatten(-2)

    def rows(self) -> Rows:
        return Rows(self, self.targets())

    @property
    def series_keys(self) -> Tensor:
        return self.panel.keys[self.series]

    @property
    def indices(self) -> Tensor:
        """Each origin's time, as a count of the clock's steps."""
        return self.panel.first[self.series] + self.origins

    @property
    def keys(self) -> Tensor:
        """A hash of each window, by which `Rows` knows it again."""
        return self.series_keys * (2 * self.indices + 1)

    @property
    def periods(self) -> Tensor:
        """Each origin's time, with dates in days. With no shared clock, 0 is its series' end."""
        if not self.panel.shares_clock:
            return (self.origins - self.panel.ends[self.series]).double()
        return torch.tensor(in_days(self.panel.times[self._places()[:, 0].numpy()]))

    def steps(self, names: pd.DataFrame) -> pd.DataFrame:
        """Return a row for each step of each horizon: its series' row of `names`, and its time."""
        frame = names.iloc[self.series.repeat_interleave(self.layout.horizon).numpy()]
        times = self.panel.clock.shown(self.panel.times[self._places().flatten().numpy()])
        return frame.reset_index(drop=True).assign(**{self.layout.roles.time: times})

    def in_order(self) -> Self:
        """Sort by the series' first rows in the table."""
        return self[self.panel.names.index.to_numpy()[self.series.numpy()].argsort(stable=True)]

    def label(self, row: int) -> str:
        series = int(self.series[row])
        name = ", ".join(self.panel.names.iloc[series])
        return f"{name} from {self.panel.time(series, int(self.origins[row]))}".strip()

    def _recent_start(self, stop: Tensor, horizons: int) -> Tensor:
        """Return the step `horizons` before `stop`, or more for few series, but after training."""
        span = max(horizons, math.ceil(WANTED_HORIZONS / len(stop))) * self.layout.horizon
        return self.layout.unseen_from(self.panel, calibration=False).maximum(stop - span)

    @property
    def _has_past(self) -> Tensor:
        start = self.origins - self.layout.context
        return self.panel.has_values(self.series, start, self.origins)

    def _places(self, start: int = 0) -> Tensor:
        """Return the places from `start` steps after each origin to the horizon's end."""
        steps = self.origins[..., None] + torch.arange(start, self.layout.horizon)
        return self.panel.starts[self.series, None] + steps.clamp(min=0)


def _rows(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.flatten()).unflatten(0, places.shape)
