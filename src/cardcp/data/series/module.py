"""`data=series`: the earliest values train, the next calibrate, and the latest test."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from cardcp import tables
from cardcp.batch import Batch
from cardcp.data.base import Data, Part
from cardcp.data.columns import names
from cardcp.data.loaders import Epochs, InOrder, Kept
from cardcp.data.rows import table_fingerprint
from cardcp.data.series.layout import Layout
from cardcp.data.series.panel import Panel
from cardcp.data.series.reading import LongTable, Roles, Source
from cardcp.data.series.training import Blocks, WindowEpochs
from cardcp.data.series.windows import WANTED_HORIZONS, Windows, scaled
from cardcp.data.target_keys import checked_bounds, checked_discrete
from cardcp.errors import CardcpError, UnsuitableError, check_count, check_number
from cardcp.folds import Folds
from cardcp.randomness import RowRandom

FEWEST_WINDOWS = 20  # to calibrate on by default, if the series are long enough
MOST_HELD_OUT = 0.2  # of the usual length: the default cap on test, and on calibration
MOST_OUTPUTS, LONGEST_CONTEXT = 20_000, 20_000
MOST_VALIDATED = 2048  # windows × targets that choose f_φ's epoch


@dataclass(kw_only=True, eq=False, repr=False)
class Series(Data):
    """A long table, with a row for each series and time. The keys of a file are as for a table.

    Attributes:
        horizon: The steps to forecast.
        id: The column or columns that name a row's series. None for one series.
        target: The column to forecast, or several.
        known: Covariates whose future is given.
        context: The steps of the past that a forecast reads.
        season: The steps in a cycle.
        test: The last steps, which test: their number, or their share of the usual length.
        calibration: Likewise the steps before those.
        stride: The steps between test origins. By default, a horizon.
    """

    horizon: Any = None
    id: Any = None
    time: Any = "ds"
    target: Any = "y"
    known: Any = ()
    context: Any = None
    season: Any = None
    stride: Any = None
    test: Any = None
    calibration: Any = None
    discrete: Any = None
    bounds: Any = None
    separator: Any = None
    decimal: Any = None
    encoding: Any = None
    header: Any = None
    sheet: Any = None
    dayfirst: Any = None
    missing: Any = None
    applies_itself: ClassVar = ("discrete", "bounds")

    def source(self) -> Source:
        if self.path is None:
            raise CardcpError("data=series needs a file. Set data.path, and data.horizon.")
        return Source(Path(self.path), self._dialect)

    def setup(self, stage: str = "fit") -> None:
        roles = Roles(names(self.id), str(self.time), names(self.target), names(self.known))
        long = self.source().read_training(roles)
        panel = self._panel(long, roles)
        self.test, self.calibration = self._held_out_steps(panel)
        tested = panel.ends - self.test
        trained = tested - self.calibration
        until = trained.clamp(min=0).minimum(panel.lengths)
        if until.max() < self.horizon + 2:
            raise CardcpError(
                f"Too few values are left to train on: at most {int(until.max()):,} steps of a "
                f"series, after {self.calibration:,} to calibrate and {self.test:,} to test. "
                f"{self.horizon + 2:,} are needed. Give longer series, or a shorter horizon."
            )
        has_values = panel.has_values(torch.arange(len(until)), 0 * until, until).any(0)
        for name in (name for name, has in zip(roles.target, has_values, strict=True) if not has):
            raise CardcpError(f"{name} has no value early enough to train on. Leave it out.")
        keys = {key: getattr(self, key) for key in ("context", "season", "discrete")}
        keys |= {"calibrated": self.calibration, "bounds": self._bounds(panel)}
        layout: Any = self.stored_preprocessing or Layout.of_training(
            panel, until, long, roles, **keys
        )
        asked = {"roles": roles, "horizon": self.horizon, "clock": panel.clock} | keys
        for key in ("roles", "horizon", "clock", "context"):  # a stored f_φ fixes these
            if asked[key] not in (None, getattr(layout, key)):
                raise CardcpError(f"The stored f_φ has the {key} {getattr(layout, key)}. Match it.")
        self.preprocessing, self.task, windows = layout, layout.task, Windows.of(panel, layout)
        self.blocks = Blocks.of(windows, trained)
        self.train_rows = self.blocks.rows()
        if len(self.train_rows.y) < 3:
            raise CardcpError("The series are nearly all gaps. Resample them to a longer step.")
        self.groups = self.blocks.of_steps(self.train_rows.x)[:, 0].unique(return_inverse=True)[1]
        self.calibration_rows = windows.between(trained, tested).for_calibration().rows()
        self.test_rows = windows.between(tested, panel.ends, self.stride or self.horizon).rows()
        self.fingerprint = panel_fingerprint(panel)
        self._describe(long, panel, layout)

    def set_aside(self, share: float) -> None:
        raise UnsuitableError("Series validate on blocks of time. Leave out data.validation.")

    @property
    def training_numbers(self) -> float:
        return math.inf

    @property
    def training_values(self) -> int:
        return int(self.blocks.origin_counts.sum()) * len(self.preprocessing.targets)

    def fold_dataloaders(
        self, folds: Folds, batch_size: int, seed: int
    ) -> tuple[Epochs, Iterable[Batch]]:
        held_out = self.blocks.held_out(self.train_rows, folds)
        ids = folds.unseen(max(64, MOST_VALIDATED // len(self.preprocessing.targets)))
        windows, y = self.train_rows.take(ids)
        cut = windows.cut()
        x, y = cut.inputs(cut.scales(windows.layout)), _scaled(windows, y)
        train = WindowEpochs(self.blocks, held_out, batch_size, seed, self.job_ranks)
        return train, Kept([Batch(x, y, ids)])

    def ordered_dataloader(self, part: Part = "train") -> Iterable[Batch]:
        """Return batches whose x is `Windows`, and whose y is scaled by each window's own past."""
        (x, y), size = self.part_rows(part), max(1, 1024 // len(self.preprocessing.targets))
        ids = torch.arange(len(y))
        y = torch.cat([_scaled(x[some], y[some]) for some in ids.split(size)])
        groups = self.groups if part == "train" else None
        return InOrder(Batch(x, y, ids, None, groups), size, self.job_ranks)

    @property
    def _dialect(self) -> tables.Dialect:
        keys = [each.name for each in fields(tables.Dialect) if each.name != "zones"]
        return tables.Dialect(**{key: getattr(self, key) for key in keys})

    def _panel(self, long: LongTable, roles: Roles) -> Panel:
        return Panel.of(long, roles, self.horizon, fit=True, future=None)

    def _held_out_steps(self, panel: Panel) -> tuple[int, int]:
        """Return the number of steps that test, and of those that calibrate."""
        horizon, lengths = self.horizon, panel.lengths.sort().values
        # The usual length is the median, with each series weighted by its length.
        length = int(lengths[(2 * lengths.cumsum(0) >= lengths.sum()).nonzero()[0]])
        is_running = (panel.lengths > panel.ends - horizon) & (panel.lengths > 2 * horizon)
        count = max(1, int(is_running.sum()))
        wanted = math.ceil(WANTED_HORIZONS / count) * horizon

        def steps(given: Any, usual: int) -> int:
            if given is None:
                return max(horizon, usual)
            return max(horizon, round(given * length if given < 1 else given)) if given else 0

        test = steps(self.test, min(wanted, int(MOST_HELD_OUT * length) // horizon * horizon))
        usual = min(max(2 * horizon, wanted), int(MOST_HELD_OUT * (length - test)))
        usual = max(usual, horizon + math.ceil(FEWEST_WINDOWS / count) - 1)
        return test, steps(self.calibration, min(usual, (length - test) // 2))

    def _bounds(self, panel: Panel) -> list[float | None]:
        low, high = checked_bounds(self.bounds) if self.bounds is not None else (None, None)
        too_low = low is not None and (panel.values < low).any()
        if too_low or (high is not None and (panel.values > high).any()):
            raise CardcpError(f"Some values lie beyond data.bounds, {self.bounds}. Correct either.")
        return [low, high]

    def _describe(self, long: LongTable, panel: Panel, layout: Layout) -> None:
        roles, notes = layout.roles, long.reading.notes
        gaps = int(panel.lengths.sum() - (~panel.values.isnan()).any(1).sum())
        calibrating, testing = len(self.calibration_rows.y), len(self.test_rows.y)
        self.understood = [
            (Path(self.path or "Series").name, long.reading.summary),
            (", ".join(roles.id) or "Series", f"{len(panel.keys):,} series, with {gaps:,} gaps"),
            (roles.time, f"a step of {layout.clock}, and a season of {layout.season}"),
            *((name, f"target; {notes[name]}") for name in roles.target),
            *((name, f"known ahead; {notes[name]}") for name in roles.known),
            ("Windows", f"{layout.context:,} steps in, and {layout.horizon:,} out"),
            ("Calibration", f"{self.calibration:,} steps, in {calibrating:,} windows"),
            ("Test", f"the last {self.test:,} steps, in {testing:,} windows"),
        ]

    def _check_keys(self) -> None:
        outputs = check_count("data.horizon", self.horizon) * len(names(self.target))
        for key in ("context", "season", "stride"):
            if getattr(self, key) is not None:
                check_count(f"data.{key}", getattr(self, key))
        if outputs > MOST_OUTPUTS or (self.context or 0) > LONGEST_CONTEXT:
            raise CardcpError(
                f"The horizon times the targets may be at most {MOST_OUTPUTS:,}, and the context "
                f"{LONGEST_CONTEXT:,}. Lower them, or resample to a longer step."
            )
        if self.task not in ("auto", "forecast"):
            raise UnsuitableError("Series are forecast. Leave out data.task.")
        if self.split:
            raise UnsuitableError("Series have one split, by time. Sweep over seed instead.")
        checked_discrete(self.discrete)
        for key in ("test", "calibration"):
            if getattr(self, key) is not None:
                check_number(f"data.{key}", getattr(self, key), zero=True)
        self._check_path()


@dataclass(kw_only=True, eq=False, repr=False)
class SeriesFrame(Series):
    """A long frame that is in memory already."""

    frame: pd.DataFrame

    def source(self) -> Source:
        return Source(self.frame, self._dialect)


def panel_fingerprint(panel: Panel) -> str:
    where = [*panel.keys.tolist(), *panel.first.tolist(), *panel.lengths.tolist()]
    return table_fingerprint(panel.covariates.assign(_=0.0), panel.values, where)


def _scaled(windows: Windows, y: Tensor) -> Tensor:
    uniform = RowRandom(windows.keys, "cells").uniform(y.shape[1])
    return scaled(y, windows.cut().scales(windows.layout), uniform)
