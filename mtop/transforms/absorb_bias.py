"""absorb-bias: `MultiThreshold(x) + b` -> `MultiThreshold<out_bias + b>(x)`, and likewise for Sub.

Declines at a fork, at a graph output, for a bias that is per channel, widens the tensor or arrives at run time,
where a level would round differently, and where the datatype would grow by more than `max_bit_growth` bits.
"""

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import bit_width, smallest_datatype
from mtop.graph.values import constant, describe, dims, operand, standard_op
from mtop.kernels.base import Array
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
                context.decline(threshold.node, f"cannot absorb {describe(adder)}: {reason}")
                break
            threshold = ThresholdNode.of(absorbed.producer())
            context.changed()


def _adder(y: ir.Value) -> ir.Node | None:
    adders = (node for node in y.consumers() if standard_op(node) in ("Add", "Sub"))
    return next((node for node in adders if any(constant(value) is not None for value in node.inputs)), None)


def _bits(levels: Array) -> int:
    return bit_width(smallest_datatype(levels)) or _FLOAT_BITS


def _absorb(context: Context, threshold: ThresholdNode, adder: ir.Node, first_bits: int) -> ir.Value:
    node, y, levels = threshold.node, threshold.node.outputs[0], threshold.levels()
    flipped = adder.inputs[0] is not y
    data, shape = constant(adder.inputs[not flipped]), dims(y)
    assert data is not None and levels is not None
    if y.is_graph_output():
        raise Declined("the unbiased result is a graph output")
    if len(y.consumers()) > 1 or adder.graph is not node.graph:
        raise Declined("the unbiased result forks to other nodes")
    if (
        shape is None
        or data.ndim > len(shape)
        or any(n not in (1, m) for n, m in zip(data.shape[::-1], shape[::-1], strict=False))
    ):
        raise Declined("its broadcast may change the shape")
    number = data.flat[0]
    if (data != number).any():
        raise Declined("the bias is per channel, or NaN")
    sign, added = (1, number) if adder.op_type == "Add" else (-1, number) if flipped else (1, -number)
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
