"""The base of every table: it splits the rows three ways, and fits their preprocessing."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from cardcp import tables
from cardcp.data.base import Data
from cardcp.data.columns import as_numbers, names
from cardcp.data.given import Given
from cardcp.data.preprocessing import Label, Preprocessing
from cardcp.data.rows import Rows, table_fingerprint
from cardcp.data.splits import FEWEST_TRAINING_ROWS, Shares
from cardcp.data.tallies import copies
from cardcp.data.targets import find_target
from cardcp.data.trends import validate_trends
from cardcp.errors import CardcpError, check_choice, check_number, warn
from cardcp.targets import Target
from cardcp.targets.classification import as_trained

MOST_INPUTS = 20_000  # after one-hot encoding


@dataclass(kw_only=True, eq=False, repr=False)
class DataModule(Data):
    """A table as a LightningDataModule. A subclass's `read` returns the data frame.

    Its fields are further keys under `data`.

    Attributes:
        target: The column to predict, or a list of them.
        categorical: Columns to take as categories, whatever they hold.
        numeric: Columns to take as numbers.
        dates: Columns to take as dates.
        ignore: Columns that are never inputs.
        group: A column whose rows stay together, in one part. It is not an input.
        time: A column by which the earliest rows train and the latest test.
        weight: A column of how much each row counts in training. It is not an input.
    """

    target: Any
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    dates: Sequence[str] = ()
    ignore: Sequence[str] = ()
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    _gives = cast(str | None, None)  # set by `keep_given`. An annotation would make it a key

    @abstractmethod
    def read(self) -> pd.DataFrame:
        """Return every row of the data set, with numbers, words, dates and gaps as they are."""

    def order(self, n: int) -> NDArray[np.int64]:
        """Return the row numbers in this split's order. The test rows come last."""
        return np.random.default_rng(self.split).permutation(n)

    def reading(self) -> tables.Reading:
        """Return the table, with each column parsed as a number, date, category or identifier."""
        return tables.interpret(self.read(), self.kinds, zone=self._fixed_zone)

    def setup(self, stage: str = "fit") -> None:
        """Read and split the rows, and fit the preprocessing to the training rows."""
        reading = self.reading()
        targets = [check_choice("data.target", name, reading.kinds) for name in names(self.target)]
        inputs = self._inputs(reading, targets)
        frame = labelled(reading.frame, targets)
        target = find_target(frame[targets], self.task)
        y, parts = target.read(frame[targets]), self._parts(frame)
        weights = None if self.weight is None else self._weights(frame)
        if weights is not None:
            rows = _with_weight(parts[0], weights, y)
            times = copies(frame[inputs].iloc[rows], y[rows].numpy(), weights[rows])
            parts[0], weights = rows.repeat(times), (weights[rows] / times).repeat(times)
        self.preprocessing = self.stored_preprocessing or self._fit(
            frame[inputs].iloc[parts[0]], y[parts[0]], target, reading.dialect
        )
        if self._gives and not self.stored_preprocessing:
            self.preprocessing = replace(self.preprocessing, given=self._given(reading, inputs))
        splitting = names(self.group) + names(self.time) + names(self.weight)
        used = frame[[*dict.fromkeys(inputs + splitting)]]
        self.fingerprint = table_fingerprint(used, y, target.classes)
        self.task = self.preprocessing.task
        self.divide(self._raw(frame, y), parts)
        if self.group is not None:
            self.groups = torch.from_numpy(pd.factorize(frame[self.group].iloc[parts[0]])[0])
        if weights is not None and np.ptp(own := weights / weights.max()) > 1e-9:
            self.weights = torch.from_numpy(own / own.mean())
        self.describe(reading)

    def describe(self, reading: tables.Reading) -> None:
        """Set `understood`, which shows the user how their file was read."""

    @property
    def kinds(self) -> dict[str, tables.Kind]:
        """The columns whose kind is not left to be guessed."""
        listed: dict[tables.Kind, Any] = {
            "number": [*names(self.numeric), *names(self.weight)],
            "date": self.dates,
            "category": [*names(self.categorical), *names(self.group)],
            "identifier": [name for name in names(self.ignore) if name not in self._needed],
        }
        declared = {name: kind for kind, each in listed.items() for name in names(each)}
        return declared | (self.stored_preprocessing.kinds if self.stored_preprocessing else {})

    @property
    def _fixed_zone(self) -> str | None:
        """The time zone in which a stored model reads all dates, if it has one."""
        source = self.stored_preprocessing.source if self.stored_preprocessing else {}
        zones = source.get("dialect", source).get("zones")
        return zones if isinstance(zones, str) else None

    @property
    def _needed(self) -> list[str]:
        return [*names(self.target), *names(self.group), *names(self.time), *names(self.weight)]

    @property
    def _not_inputs(self) -> set[str]:
        return {*names(self.target), *names(self.group), *names(self.weight), *names(self.ignore)}

    def _fit(
        self, inputs: pd.DataFrame, y: torch.Tensor, target: Target, dialect: tables.Dialect
    ) -> Preprocessing:
        fitted = Preprocessing.fit(inputs, y, names(self.target), target, self.scaling == "robust")
        if fitted.inputs > MOST_INPUTS:
            raise CardcpError(
                f"The columns make {fitted.inputs:,} inputs, and at most {MOST_INPUTS:,} are "
                "allowed. Leave some out with data.ignore."
            )
        if "date" in fitted.kinds.values():
            fitted = validate_trends(fitted, fitted.parse(inputs), y, self.kinds, bool(self.time))
        return replace(fitted, source=asdict(dialect))

    def _inputs(self, reading: tables.Reading, targets: list[str]) -> list[str]:
        others = self._not_inputs
        kinds = {name: kind for name, kind in reading.kinds.items() if name not in others}
        inputs = [name for name, kind in kinds.items() if kind != "identifier"]
        if self.stored_preprocessing:
            inputs = [column.name for column in self.stored_preprocessing.features]
        self._check_targets(reading, targets, bool(inputs))
        dropped = [name for name, kind in kinds.items() if kind == "identifier"]
        if dropped and self._gives != "all":
            warn(
                f"Not used, being empty, an identifier or free text: {', '.join(dropped)}. "
                "Declare a column categorical to use it."
            )
        return inputs

    def _given(self, reading: tables.Reading, inputs: list[str]) -> Given:
        wanted = reading.kinds.keys() - self._not_inputs if self._gives == "all" else {*inputs}
        kinds = {name: kind for name, kind in reading.kinds.items() if name in wanted}
        return Given([*kinds], kinds, [*kinds])

    def _check_targets(self, reading: tables.Reading, targets: list[str], has_inputs: bool) -> None:
        if not has_inputs or not targets or len(set(targets)) < len(targets):
            raise CardcpError(
                f"data.target is {self.target}. Name one or more different columns, "
                "and leave at least one as input that is no identifier."
            )
        for name in targets:
            if reading.kinds[name] == "identifier":
                raise CardcpError(
                    f"The target {name} seems to be empty, an identifier or free text. Choose "
                    "another, or say what it is, by naming it in data.numeric or data.categorical."
                )

    def _raw(self, frame: pd.DataFrame, y: torch.Tensor) -> Rows:
        return Rows(self.preprocessing.parse(frame), y)

    def _weights(self, frame: pd.DataFrame) -> NDArray[np.float64]:
        values = _complete(frame, "data.weight", str(self.weight))
        if values.dtype.kind != "f" or self._needed.count(str(self.weight)) > 1:
            raise CardcpError(
                f"data.weight is {self.weight}. Name a column of numbers that has no other role."
            )
        return checked_weights("data.weight", values.to_numpy(np.float64))

    def _parts(self, frame: pd.DataFrame) -> list[NDArray[np.int64]]:
        check_number("data.test", self.test, zero=True, below=1)
        check_number("data.calibration", self.calibration, zero=True, below=1)
        shares = Shares(self.test, self.calibration, self.split)
        groups = None
        if self.group is not None:
            groups = pd.factorize(_complete(frame, "data.group", self.group))[0]
        if self.time is not None:
            times = _complete(frame, "data.time", self.time)
            if times.dtype.kind not in "fmM":
                raise CardcpError(f"data.time is {self.time}, which must hold dates or numbers.")
            if groups is None:
                return shares.by_time(as_numbers(times))
            return shares.by_group_and_time(groups, as_numbers(times))
        if groups is None:
            return shares.at_random(self.order(len(frame)))
        return shares.by_group(groups)


