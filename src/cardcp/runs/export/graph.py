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
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from cardcp.runs.export.operators import REPLACED
from cardcp.runs.export.served import Feed, Lookup, Served, Tensors
from cardcp.runs.export.simplifying import simplified

OPSET, ML_OPSET, IR_VERSION = 18, 2, 9
INSIDE = "cardcp/"  # in front of every name but the user's and the outputs'
WHERE_REFUSED = {"set": True, "accepted": False}  # for a row that Python refuses. Others are NaN
TAKE_NUMBERS = {"add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne", "where"}
TAKE_NUMBERS |= {"clamp", "masked_fill"}


def traced(
    served: Served, feed: Feed, names: Mapping[str, str], outputs: list[str]
) -> onnx.ModelProto:
    """Return the model, whose inputs have these `names`. Only the shapes of `feed` count."""

    class Traced(nn.Module):
        def forward(self, tensors: list[Tensor]) -> Tensors:
            with Folding(REPLACED):
                return _outputs(served, dict(zip(keys, tensors, strict=True)))

    given: dict[Any, Tensor] = {
        each.name: torch.tensor(feed[each.name][:7]) for each in served.inputs if each.dtype
    }
    given |= {k: torch.zeros(feed[v.source][:7].shape).long() for k, v in served.words.items()}
    keys, tensors = [*given], [*given.values()]
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(given)
    with _quietly(), torch.no_grad():
        program = torch.export.export(Traced(), (tensors,), dynamic_shapes=(shapes,), strict=False)
        converted = torch.onnx.export(
            program, opset_version=OPSET, dynamo=True, optimize=False, verbose=False
        )
        assert converted
        model = simplified(converted.model, INSIDE)
    return _with_named_inputs(model, served, keys, names, outputs)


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


def _with_named_inputs(
    model: Any, served: Served, keys: list[Any], names: Mapping[str, str], outputs: list[str]
) -> Any:
    inner = model.graph
    starts = dict(zip(keys, inner.input, strict=True))
    ends = dict(zip(outputs, inner.output, strict=True))
    nodes = [
        _encoder(lookup, names[lookup.source], start.name)
        if (lookup := served.words.get(key))
        else helper.make_node("Identity", [names[key]], [start.name])
        for key, start in starts.items()
    ]
    nodes += inner.node
    nodes += [helper.make_node("Identity", [end.name], [name]) for name, end in ends.items()]
    inputs = []
    for name, _, dtype, shape in served.inputs:
        kind = starts[name].type.tensor_type.elem_type if dtype else onnx.TensorProto.STRING
        inputs.append(helper.make_tensor_value_info(names[name], kind, ["n", *shape]))
    renamed = [_renamed(end, name) for name, end in ends.items()]
    graph = helper.make_graph(nodes, "cardcp", inputs, renamed, inner.initializer)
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


class Folding(TorchFunctionMode):
    """Folds constants while tracing: what does not depend on the inputs is computed eagerly.

    So code may branch on it. The model's tensors are not registered in the traced module, and keep
    their values. Those that are combined with an input become the graph's constants.

    Args:
        replaced: By their names, the functions that stand in for torch's.
    """

    def __init__(self, replaced: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.replaced = replaced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs := kwargs or {}))
        leaves += [end for s in leaves if isinstance(s, slice) for end in (s.start, s.stop)]
        if not any(isinstance(each, FakeTensor | torch.SymInt) for each in leaves):
            return _untraced(func, *args, **kwargs)
        name = func.__name__.strip("_")
        if name in TAKE_NUMBERS and any(getattr(e, "dtype", 0) == torch.float64 for e in leaves):
            args, kwargs = _in_double((args, kwargs), also_integers=name == "clamp")
        if own := self.replaced.get(name):
            with Folding({k: v for k, v in self.replaced.items() if k != name}):
                if (found := own(*args, **kwargs)) is not NotImplemented:
                    return args[0].copy_(found) if func.__name__ == f"{name}_" else found
        if name == "getitem" and not isinstance(args[0], FakeTensor):
            args = (args[0].clone(), args[1])  # a constant is traced only after an operation
        return func(*args, **kwargs)


def _untraced(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return func(*args, **kwargs)


def _in_double(arguments: Any, also_integers: bool) -> Any:
    """Make Python's numbers float64 tensors. The exporter would round them to single precision."""

    def tensor(number: float) -> Any:
        is_wanted = also_integers or isinstance(number, float) or abs(number) > 2**24
        return _untraced(torch.tensor, number, dtype=torch.float64) if is_wanted else number

    return tree_map_only((float, int), tensor, arguments)
