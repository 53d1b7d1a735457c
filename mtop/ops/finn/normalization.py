"""Layers that normalize the last axis, in floats."""

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dtype_of, operand
from mtop.ops.definition import Attributes
from mtop.ops.finn.layer import as_real, last_axis, layer, lengths


def add_softmax(editor: Editor, x: ir.Value) -> ir.Value:
    return editor.op("Softmax", as_real(editor, x), axis=last_axis(x))


def _layer_norm(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x = as_real(editor, operand(node, 0))
    axis = last_axis(x)
    if editor.opset >= 17:
        ones = np.ones(lengths(x, axis + 1, axis), dtype_of(x))
        return editor.op("LayerNormalization", x, ones, axis=-1, epsilon=a["epsilon"])
    centred = editor.sub(x, editor.op("ReduceMean", x, axes=[axis]))
    variance = editor.op("ReduceMean", editor.mul(centred, centred), axes=[axis])
    return editor.div(centred, editor.op("Sqrt", editor.add(variance, a["epsilon"])))


LAYERS = (
    layer("HWSoftmax", lambda editor, node, _: add_softmax(editor, operand(node, 0)), reads=["input_data_type"]),
    layer("LayerNorm", _layer_norm, reads=["inputDataType"], epsilon=1e-5),
)
