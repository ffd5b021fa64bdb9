"""From raw rows to a network's inputs. Fitted on training rows, and saved with the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cardcp.data.columns import KINDS, Category, Column, Number, Numbers, fit_column
from cardcp.data.familiar import Familiar
from cardcp.data.given import Given, GivenRows
from cardcp.data.target_columns import TargetColumn, fit_targets, units_of
from cardcp.distributions.units import Units
from cardcp.prediction import Task
from cardcp.targets import TARGETS, Target
from cardcp.tracing import together

MOST_OUTCOMES = 8  # targets or classes, on which a category's effect is measured

Label = str | int | float | bool


@dataclass(frozen=True)
class Preprocessing:
    """What a model reads and what it predicts.

    Attributes:
        features: A table's input columns.
        targets: The target columns. Unless they are continuous, only their names are used.
        classes: The class labels, as the user gave them.
        image: For images, their channels and the usual length of their shorter side.
        source: How the training data was read, such as a CSV's dialect, to read new data alike.
        extremes: The usual range of each target, if it is known. A few wild values may lie beyond.
        kind: The task. Without one, it is classification if there are classes, else regression.
        discrete: Whether the target is a whole number.
        given: The form of the user's own X, if f_φ may read that.
        tensors: If a user's backbone reads x as it is: the width of its `features`, and as
            `inputs` the dtype and a row's shape of each tensor, where x is one or a dict of them.
    """

    features: list[Column]
    targets: list[TargetColumn]
    classes: list[Label] | None = None
    image: list[int] | None = None
    source: dict[str, Any] = field(default_factory=dict)
    extremes: list[list[float]] | None = None
    kind: str | None = None
    discrete: bool = False
    given: Given | None = None
    tensors: dict[str, Any] | None = None

    @classmethod
    def fit(
        cls, inputs: pd.DataFrame, y: Tensor, names: Sequence[str], target: Target, robust: bool
    ) -> Self:
        """Fit to training rows. `y` has shape (n, d), or holds class numbers, shape (n,)."""
        targets, extremes = [TargetColumn(name) for name in names], None
        if target.continuous:
            targets, extremes = fit_targets(y, names, robust)
        known = cls([], targets, target.classes, extremes=extremes, kind=target.task)
        outcomes = known.outcomes(y)
        features = [fit_column(str(n), values, outcomes, robust) for n, values in inputs.items()]
        return replace(known, features=features)

    @classmethod
    def of(cls, target: Target) -> Self:
        """Return the identity preprocessing of a model made by hand, whose user scales x and y."""
        names = ["y"] if target.classes else target.names or range(target.outputs)
        targets = [TargetColumn(str(name)) for name in names]
        return cls([], targets, target.classes, kind=target.task)

    def with_numbers(self, x: Tensor, robust: bool, whole: bool) -> Self:
        """Fit numeric columns x0, x1, …. None is marked unused unless x is the `whole` data."""
        frame, nothing = pd.DataFrame(x.numpy()).add_prefix("x"), torch.empty(0)
        fitted: list[Any] = [fit_column(str(n), v, nothing, robust) for n, v in frame.items()]
        features = fitted if whole else [replace(column, unused=None) for column in fitted]
        return replace(self, features=features)

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """Undo `dataclasses.asdict`."""
        features = [KINDS[column["kind"]](**column) for column in stored["features"]]
        targets = [TargetColumn(**column) for column in stored["targets"]]
        given = Given(**stored["given"]) if stored.get("given") else None
        return cls(**{**stored, "features": features, "targets": targets, "given": given})

    @cached_property
    def target(self) -> Target:
        kind = TARGETS[self.kind or ("classification" if self.classes else "regression")]
        return kind.of([column.name for column in self.targets], self.classes, self.units)

    @property
    def task(self) -> Task:
        return self.target.task

    @property
    def form(self) -> str:
        """The kind of x, by which f_φ, its backbone and its recipe are chosen."""
        return "images" if self.image else "tensors" if self.tensors else "table"

    @property
    def reads_columns(self) -> bool:
        return bool(self.kinds)

    @property
    def inputs(self) -> int:
        """The width of a network's input, for a table."""
        return sum(column.width for column in self.features)

    @property
    def outputs(self) -> int:
        """The number of classes, labels or targets."""
        return len(self.classes or self.targets)

    @property
    def kinds(self) -> dict[str, Any]:
        """What each input column must be read as."""
        if self.given:
            return {n: self.given.kinds[n] for n in self.given.names if n in self.given.kinds}
        return {column.name: column.kind for column in self.features}

    @cached_property
    def units(self) -> Units:
        """The targets' scales and bounds."""
        return units_of(self.targets, self.extremes, self.discrete)

    def time_kind(self, name: str) -> str:
        """Return the kind of the time column, by which a report formats its values."""
        return self.kinds[name]

    def parse(self, frame: pd.DataFrame) -> Tensor:
        """Return raw rows, shape (n, p), from a frame whose columns are of their `kinds`."""
        x = np.empty((len(frame), len(self.features)))
        for j, column in enumerate(self.features):
            x[:, j] = column.parse(frame[column.name])
        if not self.given:
            return torch.from_numpy(x)
        levels = {c.name: c.levels for c in self.features if isinstance(c, Category)}
        return GivenRows.of(torch.from_numpy(x), self.given.from_file(frame, levels))

    def beside(self, rows: Tensor, x: Any) -> Tensor:
        """Attach the user's X to its raw rows, if f_φ is an estimator fitted from Python."""
        if self.given and self.given.dtypes:
            return GivenRows.of(rows, self.given.from_python(x))
        return rows

    def encode_x(self, x: Tensor, y: Tensor | None = None, groups: Tensor | None = None) -> Tensor:
        """Return shape (n, inputs). Give `y`, and any `groups`, if these are the training rows."""
        outcomes, x = None if y is None else self.outcomes(y), x.double()
        numbers, places, others, order = self._layout
        encoded = [numbers.encode(x[:, places] if others else x).float()] if numbers else []
        for j in others:
            if outcomes is not None and isinstance(column := self.features[j], Category):
                own = torch.arange(len(x)) if groups is None else groups
                encoded.append(column.encode_training(x[:, j], outcomes, own))
            else:
                encoded.append(self.features[j].encode(x[:, j]).float())
        return together(encoded, 1) if order is None else torch.cat(encoded, 1)[:, order]

    @cached_property
    def _layout(self) -> tuple[Numbers | None, list[int], list[int], Tensor | None]:
        """The numeric columns' encoder and indices, the other columns' indices, and an order.

        Numbers are encoded first, all at once. The order puts the inputs back by column, if needed.
        """
        numbers = {j: c for j, c in enumerate(self.features) if isinstance(c, Number)}
        others = [j for j in range(len(self.features)) if j not in numbers]
        owners = [*numbers, *(j for j, column in numbers.items() if column.gaps)]
        owners += [j for j in others for _ in range(self.features[j].width)]
        order = None if owners == sorted(owners) else torch.tensor(owners).argsort(stable=True)
        return Numbers([*numbers.values()]) if numbers else None, [*numbers], others, order

    @cached_property
    def familiar(self) -> Familiar:
        return Familiar(self.features)

    def outcomes(self, y: Tensor) -> Tensor:
        return self.target.outcomes(y, MOST_OUTCOMES)
