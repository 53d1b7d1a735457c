"""The matrix and the depthwise product, each with its thresholds."""

import math

import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dims, operand
from mtop.kernels.product.windows import Window
from mtop.ops.definition import Attributes, Maybe
from mtop.ops.finn.activations import add_levels
from mtop.ops.finn.declared import declare
from mtop.ops.finn.layer import add_reshape, layer
from mtop.ops.finn.patches import READER, add_per_window
from mtop.ops.simple import add_matches, add_signs
from mtop.ops.windows import add_window_sum


def _counts_matches(a: Attributes) -> bool:
    """Whether the hardware counts equal bits in place of summing products."""
    return bool(a["binaryXnorMode"] or a["inputDataType"] == a["weightDataType"] == "BIPOLAR")


def _factors(editor: Editor, node: ir.Node, a: Attributes, x: ir.Value) -> list[ir.Value]:
    """The input and the weights, with bits turned into the signs that they stand for."""
    factors = {
        "inputDataType": declare(x, node, "input", "inputDataType"),
        "weightDataType": declare(operand(node, 1), node, "weights", "weightDataType"),
    }
    return [
        add_signs(editor, value) if a["binaryXnorMode"] and a[datatype] != "BIPOLAR" else value
        for datatype, value in factors.items()
    ]


def _activate(editor: Editor, node: ir.Node, a: Attributes, sums: ir.Value) -> ir.Value:
    if a["noActivation"]:  # the hardware then accumulates in the output's type
        return sums
    declare(sums, node, "accumulator", "accDataType")  # the thresholds may be given a wider type
    scale, bias = (2, -1) if a["outputDataType"] == "BIPOLAR" else (1, a["ActVal"])
    return add_levels(editor, sums, operand(node, 2), bias, scale)


def _mvau(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x, weights = _factors(editor, node, a, operand(node, 0))
    shape, vectors = dims(x), a["numInputVectors"]
    row = a["MW"] or (dims(weights) or (None,))[-2:][0]
    if row and shape and (shape[-1] != row or (vectors and shape[1:-1] != vectors[1:])):
        x = editor.reshape(x, [-1, *(vectors or (1,))[1:], row])  # FINN drops the Flatten before an MVAU
    sums = add_matches(editor, x, weights) if _counts_matches(a) else editor.matmul(x, weights)
    return _activate(editor, node, a, sums)


def _vvau(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    def weigh(image: ir.Value, window: Window) -> ir.Value:
        x, weights = _factors(editor, node, a, image)
        return add_window_sum(editor, x, window, add_reshape(editor, weights, [a["Channels"], 1, *window.kernel]))

    sums = add_per_window(editor, operand(node, 0), a, "Kernel", weigh)
    if _counts_matches(a):
        sums = editor.mul(editor.add(sums, math.prod(a["Kernel"])), 0.5)
    return _activate(editor, node, a, sums)


_PRODUCT: Attributes = {
    "ActVal": 0,
    "noActivation": 0,
    "binaryXnorMode": 0,
    "inputDataType": "",
    "weightDataType": "",
    "outputDataType": "",
}
LAYERS = (
    layer("MVAU", _mvau, (2, 3), writes="outputDataType", MW=Maybe(int), numInputVectors=Maybe(tuple), **_PRODUCT),
    layer("VVAU", _vvau, (2, 3), writes="outputDataType", Kernel=tuple, **READER, **_PRODUCT),
)
