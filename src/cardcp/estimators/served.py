"""Serving a calibrator alone: its input `X` is the output of someone else's model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cardcp.conformal.number_scores import Quantile
from cardcp.data.class_outputs import ClassOutputs
from cardcp.data.context import as_segments
from cardcp.estimators.outside import LARGEST_NUMBER, of_logits, of_numbers
from cardcp.runs.answers import as_tensors
from cardcp.runs.export import limits
from cardcp.runs.export.served import (
    CHECKED_ROWS,
    NEW_WORD,
    Feed,
    Input,
    Lookup,
    Placed,
    Served,
    Tensors,
)


class Calibrator(Served):
    """Exports a `ConformalClassifier` or a `ConformalRegressor`. Segments are the input `by`."""

    def __init__(self, calibrator: Any) -> None:
        self.calibrator, method, schema = calibrator, calibrator._method(), calibrator._schema
        limits.refuse(limits.of_method(method))
        self.layout = ClassOutputs.restored(schema) if schema["task"] == "classification" else None
        self.columns, self.pairs = schema["columns"], isinstance(method.score, Quantile)
        shape = (self.columns,) * (self.columns > 1) + (2,) * self.pairs
        kind = "quantiles" if self.pairs else "number"
        if self.layout:
            kind = "probabilities" if self.layout.probabilities else "logits"
        inputs = [Input("X", kind, shape=shape)]
        if method.segments:
            inputs.append(Input("by", "category", None))
        about = {"classes": (classes := schema.get("classes"))}
        about |= {"columns": classes or schema["names"]} if schema["names"] else {}
        super().__init__(method, inputs, about)
        if known := [*method.segments]:
            self.words["by"] = Lookup.of_words(
                "by", known, lambda texts: self._segments(texts).places(known), len(known)
            )

    def answers(self, given: Mapping[Any, Tensor]) -> tuple[Tensors, Tensor]:
        x = given["X"] if self.columns > 1 else given["X"][:, None]
        rows: Any
        if self.layout:
            refused = ~(x < torch.inf).all(1) | self.layout.refused(x)
            rows = of_logits(self.method, self.layout.filled(self.layout.converted(x)))
        else:
            refused = ~(x.abs() <= LARGEST_NUMBER).flatten(1).all(1)
            rows = of_numbers(self.method, x.mT if self.pairs else x)
        rows = replace(rows, segments=Placed.of(given["by"]) if self.words else None)
        return as_tensors(rows, self.method.predict(rows)), refused

    def examples(self, random: np.random.Generator) -> Feed:
        x = random.normal(0, 3, (CHECKED_ROWS, *self.inputs[0].shape))
        if self.layout and self.layout.probabilities:
            x = np.exp(x) / (np.exp(x).sum(1, keepdims=True) if x.ndim > 1 else 1 + np.exp(x))
        names = np.array([*self.method.segments, NEW_WORD], object)
        return {"X": x} | ({"by": random.choice(names, len(x))} if self.words else {})

    def expected(self, feed: Feed) -> Tensors:
        width = self.calibrator._schema["features"]  # required, though exported methods ignore them
        features = np.zeros((len(feed["X"]), width)) if width else None
        rows = self.calibrator._rows(feed["X"], features, feed.get("by"))
        return as_tensors(rows, self.method.predict(rows))

    def _segments(self, texts: list[str]) -> Any:
        """The empty text stands for a missing label, which a file's input cannot hold."""
        return as_segments([text or None for text in texts], len(texts), self.method.segments)
