"""Which elements can reach an output. Trained models have channels that meet only zero weights."""

import numpy as np
import onnx_ir as ir

from mtop.graph.part import Part
from mtop.graph.values import attribute, constant, inverse, permutation, reads, standard_op, static_shape
from mtop.kernels.base import Array
from mtop.ops import multithreshold, quantizers
from mtop.ops.ranges import RESHAPES
from mtop.ops.windows import PATCHES

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Neg", "Relu", "Clip", "Cast", "BatchNormalization")
_ALL = np.array(True)


def live_elements(part: Part) -> dict[ir.Value, Array]:
    """A mask for each tensor, which broadcasts to its shape. Where in doubt, an element is live."""
    live = dict.fromkeys(part.outputs, _ALL)
    for node in reversed(part.nodes):
        after = live.get(node.outputs[0], _ALL) if len(node.outputs) == 1 else _ALL
        for value in reads(node):
            if value.const_value is None:
                mask = _before(node, value, after)
                live[value] = mask | live[value] if value in live else mask
    return {value: _ALL if mask.all() else mask for value, mask in live.items()}


def _before(node: ir.Node, x: ir.Value, after: Array) -> Array:
    op, shape, out_shape = standard_op(node), static_shape(x), static_shape(node.outputs[0])
    if shape is None or out_shape is None or len(node.outputs) > 1 or not node.inputs:
        return _ALL
    alone = x is node.inputs[0] and x not in node.inputs[1:]
    if op in _ELEMENTWISE[:4] or (
        alone and (op in _ELEMENTWISE or multithreshold.NATIVE.defines(node) or quantizers.NATIVE.defines(node))
    ):
        return after if shape == out_shape and not attribute(node, "training_mode") else _ALL
    weights = constant(node.inputs[1]) if op in ("Conv", "MatMul", "Gemm") else None
    if not alone or (after.all() and weights is None):
        return _ALL
    after = np.broadcast_to(after, out_shape)
    if op in RESHAPES:
        return after.reshape(shape)
    if op == "Transpose":
        return after.transpose(inverse(permutation(node) or ()))
    if op in ("MaxPool", "AveragePool", "GlobalAveragePool"):
        return _channels(after, 1).reshape(-1, *[1] * (len(shape) - 2))
    if PATCHES.defines(node):
        return _channels(_channels(after, -1).reshape(-1, shape[-1]), 1)
    if weights is not None and op == "Conv":
        groups = attribute(node, "group", 1)
        used = (weights != 0).any(axis=tuple(range(2, weights.ndim))) & _channels(after, 1)[:, None]
        return _channels(used.reshape(groups, -1, used.shape[1]).swapaxes(1, 2).reshape(shape[1], -1), 0).reshape(
            -1, *[1] * (len(shape) - 2)
        )
    if weights is not None and weights.ndim == 2 and not attribute(node, "transA"):
        matrix = weights.T if attribute(node, "transB") else weights
        return _channels((matrix != 0) & _channels(after, -1), 0)
    return _ALL


def _channels(mask: Array, axis: int) -> Array:
    return np.asarray(mask.any(axis=tuple(k for k in range(mask.ndim) if k != axis % mask.ndim)))
