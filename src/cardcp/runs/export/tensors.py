"""Serving a network that reads images, or tensors of its own form."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from cardcp.batch import layout_of
from cardcp.data.images.collections import Pixels, as_bytes
from cardcp.errors import CardcpError
from cardcp.runs.export.served import CHECKED_ROWS, Feed, Input, Served, Tensors

CHECKED_NUMBERS = 2**20


class Network(Served):
    """Takes x as `X`, or a dict's tensors by their keys."""

    def __init__(self, predictor: Any, x: Any) -> None:
        self.predictor, self.x = predictor, apply_to_collection(x, np.ndarray, torch.as_tensor)
        known = predictor.model.preprocessing.tensors or {}
        if not (layout := known.get("inputs") if x is None else layout_of(self.x)):
            raise CardcpError(
                "This model's backbone reads an x of its own form, which must be a tensor or a "
                "dict of tensors to be exported. Pass a few such rows: export(path, x)."
            )
        self.is_dict = "" not in layout
        inputs = [
            Input(key or "X", "tensor", getattr(torch, dtype), tuple(shape))
            for key, (dtype, *shape) in layout.items()
        ]
        super().__init__(predictor.method, inputs, {})

    def answers(self, given: Mapping[Any, Tensor]) -> tuple[Tensors, Tensor]:
        found = self.predictor.answers(dict(given) if self.is_dict else given["X"])
        return found, next(iter(found.values())).isnan().any(1)

    def examples(self, random: np.random.Generator) -> Feed:
        n = _rows(sum(int(np.prod(each.shape)) for each in self.inputs))
        if self.x is not None:
            parts = self.x if self.is_dict else {"X": self.x}
            return {k: v[torch.arange(n) % len(v)].numpy(force=True) for k, v in parts.items()}
        feed = {}
        for name, _, dtype, shape in self.inputs:
            assert dtype
            values = torch.from_numpy(random.normal(size=(n, *shape)))
            # Integers may be token ids, so only 0 and 1 are safe.
            feed[name] = (values if dtype.is_floating_point else values > -1).to(dtype).numpy()
        return feed

    def expected(self, feed: Feed) -> Tensors:
        return self.answers({name: torch.from_numpy(values) for name, values in feed.items()})[0]


class Pictures(Served):
    """Takes `X`, images that are cut to the network's view, on the scale that training had."""

    def __init__(self, predictor: Any) -> None:
        self.predictor, prior = predictor, predictor.model.prior
        view, scale = prior.view, prior.scale
        if scale and len(scale[0]) != view.channels:  # a grey scale serves every channel
            scale = [[ends[0]] for ends in scale]
        self.view, self.scale = view, scale
        self.black, self.white = scale or [[0.0], [255.0]]
        inputs = [Input("X", "image", torch.float32, (view.channels, view.size, view.size))]
        about = asdict(view) | {"black": self.black, "white": self.white}
        super().__init__(predictor.method, inputs, {"view": about})

    def answers(self, given: Mapping[Any, Tensor]) -> tuple[Tensors, Tensor]:
        x = given["X"]
        pixels = x if self.view.dtype.is_floating_point else as_bytes(x, self.scale).float()
        return self.predictor.answers(Pixels(pixels)), ~x.isfinite().flatten(1).all(1)

    def examples(self, random: np.random.Generator) -> Feed:
        shape = self.inputs[0].shape
        n = _rows(int(np.prod(shape)))
        shares = (random.random((n, *shape)) + random.random((n, shape[0], 1, 1))) / 2
        black, white = np.array([self.black, self.white])[..., None, None]
        return {"X": (black + (white - black) * shares).astype(np.float32)}

    def expected(self, feed: Feed) -> Tensors:
        x = torch.from_numpy(feed["X"])
        if self.view.crop == 1 and not self.view.dtype.is_floating_point:
            return self.predictor.answers(x)
        return self.answers({"X": x})[0]  # Python would cut it again


def _rows(numbers: int) -> int:
    return min(CHECKED_ROWS, max(8, CHECKED_NUMBERS // numbers))
