"""absorb-bias: `MultiThreshold(x) + b` -> `MultiThreshold<out_bias + b>(x)`, and likewise for Sub.

Declines at a fork, at a graph output, for a bias that is per channel or widens the tensor, where a level would round
differently, and where the datatype would grow by more than `max_bit_growth` bits.
"""

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import bit_width, smallest_datatype
from mtop.graph.values import constant, describe, dims, operand
from mtop.kernels.base import Array
from mtop.ops.kinds import Elementwise, kind_of
from mtop.ops.kinds.broadcast import may_widen
from mtop.ops.kinds.elementwise import ADD, SUBTRACT
from mtop.ops.multithreshold import ThresholdNode
from mtop.transforms.context import Context, Declined, axis_of, replace_threshold, write_threshold

_FLOAT_BITS = 32


def run(context: Context) -> None:
    for node in context.nodes():
        threshold = ThresholdNode.of(node)
        levels = threshold.levels() if threshold else None
        while threshold and levels is not None and (adder := _adder(threshold.node.outputs[0])):
            try:
                absorbed = _absorb(context, threshold, adder, _bits(levels))
            except Declined as reason:
                context.decline(threshold.node, f"cannot absorb {describe(adder.node)}: {reason}")
                break
            threshold = ThresholdNode.of(absorbed.producer())
            context.changed()


def _adder(y: ir.Value) -> Elementwise | None:
    """A reader that adds or subtracts a constant."""
    kinds = (kind for kind in map(kind_of, y.consumers()) if isinstance(kind, Elementwise))
    adders = (kind for kind in kinds if kind.function in (ADD, SUBTRACT))
    return next((kind for kind in adders if any(isinstance(item, np.ndarray) for item in kind.operands)), None)


def _bits(levels: Array) -> int:
    return bit_width(smallest_datatype(levels)) or _FLOAT_BITS


def _absorb(context: Context, threshold: ThresholdNode, op: Elementwise, first_bits: int) -> ir.Value:
    node, y, levels = threshold.node, threshold.node.outputs[0], threshold.levels()
    adder, flipped = op.node, op.operands[0] is not y
    data, shape = constant(adder.inputs[0 if flipped else 1]), dims(y)
    assert data is not None and levels is not None
    if y.is_graph_output():
        raise Declined("the unbiased result is a graph output")
    if len(y.consumers()) > 1 or adder.graph is not node.graph:
        raise Declined("the unbiased result forks to other nodes")
    if shape is None or may_widen(data, shape):
        raise Declined("its broadcast may change the shape")
    number = data.flat[0]
    if (data != number).any():
        raise Declined("the bias is per channel, or NaN")
    sign, added = (1, number) if op.function is ADD else (-1, number) if flipped else (1, -number)
    with np.errstate(all="ignore"):
        wanted = levels.dtype.type(sign) * levels + added
        scale, bias = sign * threshold.scale, float(np.float32(wanted[0]))
    if not np.isfinite(wanted).all() or not np.array_equal(threshold.levels(scale, bias), wanted):  # type: ignore[arg-type]
        raise Declined("a level would round differently")
    if context.max_bit_growth is not None and _bits(wanted) - first_bits > context.max_bit_growth:
        raise Declined(f"the datatype would grow from {first_bits} bits to {smallest_datatype(wanted)}")
    changes = {"out_bias": bias} if sign == 1 else {"out_bias": bias, "out_scale": scale}
    new = write_threshold(
        context.editor.at(adder), operand(node, 0), node.inputs[1], axis_of(threshold), node, **changes
    )
    return replace_threshold(context.editor, node, new, instead_of=adder)
