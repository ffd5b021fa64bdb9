"""From a `Served` to an ONNX model: tracing it, and putting the user's own inputs in front."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from cardcp.runs.export.folding import Folding
from cardcp.runs.export.operators import REPLACED
from cardcp.runs.export.served import Feed, Lookup, Served, Tensors
from cardcp.runs.export.simplifying import simplified

OPSET, ML_OPSET, IR_VERSION = 18, 2, 9
INSIDE = "cardcp/"  # in front of every name but the user's and the outputs'
WHERE_REFUSED = {"set": True, "accepted": False}  # all else is NaN


class _Traced(nn.Module):
    def __init__(self, served: Served, keys: list[Any]) -> None:
        super().__init__()
        self.answer: Callable[[list[Tensor]], Tensors] = lambda given: _outputs(
            served, dict(zip(keys, given, strict=True))
        )

    def forward(self, given: list[Tensor]) -> Tensors:
        with Folding(REPLACED):
            return self.answer(given)


def traced(served: Served, feed: Feed, outputs: list[str]) -> onnx.ModelProto:
    """Return the model. `feed` holds some rows, of which only the shapes count."""
    given: dict[Any, Tensor] = {
        each.name: torch.tensor(feed[each.name][:7]) for each in served.inputs if each.dtype
    }
    given |= {k: torch.zeros(feed[v.source][:7].shape).long() for k, v in served.words.items()}
    rows, tensors = torch.export.Dim.DYNAMIC, [*given.values()]
    with _quietly(), torch.no_grad():
        program = torch.export.export(
            _Traced(served, [*given]),
            (tensors,),
            dynamic_shapes=([{0: rows}] * len(given),),
            strict=False,
        )
        converted = torch.onnx.export(
            program, opset_version=OPSET, dynamo=True, optimize=False, verbose=False
        )
        assert converted
        model = simplified(converted.model, INSIDE)
    return _behind_inputs(model, served, [*given], outputs)


def input_names(served: Served, outputs: list[str]) -> dict[str, str]:
    """Return the file's name for each input. One that is taken gets `input_` in front."""
    names = {each.name: each.name for each in served.inputs}
    for name in names:
        if name in outputs or name.startswith(INSIDE):
            names[name] = f"input_{name}"
            while names[name] in names:
                names[name] = f"input_{names[name]}"
    return names


def _outputs(served: Served, given: Mapping[Any, Tensor]) -> Tensors:
    first, *rest = given.values()
    for each in rest:
        torch._check(each.shape[0] == first.shape[0])
    found, refused = served.answers(given)
    outputs = {}
    for name, values in served.shaped(found).items():
        own = refused.view(-1, *[1] * (values.ndim - 1))
        if name in WHERE_REFUSED:
            outputs[name] = values | own if WHERE_REFUSED[name] else values & ~own
        else:
            outputs[name] = values.double().masked_fill(own, math.nan)
    return outputs


def _behind_inputs(
    model: onnx.ModelProto, served: Served, keys: list[Any], outputs: list[str]
) -> Any:
    inner, names = model.graph, input_names(served, outputs)
    types = {
        key: each.type.tensor_type.elem_type for key, each in zip(keys, inner.input, strict=True)
    }
    nodes = [
        _encoder(lookup, names[lookup.source], entry.name)
        if (lookup := served.words.get(key))
        else helper.make_node("Identity", [names[key]], [entry.name])
        for key, entry in zip(keys, inner.input, strict=True)
    ]
    ends = [
        helper.make_node("Identity", [e.name], [n])
        for e, n in zip(inner.output, outputs, strict=True)
    ]
    graph = helper.make_graph(
        [*nodes, *inner.node, *ends],
        "cardcp",
        [
            helper.make_tensor_value_info(
                names[each.name],
                types[each.name] if each.dtype else onnx.TensorProto.STRING,
                ["n", *each.shape],
            )
            for each in served.inputs
        ],
        [_renamed(each, name) for each, name in zip(inner.output, outputs, strict=True)],
        inner.initializer,
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", ML_OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, functions=model.functions
    )


def _encoder(lookup: Lookup, source: str, output: str) -> onnx.NodeProto:
    table: Any = {"keys_strings": [*lookup.codes], "values_int64s": [*lookup.codes.values()]}
    table |= {"default_int64": lookup.default}
    return helper.make_node("LabelEncoder", [source], [output], domain="ai.onnx.ml", **table)


def _renamed(output: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    own = output.type.tensor_type
    shape = ["n", *(axis.dim_value or None for axis in own.shape.dim[1:])]
    return helper.make_tensor_value_info(name, own.elem_type, shape)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs what it lacks, and prints half a graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)