@dataclass(kw_only=True, eq=False, repr=False)
class Frame(DataModule):
    """A table that is in memory already.

    Attributes:
        x: The X from Python, if any, that its first columns were made from.
        y: The y from Python, if any, that its targets were made from.
    """

    frame: pd.DataFrame
    x: Any = None
    y: Any = None

    def read(self) -> pd.DataFrame:
        return self.frame

    def _given(self, reading: tables.Reading, inputs: list[str]) -> Given:
        read = super()._given(reading, inputs)
        columns = [name for name in reading.kinds if name not in self._needed]
        return read if self.x is None else Given.of(self.x, self.y, columns, read.kinds)

    def _raw(self, frame: pd.DataFrame, y: torch.Tensor) -> Rows:
        return Rows(self.preprocessing.beside(self.preprocessing.parse(frame), self.x), y)


def keep_given(data: Data, columns: str | None) -> None:
    """Keep the original columns for an estimator as f_φ: `inputs`, or `all` with identifiers."""
    if isinstance(data, DataModule):
        data._gives = columns


def labelled(
    frame: pd.DataFrame, targets: list[str], classes: Sequence[Label] | None = None
) -> pd.DataFrame:
    """Leave out, with a warning, the rows that lack a target. `classes` are a trained model's."""
    if classes:
        frame = frame.assign(**{targets[0]: as_trained(frame[targets[0]], classes)})
    lacking = frame[targets].isna().any(axis=1)
    if lacking.all():
        raise CardcpError(f"No row has a value for {', '.join(targets)}. Give labelled rows.")
    if lacking.any():
        warn(f"{lacking.sum():,} of {len(frame):,} rows lack a target, and are left out.")
        return frame[~lacking]
    return frame


