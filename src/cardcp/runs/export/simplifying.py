"""Fewer and quicker nodes, with the same results.

One row's time is mostly ONNX Runtime's microsecond for each node. The exporter's own optimiser is
not used, since it drops small constants, such as a threshold of 1e-9.
"""

import math
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants

NEUTRAL = {"Add": 0, "Mul": 1, "Or": False, "And": True, "Max": -math.inf, "Min": math.inf}
NEUTRAL_SECOND = NEUTRAL | {"Sub": 0, "Div": 1}
POINTWISE = {*NEUTRAL_SECOND, "Where", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
UNARY = {"Abs", "Cast", "Clip", "Exp", "Log", "Neg", "Not", "Reciprocal", "Sqrt"}
LARGE = 8  # numbers for each row, from which dropping a last axis of length 1 pays
_numbers = count()


def simplified(model: ir.Model, prefix: str) -> onnx.ModelProto:
    """Simplify the graph, and rename every node and value to the prefix and a number."""
    common.InlinePass()(model)
    for _ in range(2):
        fold_constants(model, onnx_shape_inference=True)
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        for rule in (_drop_neutral, _use_scalars, _clip_once, _drop_last_axis, _reshape_once):
            for node in [*model.graph]:
                rule(node)
        common.RemoveUnusedNodesPass()(model)
        common.DeduplicateInitializersPass()(model)
        common.CommonSubexpressionEliminationPass()(model)
    _branch(model.graph)
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = f"{prefix}{node.op_type}{number}"
        values += node.outputs
    for number, value in enumerate(values):
        value.name = f"{prefix}{number}"
    common.ClearMetadataAndDocStringPass()(model)  # the exporter's notes hold this machine's paths
    return ir.to_proto(model)


def _drop_neutral(node: ir.Node) -> None:
    """Skip x + 0, x · 1 and their like."""
    if node.op_type in NEUTRAL_SECOND and len(node.inputs) == 2:
        for table, (x, other) in (NEUTRAL_SECOND, node.inputs), (NEUTRAL, node.inputs[::-1]):
            constant = _constant(other)
            if constant is not None and (constant == table.get(node.op_type, math.nan)).all():
                _bypass(node, x)


def _use_scalars(node: ir.Node) -> None:
    """ONNX Runtime takes many times as long to broadcast shape (1,) as shape ()."""
    rank = len(_shape(node.outputs[0]) or ())
    has_rank = (_constant(x) is None and len(_shape(x) or ()) == rank for x in node.inputs)
    if node.op_type in POINTWISE and any(has_rank):
        for place, x in enumerate(node.inputs):
            if (constant := _constant(x)) is not None and constant.size == 1 and constant.ndim:
                node.replace_input_with(place, _add_constant(node, constant.reshape(())))


def _clip_once(node: Any) -> None:
    """Turn Min(Max(x, low), high) into one Clip."""
    inner = node.op_type == "Min" and node.inputs[0].producer()
    if inner and inner.op_type == "Max" and len(inner.inputs) == len(node.inputs) == 2:
        inputs = [*inner.inputs, node.inputs[1]]
        if all(_constant(end) is not None and _shape(end) == () for end in inputs[1:]):
            _rewrite(node, "Clip", inputs)


def _drop_last_axis(node: Any) -> None:
    """ONNX Runtime loops over a last axis of length 1 a number at a time."""
    shape = _shape(output := node.outputs[0]) or ()
    size = math.prod(n for n in shape if isinstance(n, int))
    if node.op_type not in POINTWISE | UNARY or shape[-1:] != (1,) or size < LARGE:
        return
    if output.is_graph_output() or any(x is not None and x.shape is None for x in node.inputs):
        return
    last, readers = _add_constant(node, np.array([-1])), [*output.uses()]
    for place, x in enumerate(node.inputs):
        if _shape(x):
            node.prepend(squeeze := ir.node("Squeeze", [x, last]))
            squeeze.outputs[0].shape, squeeze.outputs[0].type = ir.Shape(x.shape[:-1]), x.type
            node.replace_input_with(place, squeeze.outputs[0])
    node.append(back := ir.node("Unsqueeze", [output, last]))
    back.outputs[0].shape, back.outputs[0].type = output.shape, output.type
    output.shape = ir.Shape(output.shape[:-1])
    for reader, place in readers:
        reader.replace_input_with(place, back.outputs[0])


def _reshape_once(node: ir.Node) -> None:
    """Turn a chain of nodes that only change the shape into one Reshape, or none."""
    source: Any = node.outputs[0]
    while (producer := source.producer()) and _only_reshapes(producer):
        source = producer.inputs[0]
    if source is node.outputs[0] or _bypass(node, source):
        return
    sizes = [size if isinstance(size, int) else -1 for size in _shape(node.outputs[0]) or ()]
    if node.outputs[0].shape is not None and sizes.count(-1) <= 1 and 0 not in sizes:
        _rewrite(node, "Reshape", [source, _add_constant(node, np.array(sizes, np.int64))])


def _only_reshapes(node: ir.Node) -> bool:
    if node.op_type in ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"):
        return True
    if node.op_type not in ("Transpose", "Expand", "Gather", "Slice"):
        return False
    before, after = _shape(node.inputs[0]), _shape(node.outputs[0])
    if before is None or after is None:
        return False
    if node.op_type == "Transpose":
        moved = [axis for axis in node.attributes.get_ints("perm") or () if before[axis] != 1]
        return moved == sorted(moved)
    if node.op_type == "Slice":
        return before == after and all(np.all(_constant(step) == 1) for step in node.inputs[4:])
    is_whole = node.op_type == "Expand" or before[node.attributes.get_int("axis", 0)] == 1
    return is_whole and [n for n in before if n != 1] == [n for n in after if n != 1]


def _branch(graph: Any) -> None:
    """Turn the choices of one `tracing.if_any` into an If, which computes only one side."""
    choices = [node for node in graph if node.op_type == "Where" and _shape(node.inputs[0]) == ()]
    choices = [node for node in choices if _constant(node.inputs[0]) is None]
    if not choices or len({node.inputs[0] for node in choices}) > 1:
        return
    inside, later = {*choices}, set[ir.Node]()
    plain = {value for node in choices for value in node.inputs[::2]} | {*graph.outputs}
    for node in graph:
        if any(each in later or each in inside for each in node.predecessors()):
            later.add(node)
    if later & inside:
        return
    for node in reversed(graph):
        if node not in later and {*node.successors()} <= inside and not plain & {*node.outputs}:
            inside.add(node)
    moved, sides = [node for node in graph if node in inside and node not in choices], {}
    graph.remove(moved)
    for side, place, nodes in ("then_branch", 1, moved), ("else_branch", 2, []):
        ends = [ir.node("Identity", [node.inputs[place]]) for node in choices]
        for end, node in zip(ends, choices, strict=True):
            end.outputs[0].type = node.outputs[0].type
        sides[side] = ir.Graph([], [e.outputs[0] for e in ends], nodes=nodes + ends, name=side)
    graph.append(branch := ir.node("If", choices[0].inputs[:1], sides, num_outputs=len(choices)))
    ir.convenience.replace_all_uses_with([node.outputs[0] for node in choices], branch.outputs)
    graph.remove(choices, safe=True)
    graph.sort()


def _rewrite(node: ir.Node, kind: str, inputs: list[ir.Value]) -> None:
    node.op_type = kind
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for place, value in enumerate(inputs):
        node.replace_input_with(place, value)


def _bypass(node: ir.Node, source: Any) -> bool:
    """Let the node's readers read the source, if that has the same shape."""
    output = node.outputs[0]
    if fits := _shape(source) is not None and _shape(source) == _shape(output):
        for reader, place in [*output.uses()]:
            reader.replace_input_with(place, source)
    return fits and not output.is_graph_output()


def _shape(value: ir.Value | None) -> tuple[int | str, ...] | None:
    """Return the shape. An axis of unknown length gets a name that equals no other."""
    if value is None or value.shape is None:
        return None
    sizes = (size if isinstance(size, int) else size.value for size in value.shape)
    return tuple(f"{value.name}/{k}" if size is None else size for k, size in enumerate(sizes))


def _constant(value: ir.Value | None) -> Any:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def _add_constant(node: ir.Node, constant: Any) -> ir.Value:
    assert node.graph is not None
    name = f"constant/{next(_numbers)}"
    value = ir.val(name, const_value=ir.tensor(constant, name=name))
    node.graph.register_initializer(value)
    return value
