"""Layers that reshape or transpose."""

import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dims, operand, show_shape
from mtop.kernels.base import MtopError
from mtop.ops.definition import Attributes, Maybe
from mtop.ops.finn.layer import add_reshape, last_axis, layer


def _reshape(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    return add_reshape(editor, operand(node, 0), a["out_shape"])


def _shuffle(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    shape, perm = a["transpose_in_shape"], a["perm"]
    if sorted(perm) != list(range(len(shape))):
        raise MtopError(f"perm {list(perm)} is no order of the axes of {show_shape(shape)}")
    return add_reshape(editor, editor.transpose(add_reshape(editor, operand(node, 0), shape), perm), a["out_shape"])


def add_swap_last_axes(editor: Editor, x: ir.Value) -> ir.Value:
    last = last_axis(x)
    if last < 1:
        raise MtopError(f"an input of shape {show_shape(dims(x))} has no two axes to swap")
    return editor.transpose(x, [*range(last - 1), last, last - 1])


def _inner_shuffle(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x, shape = operand(node, 0), a["transpose_in_shape"]
    return add_swap_last_axes(editor, x if shape is None else add_reshape(editor, x, shape))


LAYERS = (
    layer("Reshape", _reshape, (1, 2), reads=["dtype"], out_shape=tuple),
    *(layer(name, _reshape, (1, 2), ["inp_dtype"], "out_dtype", out_shape=tuple) for name in ("Squeeze", "Unsqueeze")),
    *(
        layer(name, _shuffle, reads=["data_type"], transpose_in_shape=tuple, perm=tuple, out_shape=tuple)
        for name in ("Shuffle", "OuterShuffle")
    ),
    layer("InnerShuffle", _inner_shuffle, reads=["data_type"], transpose_in_shape=Maybe(tuple)),
)
