"""Layers that pool."""

import math

import onnx_ir as ir

from mtop.graph.datatypes import integer_range
from mtop.graph.edit import Editor
from mtop.graph.values import dims, operand, show_shape
from mtop.kernels.base import MtopError
from mtop.kernels.product.windows import Window
from mtop.ops.definition import Attributes
from mtop.ops.finn.declared import declare
from mtop.ops.finn.layer import bounded, choice, layer, lengths, pair
from mtop.ops.finn.patches import READER, add_per_window
from mtop.ops.quantizers import add_shift_right, add_whole
from mtop.ops.windows import TO_NCHW, TO_NHWC, add_window_sum


def _add_window_max(editor: Editor, x: ir.Value, window: Window) -> ir.Value:
    dilations = window.dilations if max(window.dilations) > 1 else None
    if dilations and editor.opset < 10:
        raise MtopError(f"a dilated window needs opset 10 or later, not {editor.opset}")
    pads = window.pads if any(window.pads) else None
    return editor.max_pool(x, kernel_shape=window.kernel, strides=window.strides, dilations=dilations, pads=pads)


def _pool(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    function = choice(a, "Function", ("MaxPool", "AccPool", "AvgPool", "QuantAvgPool"))

    def reduce(x: ir.Value, window: Window) -> ir.Value:
        declare(x, node, "input", "InputDataType")
        return _add_window_max(editor, x, window) if function == "MaxPool" else add_window_sum(editor, x, window)

    y = add_per_window(editor, operand(node, 0), a, "KernelSize", reduce)
    if function in ("MaxPool", "AccPool"):
        return y
    limits = integer_range(a["InputDataType"])
    if limits and a["AccumBits"] > 0:
        declare(y, node, "accumulator", "AccumBits", f"{'INT' if limits[0] < 0 else 'UINT'}{a['AccumBits']}")
    if function == "QuantAvgPool":
        return add_shift_right(editor, y, bounded(a, "Size", 0, 64))
    mean = editor.div(y, math.prod(a["KernelSize"]))
    return mean if a["InputDataType"] and not limits else add_whole(editor, mean, "DOWN")


def _global_sum(editor: Editor, node: ir.Node, _: Attributes) -> ir.Value:
    x = operand(node, 0)
    window = Window(tuple(lengths(x, 4, 1, 2)))
    return editor.transpose(add_window_sum(editor, editor.transpose(x, TO_NCHW), window), TO_NHWC)


def _streaming_max_pool(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x, kernel = operand(node, 0), pair(a, "PoolDim")
    sizes = lengths(x, 4, 1, 2)
    overhang = [-size % length if a["CeilMode"] else 0 for size, length in zip(sizes, kernel, strict=True)]
    if any(size + extra < length for size, extra, length in zip(sizes, overhang, kernel, strict=True)):
        raise MtopError(f"a window of {list(kernel)} does not fit an input of shape {show_shape(dims(x))}")
    window = Window(kernel, kernel, pads=(0, 0, *overhang))
    return editor.transpose(_add_window_max(editor, editor.transpose(x, TO_NCHW), window), TO_NHWC)


LAYERS = (
    layer(
        "Pool",
        _pool,
        writes="OutputDataType",
        Function=str,
        KernelSize=tuple,
        InputDataType="",
        AccumBits=0,
        Size=1,
        **READER,
    ),
    layer("GlobalAccPool", _global_sum, reads=["inputDataType"]),
    layer("StreamingMaxPool", _streaming_max_pool, reads=["dataType"], PoolDim=tuple, CeilMode=0),
)
