"""quant-to-thresholds: `Quant(x, s, z, bits)` -> `MultiThreshold(x, t) * s`, and likewise for BipolarQuant.

Each threshold is the smallest float that the quantizer's own arithmetic takes to that level. Declines for
operands that arrive at run time or vary along several axes, for float16, past the size limits, and where a
zero's sign could reach a divisor. Weight quantizers are left for fold-constants.
"""

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dims, dtype_of, operand, rank
from mtop.kernels.base import Array
from mtop.ops.quantizers import BIPOLAR_QUANT, QUANT, QuantizerNode
from mtop.runtime.lowering import annotate
from mtop.transforms.context import Context, Declined, write_threshold
from mtop.transforms.staircase import Lattice, Staircase
from mtop.transforms.zero_sign import Reach, zero_sign_reach


def run(context: Context) -> None:
    reach = zero_sign_reach(context.editor.model.graph)
    for node in context.nodes():
        if QUANT.defines(node) or BIPOLAR_QUANT.defines(node):
            try:
                quantizer = QuantizerNode.of(node)
                if quantizer is None:
                    raise Declined("its operands arrive at run time, or widen its input")
                if reach[node.outputs[0].name] == Reach.DIVISOR and not quantizer.is_sign().all():
                    raise Declined("it can give -0, which a division further on would show")
                context.editor.rewrite(node, _convert(context.editor, quantizer))
                context.changed()
            except Declined as reason:
                context.decline(node, reason)


def _convert(editor: Editor, quantizer: QuantizerNode) -> ir.Value:
    stairs, lattice, x = Staircase.of_quantizer(quantizer), Lattice.of(quantizer), operand(quantizer.node, 0)
    size, axis, shape = rank(x) or 0, stairs.axis, dims(x) or ()
    if len(stairs.thresholds) > 1 and shape[axis] is None:
        raise Declined("the length of its channel axis is unknown")

    def spread(numbers: Array) -> Array:
        same = (numbers == numbers[0]).all()
        return np.asarray(numbers[0]) if same else numbers.reshape(-1, *[1] * (size - 1 - axis))

    # One bias if it gives the same levels; otherwise the quantizer's own steps, in its own order.
    steps, unscaled = (
        lattice.stride * np.arange(lattice.levels, dtype=lattice.first.dtype),
        lattice.unscaled(),
    )
    bias, added, taken = np.float32(unscaled[0, 0]), 0 * lattice.first, 0 * lattice.zero
    if not (steps + bias.astype(steps.dtype) == unscaled).all():
        bias, added, taken = np.float32(lattice.first[0]), lattice.first - lattice.first[0], lattice.zero
    flat = size < 2  # stock qonnx needs a second axis
    y = editor.reshape(x, [1, -1]) if flat else x
    y = write_threshold(
        editor, y, stairs.thresholds, axis + flat, out_scale=float(lattice.stride), out_bias=float(bias)
    )
    y = editor.reshape(y, [-1] * size) if flat else y
    for op, numbers, neutral in (("Add", added, 0), ("Sub", taken, 0), ("Mul", lattice.scale, 1)):
        if (numbers != neutral).any():
            y = editor.op(op, y, spread(numbers))
    return y


def with_nan_as_lowest_level(model: ir.Model) -> None:
    """Make each Quant take NaN as thresholds do: the reference for a graph that feeds one NaN."""
    annotate(model)
    context = Context(Editor(model))
    for node in context.nodes():
        if QUANT.defines(node) and context.editor.opset >= 9 and dtype_of(x := operand(node, 0)).kind == "f":
            node.replace_input_with(
                0, context.editor.op("Where", context.editor.op("IsNaN", x), np.array(-np.inf, dtype_of(x)), x)
            )
