"""Attention, and the layers that split and merge its heads."""

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dims, operand, show_shape
from mtop.kernels.base import MtopError
from mtop.ops.definition import ANY_NUMBER, Attributes
from mtop.ops.finn.activations import add_levels
from mtop.ops.finn.declared import declare
from mtop.ops.finn.layer import add_reshape, as_real, bounded, choice, last_axis, layer, lengths, operands
from mtop.ops.finn.normalization import add_softmax
from mtop.ops.finn.shuffles import add_swap_last_axes
from mtop.ops.finn.streams import add_concat, add_split

_STAGES = ("QKMatMul", "ASoftmax", "AVMatMul")  # each may end in thresholds
_LONGEST_CAUSAL = 1 << 14  # tokens; the mask is a square


def _optional_inputs(node: ir.Node, a: Attributes) -> dict[str, ir.Value]:
    """The mask and each stage's thresholds, where the attributes ask for them."""
    names = ["mask"] if choice(a, "mask_mode", ("none", "causal", "const", "input")) in ("const", "input") else []
    names += [stage for stage in _STAGES if choice(a, f"Act{stage}", ("none", "thresholds")) == "thresholds"]
    if len(node.inputs) != 3 + len(names):
        raise MtopError(f"its mask and activations call for {3 + len(names)} inputs, not {len(node.inputs)}")
    return dict(zip(names, operands(node)[3:], strict=True))


def _masked(editor: Editor, scores: ir.Value, a: Attributes, mask: ir.Value | None) -> ir.Value:
    if a["mask_mode"] == "causal":
        queries, keys = (np.arange(bounded(a, name, 1, _LONGEST_CAUSAL)) for name in ("QLen", "KVLen"))
        mask = editor.constant(keys > queries[:, None])
    if mask is None:
        return scores
    visible = editor.cast(editor.op("Not", editor.cast(mask, bool)), np.float32)
    return editor.add(scores, editor.op("Log", visible))  # 0 or -inf


def _attention(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    extras = _optional_inputs(node, a)

    def stream(index: int, *names: str) -> ir.Value:
        return add_reshape(editor, as_real(editor, operand(node, index)), [bounded(a, name) for name in names])

    def activate(x: ir.Value, stage: str) -> ir.Value:
        declare(x, node, "accumulator", f"Acc{stage}")
        if stage not in extras:
            return x
        return add_levels(editor, x, declare(extras[stage], node, "thresholds", f"Acc{stage}"), a[f"BiasAct{stage}"])

    queries, keys = stream(0, "Heads", "QLen", "QKDim"), stream(1, "Heads", "KVLen", "QKDim")
    scores = activate(editor.matmul(queries, add_swap_last_axes(editor, keys)), "QKMatMul")
    scores = editor.mul(declare(scores, node, "output", "OutQKMatMul"), a["DequantSoftmax"])
    weights = activate(add_softmax(editor, _masked(editor, scores, a, extras.get("mask"))), "ASoftmax")
    declare(weights, node, "output", "AType")
    return activate(editor.matmul(weights, stream(2, "Heads", "KVLen", "VDim")), "AVMatMul")


def _split_heads(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value | list[ir.Value]:
    x, heads = operand(node, 0), bounded(a, "heads")
    (channels,) = lengths(x, last_axis(x) + 1, -1)
    if channels % heads:
        raise MtopError(f"cannot split an input of shape {show_shape(dims(x))} into {heads} heads")
    if a["packed"]:
        return editor.transpose(editor.reshape(x, [-1, heads, channels // heads]), [1, 0, 2])
    return add_split(editor, x, (channels // heads,) * heads)


def _merge_heads(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    streams = [declare(value, node, "input", "dtype") for value in operands(node)]
    if a["packed"]:
        heads, width = lengths(streams[0], 3, 0, 2)
        merged, channels = editor.transpose(streams[0], [1, 0, 2]), heads * width
    else:
        merged = add_concat(editor, streams)
        (channels,) = lengths(merged, last_axis(merged) + 1, -1)
    return editor.reshape(merged, [-1, channels] if a["squeezed"] else [-1, 1, channels])


_ATTENTION: Attributes = {
    **dict.fromkeys(("QLen", "KVLen", "QKDim", "VDim"), int),
    **{f"Act{stage}": "none" for stage in _STAGES},
    **{f"BiasAct{stage}": 0.0 for stage in _STAGES},
    "Heads": 1,
    "DequantSoftmax": 1.0,
    "mask_mode": "none",
}
LAYERS = (
    layer("ScaledDotProductAttention", _attention, (3, 4, 5, 6, 7), ["QType", "KType", "VType"], "OType", **_ATTENTION),
    layer("SplitMultiHeads", _split_heads, reads=["dtype"], heads=int, packed=1),
    layer("MergeMultiHeads", _merge_heads, ANY_NUMBER, packed=1, squeezed=0),
)
