"""Ops that are a line or two of standard ops."""

import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dims, operand
from mtop.kernels.base import MtopError
from mtop.ops.definition import Attributes, Op


def add_matches(editor: Editor, a: ir.Value, b: ir.Value) -> ir.Value:
    """For matrices of -1 and +1: the number of equal entries in each row and column."""
    length = (dims(a) or (None,))[-1] or (dims(b) or (None,))[-2:][0]
    if length is None:
        raise MtopError("the length of its rows is unknown")
    return editor.op("Mul", editor.op("Add", editor.op("MatMul", a, b), length), 0.5)


def add_xnor_popcount(editor: Editor, a: ir.Value, b: ir.Value) -> ir.Value:
    a, b = (editor.op("Sub", editor.op("Mul", bits, 2), 1) for bits in (a, b))
    return add_matches(editor, a, b)


def pass_through(editor: Editor, node: ir.Node, _: Attributes) -> list[ir.Value]:
    return [operand(node, 0)] * len(node.outputs)


XNOR_POPCOUNT = Op(
    ("XnorPopcountMatMul",),
    lambda editor, node, _: add_xnor_popcount(editor, operand(node, 0), operand(node, 1)),
    (2,),
)
DEBUG_MARKER = Op(("DebugMarker",), pass_through, attributes={"export_debug_name": ""})
