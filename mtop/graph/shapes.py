"""Types and shapes of standard nodes, one node at a time. Shapes stated in a file are never trusted."""

import functools

import onnx
import onnx_ir as ir

from mtop.graph.disputed import settle
from mtop.graph.values import (
    constant,
    dims,
    is_loop,
    operand,
    optional_operand,
    rank,
    show_shape,
    standard_op,
    static_shape,
    subgraphs,
)
from mtop.kernels.base import MtopError

_LARGEST_SHAPE_OPERAND = 256  # elements; larger constants do not steer shapes
# What ONNX's schemas call the inputs on whose values an output's shape depends.
_STEERING = {"shape", "pads", "scales", "sizes", "split", "repeats", "K", "depth", "axes"}
_STEERING |= {"starts", "ends", "steps", "start", "limit", "delta"}


@functools.cache
def schema(op_type: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def steering_inputs(node: ir.Node, opsets: dict[str, int]) -> list[ir.Value | None]:
    """The inputs whose values `infer` needs."""
    if standard_op(node) == "ConstantOfShape":
        return list(node.inputs)
    return [optional_operand(node, k) for k in _steering_places(standard_op(node), opsets[""])]


@functools.cache
def _steering_places(op_type: str, opset: int) -> list[int]:
    known = schema(op_type, opset)
    return [k for k, formal in enumerate(known.inputs if known else ()) if formal.name in _STEERING]


def infer(node: ir.Node, opsets: dict[str, int]) -> None:
    """Set the type and shape of each output, as far as they can be known."""
    for output in node.outputs:
        output.shape = None
    if subgraphs(node):
        _infer_from_subgraphs(node)
        return
    opset = opsets.get(node.domain, 1)
    inputs = [value for value in node.inputs if value is not None and value.name]
    if schema(node.op_type, opset, node.domain) is None or any(value.type is None for value in inputs):
        return
    _check_ranks(node)
    for output, (kind, shape) in zip(node.outputs, _ask_onnx(node, opset, inputs), strict=True):
        output.type, output.shape = kind or output.type, shape
    if node.outputs and node.outputs[0].shape is None and (size := _rank_despite_unknown_lengths(node)) is not None:
        node.outputs[0].shape = ir.Shape([None] * size)
    settle(node, opset)
    for output in node.outputs:
        if not all(n is None or 0 <= n < 2**63 for n in dims(output) or ()):
            shape, output.shape = output.shape, None
            raise MtopError(f"its output would have the shape {shape}")


def _check_ranks(node: ir.Node) -> None:
    """ONNX's inference lets these through, or in older releases crashes on them."""
    shapes = [dims(value) for value in node.inputs if value is not None]
    if standard_op(node) in ("Conv", "ConvTranspose"):
        ranks = {len(shape) for shape in shapes[:2] if shape is not None}
        fits = len(ranks) < 2 and min(ranks, default=3) >= 3
    elif standard_op(node) == "BatchNormalization":
        fits = len({shape for shape in shapes[1:] if shape is not None and None not in shape}) < 2
    else:
        return
    if not fits:
        raise MtopError(f"its inputs, of shapes {', '.join(map(show_shape, shapes))}, do not fit together")


def _rank_despite_unknown_lengths(node: ir.Node) -> int | None:
    """What ONNX's inference gives up on when an operand arrives at run time."""
    if standard_op(node) == "Reshape":
        length = static_shape(operand(node, 1))
        return length[0] if length and length[0] <= _LARGEST_SHAPE_OPERAND else None
    return rank(operand(node, 0)) if standard_op(node) in ("Pad", "Resize", "Slice", "Tile", "Upsample") else None


def _ask_onnx(
    node: ir.Node, opset: int, inputs: list[ir.Value]
) -> list[tuple[ir.TypeProtocol | None, ir.Shape | None]]:
    types, data = {}, {}
    for value in inputs:
        name = str(value.name)
        types[name] = onnx.TypeProto()
        ir.serde.serialize_type_into(types[name], value.type)  # type: ignore[arg-type]
        if value.shape is not None:
            ir.serde.serialize_shape_into(types[name], value.shape)
        if value.const_value is not None and value.const_value.size <= _LARGEST_SHAPE_OPERAND:
            data[name] = onnx.numpy_helper.from_array(constant(value))  # type: ignore[arg-type]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema(node.op_type, opset, node.domain),  # type: ignore[arg-type]
            ir.serde.serialize_node(node),
            types,
            data,
            opset_imports=[onnx.helper.make_opsetid(node.domain, opset)],
        )
        protos = [found.get(str(output.name), onnx.TypeProto()) for output in node.outputs]
        results = [
            (ir.serde.deserialize_type_proto_for_type(p), ir.serde.deserialize_type_proto_for_shape(p)) for p in protos
        ]
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        ValueError,
        RuntimeError,
        IndexError,
    ) as error:
        shapes = ", ".join(f"{value.name!r} {value.dtype}{value.shape or ''}" for value in inputs)
        raise MtopError(f"{str(error).splitlines()[0]} (inputs: {shapes})") from error
    return results


def type_subgraph_inputs(node: ir.Node) -> None:
    """Give a body the element types that it leaves unstated. What a Loop carries may change its lengths."""
    for body in subgraphs(node):
        for k, (inner, outer) in enumerate(zip(body.inputs, node.inputs, strict=False)):
            if inner.type is None and outer is not None:
                inner.type = outer.type
            if is_loop(node) and k >= 2 and inner.shape is not None:
                inner.shape = ir.Shape([None] * inner.shape.rank())


def _infer_from_subgraphs(node: ir.Node) -> None:
    first_result = 1 if is_loop(node) else 0  # after the condition
    bodies = [list(body.outputs)[first_result:] for body in subgraphs(node)]
    for output, *results in zip(node.outputs, *bodies, strict=False):
        output.type = results[0].type or output.type
        shapes = [dims(result) for result in results]
        if node.op_type == "If" and len(shapes) == 2:
            a, b = shapes
            if a is not None and b is not None and len(a) == len(b):
                output.shape = ir.Shape([m if m == n else None for m, n in zip(a, b, strict=True)])
