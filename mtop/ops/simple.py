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
    return editor.mul(editor.add(editor.matmul(a, b), length), 0.5)


def add_signs(editor: Editor, bits: ir.Value) -> ir.Value:
    """-1 for each 0, and +1 for each 1."""
    return editor.sub(editor.mul(bits, 2), 1)


def _xnor_popcount(editor: Editor, node: ir.Node, _: Attributes) -> ir.Value:
    return add_matches(editor, add_signs(editor, operand(node, 0)), add_signs(editor, operand(node, 1)))


def pass_through(editor: Editor, node: ir.Node, _: Attributes) -> list[ir.Value]:
    return [operand(node, 0)] * len(node.outputs)


XNOR_POPCOUNT = Op(("XnorPopcountMatMul",), _xnor_popcount, (2,))
DEBUG_MARKER = Op(("DebugMarker",), pass_through, attributes={"export_debug_name": ""})
