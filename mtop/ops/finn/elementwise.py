"""Layers that combine tensors element by element."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import integer_range
from mtop.graph.edit import Editor
from mtop.graph.values import dtype_of, operand
from mtop.kernels.base import MtopError
from mtop.ops.definition import Attributes, Op
from mtop.ops.finn.declared import declare
from mtop.ops.finn.layer import as_real, choice, layer, operands
from mtop.ops.quantizers import add_whole
from mtop.ops.simple import add_signs

Binary = Callable[[Editor, ir.Value, ir.Value], ir.Value]
# What each bit is worth in two's complement, for the integers that float32 holds without gaps.
_PLACES = np.array([*2.0 ** np.arange(24), -(2.0**24)])


def _standard(op: str) -> Binary:
    return lambda editor, a, b: editor.op(op, a, b)


def _maximum(editor: Editor, a: ir.Value, b: ir.Value) -> ir.Value:
    if editor.opset < 8:  # Max does not broadcast yet
        zeros = editor.cast(editor.op("And", editor.op("Less", a, b), np.array(False)), dtype_of(a))
        a, b = editor.add(a, zeros), editor.add(b, zeros)
    return editor.op("Max", a, b)


def _logical(op: str) -> Binary:
    return _as_number(lambda editor, a, b: editor.op(op, editor.cast(a, bool), editor.cast(b, bool)))


def _equal(editor: Editor, a: ir.Value, b: ir.Value) -> ir.Value:
    if editor.opset >= 11:  # the first whose Equal takes floats
        return editor.op("Equal", a, b)
    return editor.op("Not", editor.op("Or", editor.op("Less", a, b), editor.op("Greater", a, b)))


def _or_equal(op: str) -> Binary:
    """Older releases of onnx infer no type for LessOrEqual and GreaterOrEqual."""
    return lambda editor, a, b: editor.op("Or", editor.op(op, a, b), _equal(editor, a, b))


def _as_number(test: Binary) -> Binary:
    return lambda editor, a, b: editor.cast(test(editor, a, b), np.float32)


def _bits(editor: Editor, x: ir.Value) -> ir.Value:
    """A new last axis with a 0 or a 1 for each place."""
    shape = editor.concat([editor.shape(x), np.array([1], np.int64)], 0)
    column = editor.reshape(editor.cast(x, np.float32), shape)
    column.shape = None if x.shape is None else ir.Shape([*x.shape, 1])
    own, above = (editor.op("Floor", editor.div(column, np.float32(k * abs(_PLACES)))) for k in (1, 2))
    return editor.sub(own, editor.mul(above, 2))


def _bitwise(op: str) -> Binary:
    """ONNX has these only from opset 18."""

    def combine(editor: Editor, a: ir.Value, b: ir.Value) -> ir.Value:
        bits = _logical(op)(editor, _bits(editor, a), _bits(editor, b))
        return editor.matmul(bits, _PLACES.astype(np.float32))

    return combine


_OPERATIONS: dict[str, Binary] = {
    **{op: _standard(op) for op in ("Add", "Sub", "Mul")},
    "AbsDiff": lambda editor, a, b: editor.op("Abs", editor.sub(a, b)),
    "Max": _maximum,
    **{op: _logical(op) for op in ("And", "Or", "Xor")},
    **{f"Bitwise{op}": _bitwise(op) for op in ("And", "Or", "Xor")},
    **{op: _as_number(_standard(op)) for op in ("Less", "Greater")},
    **{f"{op}OrEqual": _as_number(_or_equal(op)) for op in ("Less", "Greater")},
    "Equal": _as_number(_equal),
}


def _sides(editor: Editor, node: ir.Node) -> tuple[ir.Value, ir.Value]:
    a, b = (as_real(editor, value) for value in operands(node)[-2:])
    return (a, b) if a.dtype == b.dtype else (editor.cast(a, np.float32), editor.cast(b, np.float32))


def _apply(name: str) -> Callable[[Editor, ir.Node, Attributes], ir.Value]:
    return lambda editor, node, _: _OPERATIONS[name](editor, *_sides(editor, node))


def _divide(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    quotient = editor.div(*_sides(editor, node))
    integers = integer_range(a["lhs_dtype"]) and integer_range(a["rhs_dtype"])
    return add_whole(editor, quotient, "DOWN") if integers else quotient


def _shift(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x, places = _sides(editor, node)
    factor = editor.op("Pow", 2, places)
    if choice(a, "direction", ("LEFT", "RIGHT")) == "LEFT":
        return editor.mul(x, factor)
    return add_whole(editor, editor.div(x, factor), "FLOOR")


def _eltwise(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    return _apply(choice(a, "eltwiseOp", ("Add", "Sub", "AbsDiff")))(editor, node, a)


def _channelwise(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    # The hardware puts the parameter on the left: cmp_le is `parameter <= x`.
    names = {"add": "Add", "mul": "Mul", "cmp_le": "GreaterOrEqual", "cmp_ge": "LessOrEqual"}
    function = choice(a, "Func", names)
    declare(operand(node, 1), node, "weights", "paramDataType")
    x, parameters = _sides(editor, node)
    y = _OPERATIONS[names[function]](editor, x, editor.reshape(parameters, [-1]))
    if function.startswith("cmp") and a["outputDataType"] == "BIPOLAR":
        return add_signs(editor, y)
    return y


def _where(editor: Editor, node: ir.Node, _: Attributes) -> ir.Value:
    if editor.opset < 9:
        raise MtopError(f"it needs opset 9 or later, not {editor.opset}")
    for value in operands(node)[1:]:
        declare(value, node, "input", "inputDataType")
    return editor.op("Where", editor.cast(operand(node, 0), bool), *_sides(editor, node))


def _elementwise(name: str, expand: Callable[[Editor, ir.Node, Attributes], ir.Value], **attributes: object) -> Op:
    return layer(f"Elementwise{name}", expand, (2,), ["lhs_dtype", "rhs_dtype"], "out_dtype", **attributes)


LAYERS = (
    *(_elementwise(name, _apply(name)) for name in _OPERATIONS),
    _elementwise("Div", _divide, lhs_dtype="", rhs_dtype=""),
    _elementwise("BitShift", _shift, direction=str),
    layer("AddStreams", _apply("Add"), (2,), ["inputDataType"] * 2),
    layer("StreamingEltwise", _eltwise, (2,), ["inputDataType0", "inputDataType1"], eltwiseOp=str),
    layer("ChannelwiseOp", _channelwise, (2,), ["inputDataType"], "outputDataType", Func="cmp_le", outputDataType=""),
    layer("HWWhere", _where, (3,), ["conditionDataType"]),
)
