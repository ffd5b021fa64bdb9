"""Serving a forecaster's bands, from one window of each series."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cardcp import tables
from cardcp.conformal.limits import LARGEST
from cardcp.data.columns import Category
from cardcp.runs.export.columns import DAY, Reader, example_cells
from cardcp.runs.export.served import Feed, Input, Served, Tensors

CHECKED_WINDOWS = 12


class Windows(Served):
    """Takes the past as `X`, and the times and the covariates of the past and the horizon."""

    def __init__(self, predictor: Any) -> None:
        self.predictor, self.layout = predictor, (layout := predictor.model.preprocessing)
        self.reader, self.time = Reader(tables.Dialect(**layout.source)), layout.roles.time
        self.targets, self.steps = len(layout.targets), layout.context + layout.horizon
        shape = (layout.context, self.targets)[: 1 + (self.targets > 1)]
        inputs = [Input(self.time, "date", shape=(self.steps,))] * bool(layout.cycles)
        inputs += [
            Input(c.name, c.kind, None if c.kind == "category" else torch.float64, (self.steps,))
            for c in layout.covariates
        ]
        self.past = "past_X" if any(each.name == "X" for each in inputs) else "X"
        about = {"context": layout.context, "horizon": layout.horizon, "step": str(layout.clock)}
        about |= {"zones": {self.time: [layout.clock.zone]} if layout.clock.zone else {}}
        inputs = [Input(self.past, "number", shape=shape), *inputs]
        super().__init__(predictor.method, inputs, about)
        categories = [column for column in layout.covariates if isinstance(column, Category)]
        self.words = {c.name: self.reader.levels(c, c.name) for c in categories}
        for c in categories:  # a gap reads as a new word, but is refused in the horizon
            blank = self.reader.levels(Category(c.name, [None], [], []), c.name)
            self.words |= {} if None in c.levels else {(c.name, "given"): blank}

    def answers(self, given: Mapping[Any, Tensor]) -> tuple[Tensors, Tensor]:
        layout, past = self.layout, given[self.past]
        past = past if self.targets > 1 else past[..., None]
        past = self.reader.raw(past, layout.targets)
        refused = past.isnan().all(1).any(1) | (past.abs() > LARGEST).flatten(1).any(1)
        raw = [
            self.reader.raw(given[c.name].double()[..., None], [c])[..., 0]
            for c in layout.covariates
        ]
        for column, values in zip(layout.covariates, raw, strict=True):
            lacks = given[key] == 0 if (key := (column.name, "given")) in given else values.isnan()
            refused = refused | lacks[:, layout.context :].any(1) | values.isinf().any(1)
        days = past.new_zeros(past.shape[0], self.steps)
        if layout.cycles:
            refused = refused | ~given[self.time].isfinite().all(1)
            days = given[self.time] / DAY
        return self._answers(past, days, raw), refused

    def examples(self, random: np.random.Generator) -> Feed:
        n, layout, (_, _, _, shape) = CHECKED_WINDOWS, self.layout, self.inputs[0]
        waves = np.sin(2 * math.pi * np.arange(layout.context) / layout.season)
        past = 20 + 3 * waves.reshape(-1, *[1] * len(shape[1:])) + random.normal(size=(n, *shape))
        past[0, 0] = past[1, : layout.context // 2] = np.nan if layout.context > 1 else 1
        days = 20_000 + np.arange(n)[:, None] + layout.clock.days * np.arange(self.steps)
        feed = {self.past: past} | ({self.time: np.floor(DAY * days)} if layout.cycles else {})
        for column in layout.covariates:
            own = example_cells(column, np.zeros(n * self.steps, bool), random).reshape(n, -1)
            is_barred = (column.name, "given") in self.words and own == ""
            feed[column.name] = np.where(is_barred, "new", own) if np.any(is_barred) else own
        return feed

    def expected(self, feed: Feed) -> Tensors:
        layout, past = self.layout, torch.from_numpy(feed[self.past])
        kinds = {column.name: column.kind for column in layout.covariates}
        cells = {name: feed[name].ravel() for name in kinds}
        frame: Any = self.reader.frame(cells, kinds) if kinds else {}
        raw = [torch.from_numpy(column.parse(frame[column.name])) for column in layout.covariates]
        days = feed[self.time] / DAY if layout.cycles else np.zeros((len(past), self.steps))
        return self._answers(past.view(len(past), -1, self.targets), torch.from_numpy(days), raw)

    def shaped(self, found: Tensors) -> Tensors:
        def own(name: str, values: Tensor) -> Tensor:
            by_step = name.removeprefix("path_") in ("mean", "lower", "upper")
            values = values.unflatten(1, (-1, self.targets)) if by_step else values
            return values[..., 0] if self.targets == 1 else values

        return {name: own(name, values) for name, values in found.items()}

    def _answers(self, past: Tensor, days: Tensor, raw: list[Tensor]) -> Tensors:
        x = {"past": past}
        if self.layout.shape.known:
            known = self.layout.encode_known(days.flatten(), [values.flatten() for values in raw])
            x["known"] = known.unflatten(0, days.shape)
        return self.predictor.answers(x)
