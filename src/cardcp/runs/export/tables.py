"""Serving a table's model, from a frame's columns or from an array's."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cardcp import tables
from cardcp.data.columns import Category
from cardcp.prediction import RowContext
from cardcp.runs.export.columns import ODD, Reader, as_frame, example_cells, numbers_of
from cardcp.runs.export.served import CHECKED_ROWS, NEW_WORD, Feed, Input, Lookup, Placed, Served
from cardcp.tables.source import column_names

ARRAY, SEGMENT = "X", ("segment",)


class Table(Served):
    """Takes one input for each column that the model or its calibration reads, or else `X`.

    Args:
        labels: The user's names of all the columns given to `fit`. By default, the model's.
        as_array: Whether `fit` got an array. An array with text still gets an input per column.
    """

    def __init__(self, predictor: Any, labels: Sequence[str] | None, as_array: bool) -> None:
        self.predictor, self.known = predictor, (known := predictor.model.preprocessing)
        self.traced = predictor.replaced(model=copy.deepcopy(predictor.model).float())
        self.reader = Reader(tables.Dialect(**known.source))
        segmented = predictor.columns.kinds(known)
        self.kinds, self.by = known.kinds | segmented, next(iter(segmented), None)
        self.names = [*known.kinds] if labels is None else column_names(labels)
        self.labels = {n: n for n in self.kinds} | dict(zip(self.names, labels or (), strict=False))
        if len({*self.labels.values()} - {""}) < len(self.labels):  # blank or repeated
            self.labels = {name: name for name in self.labels}
        categories = [column for column in known.features if isinstance(column, Category)]
        self.as_array = (
            as_array
            and self.kinds.keys() <= {*self.names}
            and all(len(numbers_of(c.levels)) == len([*filter(None, c.levels)]) for c in categories)
        )
        is_text = {n: kind == "category" and not self.as_array for n, kind in self.kinds.items()}
        inputs = [
            Input(self.labels[name], kind, None if is_text[name] else torch.float64)
            for name, kind in self.kinds.items()
        ]
        dates = [name for name, kind in self.kinds.items() if kind == "date"]
        zones = {self.labels[n]: z for n in dates if (z := self.reader.dialect.zones_of(n))}
        about: dict[str, Any] = {"zones": zones}
        if self.as_array:
            inputs = [Input(ARRAY, "number", shape=(len(self.names),))]
            about = {"columns": self.names}
        super().__init__(predictor.method, inputs, about)
        self.lookups: dict[Any, Lookup] = {
            (c.name, "level"): self.reader.levels(c, self.labels[c.name], as_text=is_text[c.name])
            for c in categories
        }
        self.lookups |= {SEGMENT: self._segments(self.by, is_text[self.by])} if self.by else {}
        owners = {key: self.by if key == SEGMENT else key[0] for key in self.lookups}
        self.words = {key: each for key, each in self.lookups.items() if is_text[owners[key]]}

    def answers(self, given: Mapping[Any, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        def cells(name: str) -> Tensor:
            own = self.names.index(name) if self.as_array else None
            return given[self.labels[name]] if own is None else given[ARRAY][:, own]

        def codes(key: Any, name: str) -> Tensor:
            return given[key] if key in self.words else self.lookups[key](cells(name))

        features = self.known.features
        if self.as_array and len(features) == len(self.names) and not self.lookups:
            values = given[ARRAY]
        else:
            columns = [
                codes((c.name, "level"), c.name).double() if c.kind == "category" else cells(c.name)
                for c in features
            ]
            values = torch.cat(columns).view(len(columns), -1).T
        context = RowContext(segments=Placed.of(codes(SEGMENT, self.by)) if self.by else None)
        refused = (given[ARRAY] if self.as_array else values).isinf().any(1)
        return self.traced.answers(self.reader.raw(values, features), context), refused

    def examples(self, random: np.random.Generator) -> Feed:
        features, n = self.known.features, CHECKED_ROWS
        odd = np.where(random.random(n) < 2 * ODD, random.integers(len(features), size=n), -1)
        cells = {c.name: example_cells(c, odd == j, random) for j, c in enumerate(features)}
        if self.by and self.by not in cells:
            cells[self.by] = random.choice(np.array([*self.method.segments, NEW_WORD], object), n)
        elif self.by and SEGMENT not in self.words and not self.as_array:
            cells[self.by] = random.choice([*self.lookups[SEGMENT].codes], n)
        if not self.as_array:
            return {self.labels[name]: values for name, values in cells.items()}
        columns = [cells.get(name, np.zeros(n)) for name in self.names]
        return {ARRAY: np.column_stack([[*map(_number, values)] for values in columns])}

    def expected(self, feed: Feed) -> dict[str, Tensor]:
        given = dict(zip(self.names, feed[ARRAY].T, strict=True)) if self.as_array else None
        cells = given or {name: feed[self.labels[name]] for name in self.kinds}
        rows = self.known.parse(self.reader.frame(cells, self.known.kinds))
        return self.predictor.answers(rows, self.predictor.context(as_frame(cells, self.kinds)))

    def refine(self) -> bool:
        was_single, self.traced = self.traced is not self.predictor, self.predictor
        return was_single

    def _segments(self, name: str, as_text: bool) -> Lookup:
        known, kind = [*self.predictor.method.segments], self.kinds[name]

        def read(cells: list[Any]) -> Tensor:
            context = self.predictor.context(as_frame({name: cells}, {name: kind}))
            return context.segments.places(known)

        return self.reader.lookup(self.labels[name], known, read, "text" if as_text else kind)


def _number(cell: Any) -> float:
    if not isinstance(cell, str):
        return float(cell)
    return next(iter(numbers_of([cell])), -12_345.5 if cell else np.nan)
