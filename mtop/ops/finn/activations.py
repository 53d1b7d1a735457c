"""Layers that turn numbers into levels."""

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import bit_width, integer_range
from mtop.graph.edit import Editor
from mtop.graph.values import constant, dims, dtype_of, is_numeric, operand
from mtop.kernels.base import MtopError
from mtop.ops.definition import Attributes
from mtop.ops.finn.declared import UNSORTED_ROW, declare
from mtop.ops.finn.layer import as_real, layer, lengths, operands
from mtop.ops.multithreshold import add_threshold, check_table
from mtop.ops.quantizers import add_whole


def add_levels(editor: Editor, x: ir.Value, table: ir.Value, bias: float, scale: float = 1) -> ir.Value:
    return add_threshold(editor, x, table, axis=-1, out_scale=float(scale), out_bias=float(bias))


def _as_searched(editor: Editor, table: ir.Value) -> ir.Value:
    """The ascending table whose counts are what a binary search of this one finds.

    The search reaches a threshold only with inputs between its two nearest ancestors in the tree, so it acts as if
    clamped between them. Counting from 1, they lie as far to either side as the lowest set bit of its position.
    """
    (steps,) = lengths(table, 2, 1)
    table = table if dtype_of(table).kind == "f" else editor.cast(table, np.float64)
    positions = np.arange(1, steps + 1)
    for distance in reversed([1 << k for k in range(steps.bit_length() - 1)]):
        for op, ancestors in (("Max", positions - distance), ("Min", positions + distance)):
            clamped = (positions & -positions == distance) & (ancestors >= 1) & (ancestors <= steps)
            table = editor.op(op, table, editor.gather(table, np.where(clamped, ancestors, positions) - 1, 1))
    return table


def _thresholding(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    table, unsorted = declare(operand(node, 1), node, "thresholds", "weightDataType"), None
    check_table(dims(table))
    if node.op_type.endswith("_rtl") and is_numeric(table):
        data = constant(table)
        if data is not None and (falls := (data[:, 1:] < data[:, :-1]).any(axis=1)).any():
            unsorted = int(falls.argmax())
        if data is None or unsorted is not None:
            table = _as_searched(editor, table)
    scale, bias = (2, 2 * a["ActVal"] - 1) if a["outputDataType"] == "BIPOLAR" else (1, a["ActVal"])
    levels = add_levels(editor, operand(node, 0), table, bias, scale)
    editor.created[-1].meta[UNSORTED_ROW] = unsorted
    return levels


def _requant(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    limits, bits = integer_range(a["outputDataType"]), bit_width(a["outputDataType"])
    if limits is None or bits is None or (limits[0] < 0 and bits == 1):
        raise MtopError(f"cannot round to the outputDataType {a['outputDataType']!r}")
    x, scale, bias = (as_real(editor, value) for value in operands(node))
    y, rounding = editor.add(editor.mul(x, scale), bias), "HALF_EVEN"
    if not node.op_type.endswith("_hls"):  # only the HLS form rounds ties to even
        y, rounding = editor.add(y, 0.5), "FLOOR"
    return add_whole(editor, y, rounding, bits, signed=limits[0] < 0, narrow=bool(a["narrow"]))


LAYERS = (
    layer("Thresholding", _thresholding, (2,), ["inputDataType"], "outputDataType", ActVal=0, outputDataType=""),
    layer("Requant", _requant, (3,), ["inputDataType"], "outputDataType", outputDataType=str, narrow=0),
)
