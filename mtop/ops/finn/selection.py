"""Layers that pick by an index, or find one."""

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dims, dtype_of, is_numeric, operand, rank, show_shape
from mtop.kernels.base import MtopError
from mtop.ops.definition import Attributes
from mtop.ops.finn.declared import declare
from mtop.ops.finn.layer import LONGEST, as_real, bounded, layer, lengths


def _lookup(editor: Editor, node: ir.Node, _: Attributes) -> ir.Value:
    table = declare(operand(node, 1), node, "weights", "EmbeddingType")
    if rank(table) != 2:
        raise MtopError(f"the embeddings must be a matrix, not of shape {show_shape(dims(table))}")
    return editor.gather(as_real(editor, table), editor.cast(operand(node, 0), np.int64), axis=0)


def _select_token(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    (tokens,) = lengths(operand(node, 0), 3, 1)
    return editor.gather(operand(node, 0), bounded(a, "TokenIndex", -tokens, tokens - 1) % tokens, 1)


def _label_select(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x, stated = operand(node, 0), node.outputs[0]
    count = bounded(a, "K", 1, (dims(x) or (None,))[-1] or LONGEST)
    if editor.opset < 10:
        labels = editor.node("TopK", [x], {"k": count}, outputs=2).outputs[1]
    else:
        labels = editor.node("TopK", [x, np.array([count], np.int64)], outputs=2).outputs[1]
    return editor.cast(labels, dtype_of(stated)) if is_numeric(stated) else labels


LAYERS = (
    layer("Lookup", _lookup, (2,), ["InputType"]),
    layer("SelectToken", _select_token, reads=["inputDataType"], TokenIndex=int),
    layer("LabelSelect", _label_select, reads=["inputDataType"], writes="outputDataType", K=int),
)