def checked_weights(key: str, weights: NDArray[np.float64]) -> NDArray[np.float64]:
    if bad := np.count_nonzero(~np.isfinite(weights) | (weights < 0)):
        raise CardcpError(
            f"{key} is negative, missing or infinite in {bad:,} row(s). Give numbers of 0 or more."
        )
    if not weights.any():
        raise CardcpError(f"{key} is zero in every row. Give some rows a weight above zero.")
    return weights


def _with_weight(
    rows: NDArray[np.int64], weights: NDArray[np.float64], y: torch.Tensor
) -> NDArray[np.int64]:
    """Return the training rows whose weight is not 0."""
    rows = rows[weights[rows] > 0]
    if y.ndim == 1 and len(y[rows].unique()) == 1:
        raise CardcpError("Only one class has a weight above zero. Give weight to another.")
    if len(rows) < FEWEST_TRAINING_ROWS:
        raise CardcpError(
            f"Only {len(rows)} training rows have a weight above zero, and "
            f"{FEWEST_TRAINING_ROWS} are needed. Add rows."
        )
    return rows


def _complete(frame: pd.DataFrame, key: str, name: str) -> pd.Series:
    values = frame[check_choice(key, str(name), frame.columns)]
    if values.isna().any():
        raise CardcpError(
            f"{key} is {name}, which {values.isna().sum():,} rows lack. Fill in or remove them."
        )
    return values
