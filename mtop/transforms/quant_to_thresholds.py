"""quant-to-thresholds: `Quant(x, s, z, bits)` -> `MultiThreshold(x, t) * s`, and likewise for BipolarQuant.

Each threshold is the smallest float that the quantizer's own arithmetic takes to that level. Declines for
operands that arrive at run time or vary along several axes, for float16, past the size limits, and where a
zero's sign could reach a divisor. Weight quantizers are left for fold-constants.
"""

import numpy as np
import onnx_ir as ir

from mtop.analysis.bisection import first_true
from mtop.graph.edit import Editor
from mtop.graph.values import dims, dtype_of, operand, rank
from mtop.kernels.base import Array
from mtop.kernels.threshold.quantize import quantize
from mtop.ops.kinds.broadcast import along
from mtop.ops.quantizers import BIPOLAR_QUANT, QUANT, QuantizerNode
from mtop.runtime.lowering import annotate
from mtop.transforms.context import MOST_THRESHOLDS, Context, Declined, write_threshold
from mtop.transforms.zero_sign import Reach

_MOST_BITS = 16


def run(context: Context) -> None:
    for node in context.nodes():
        if QUANT.defines(node) or BIPOLAR_QUANT.defines(node):
            try:
                quantizer = QuantizerNode.of(node)
                if quantizer is None:
                    raise Declined("its operands arrive at run time, or widen its input")
                if context.zero_signs[node.outputs[0].name] == Reach.DIVISOR and not quantizer.is_sign().all():
                    raise Declined("it can give -0, which a division further on would show")
                context.editor.rewrite(node, _convert(context.editor, quantizer))
                context.changed()
            except Declined as reason:
                context.decline(node, reason)


def _channel_axis(quantizer: QuantizerNode) -> int:
    """Declines unless one table of thresholds on that axis can stand for the quantizer."""
    x, columns, lengths = operand(quantizer.node, 0), quantizer.columns, quantizer.table.shape[1:]
    shape, channels = dims(x), columns.shape[1]
    if shape is None:
        raise Declined("the rank of its input is unknown")
    if dtype_of(x) != columns.dtype:
        raise Declined(f"it computes in {columns.dtype}, but its input is {dtype_of(x)}")
    if max(lengths, default=1) != channels:
        raise Declined("its operands vary along more than one axis")
    if not np.isfinite(columns).all() or not columns[0].all():
        raise Declined("an operand is not finite, or a scale is zero")
    if quantizer.formula.form == "int":
        bits = int(columns[2].max())
        if bits != columns[2].min():
            raise Declined("its bit width differs between channels")
        if bits > _MOST_BITS or channels << bits > MOST_THRESHOLDS:
            limits = f"{_MOST_BITS} bits and {MOST_THRESHOLDS:,} thresholds"
            raise Declined(f"{bits} bits in {channels} channels is past the limit of {limits}")
    axis = len(shape) - len(lengths) if lengths else int(len(shape) > 1)
    if channels > 1 and shape[axis] is None:
        raise Declined("the length of its channel axis is unknown")
    return axis


def _thresholds(quantizer: QuantizerNode, levels: Array) -> Array:
    """For each channel's levels but the first: the smallest input that reaches it."""
    rising = np.sign(levels[:, -1:, None] - levels[:, :1, None])  # a negative BipolarQuant falls
    targets = rising * levels[:, 1:, None]

    def reaches(points: Array) -> Array:
        found = quantize(quantizer.formula, points.reshape(len(points), -1), quantizer.columns)
        return np.asarray(rising * found.reshape(points.shape) >= targets)

    return first_true(reaches, targets.shape[:2], levels.dtype)


def _convert(editor: Editor, quantizer: QuantizerNode) -> ir.Value:
    """A count n of thresholds stands for `((stride * n + first) - zero) * scale`."""
    x, axis, (low, high) = operand(quantizer.node, 0), _channel_axis(quantizer), quantizer.integer_limits()
    size, scale, stride = rank(x) or 0, quantizer.columns[0], 1 + int(quantizer.is_sign()[0])
    first, zero = low.astype(scale.dtype), np.zeros_like(scale)
    if quantizer.formula.form == "int":
        # With a negative scale the whole numbers fall as x rises; negating both factors is exact.
        first = np.where(scale < 0, -high, low).astype(scale.dtype)
        zero, scale = np.sign(scale) * quantizer.columns[1], np.abs(scale)
    steps = np.arange(0, high[0] - low[0] + 1, stride).astype(scale.dtype)
    with np.errstate(over="ignore"):
        unscaled = (steps + first[:, None]) - zero[:, None]
        table = _thresholds(quantizer, unscaled * scale[:, None])
    # One bias if it gives the same levels; otherwise the quantizer's own steps, in its own order.
    bias, added, taken = np.float32(unscaled[0, 0]), 0 * first, 0 * zero
    if not (steps + bias.astype(steps.dtype) == unscaled).all():
        bias, added, taken = np.float32(first[0]), first - first[0], zero
    flat = size < 2  # stock qonnx needs a second axis
    y = editor.reshape(x, [1, -1]) if flat else x
    y = write_threshold(editor, y, table, axis + flat, out_scale=float(stride), out_bias=float(bias))
    y = editor.reshape(y, [-1] * size) if flat else y
    for build, numbers, neutral in ((editor.add, added, 0), (editor.sub, taken, 0), (editor.mul, scale, 1)):
        if (numbers != neutral).any():
            y = build(y, numbers[0] if (numbers == numbers[0]).all() else along(numbers, axis, size))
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
