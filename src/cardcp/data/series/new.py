"""Series that a trained model reads from `input=`. No horizon that it trained on is scored."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cardcp import tables
from cardcp.data.new_rows import Chunk, NewRows
from cardcp.data.series.module import panel_fingerprint
from cardcp.data.series.reading import Source
from cardcp.data.series.windows import Windows
from cardcp.errors import CardcpError, check_number

CHUNK = 1024  # series at once


@dataclass(kw_only=True, eq=False, repr=False)
class NewSeries(NewRows):
    """Labelled series for a trained model.

    If `test` is None, the horizons that neither training nor calibration saw are tested. Otherwise
    `test` gives the last steps to test on, and the windows just before them calibrate.
    """

    def setup(self, stage: str = "fit") -> None:
        layout: Any = self.preprocessing
        windows = _read(Path(str(self.path)), layout, self.dialect)
        panel, horizon = windows.panel, layout.horizon
        start = layout.unseen_from(panel, calibration=self.test is None)
        tested = start
        if self.test is not None:
            steps = self.test * (int((panel.ends - start).max()) if self.test < 1 else 1)
            tested = panel.ends - (max(horizon, math.ceil(steps)) if self.test else 0)
        calibrating = windows.arrived(tested) if self.ordered else windows.latest(tested)
        self.train_rows = windows[:0].rows()
        self.calibration_rows = calibrating[: 0 if self.test is None else None].rows()
        self.test_rows = windows.between(tested.maximum(start), panel.ends, horizon).rows()
        if not len((self.test_rows if self.test is None else self.calibration_rows).y):
            raise CardcpError(
                f"{self.path} has no {horizon} steps of a series that are new to the model. Give "
                "newer values, after the past that they follow."
            )
        parts = self.train_rows, self.calibration_rows, self.test_rows
        self.parts = [np.arange(len(rows.y)) for rows in parts]
        self.fingerprint, self.task, self.learns = panel_fingerprint(panel), layout.task, False

    def _check_keys(self) -> None:
        check_number("data.test", self.test or 0, zero=True)

    @staticmethod
    def unlabelled(*arguments: Any) -> Iterator[Chunk]:
        """Yield the window at each series' end, beside the id and the time of each of its steps."""
        path, layout, dialect, keep, *_ = arguments
        if keep:
            raise CardcpError("A forecast has its series and its time. Leave out keep=.")
        windows = _read(path, layout, dialect).checked()
        for start in range(0, len(windows), CHUNK):
            some = windows[start : start + CHUNK]
            kept = some.steps(windows.panel.names)
            yield some, kept, kept


def _read(path: Path, layout: Any, dialect: Mapping[str, Any]) -> Windows:
    return Windows.of(layout.panel(Source(path, tables.Dialect(**dialect))), layout)
