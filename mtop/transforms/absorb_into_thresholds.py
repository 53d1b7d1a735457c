"""absorb-into-thresholds: `MultiThreshold(f(x), t)` -> `MultiThreshold(x, t')` for a monotone per-channel f.

f is a chain of Add, Sub, Mul, Div, Neg, BatchNormalization, Relu and Clip, which may pass through transposes,
reshapes and MaxPool. Where f falls, the weights before it are negated, or else a Mul by -1 stays. The chain
ends at a tensor that anything but thresholds needs. Declines where an infinite input would count differently.
"""

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import holds, label, set_label
from mtop.graph.edit import Editor
from mtop.graph.values import attribute, constant, operand, rank, sole_reader, standard_op
from mtop.kernels.base import Array
from mtop.kernels.threshold.function import multithreshold
from mtop.ops.multithreshold import MULTITHRESHOLD, ThresholdNode
from mtop.ops.ranges import PRODUCTS, Range, Ranges
from mtop.transforms.chain import APPROXIMATE, Chain
from mtop.transforms.context import Context, Declined, axis_of, replace_threshold, write_threshold
from mtop.transforms.staircase import MOST_THRESHOLDS


def run(context: Context) -> None:
    ranges = Ranges()
    for node in context.nodes():
        threshold = ThresholdNode.of(node)
        if threshold and threshold.table is not None and threshold.table.size:
            try:
                _absorb(context, threshold, threshold.table, ranges)
            except Declined as reason:
                context.decline(node, reason)


def _can_go(value: ir.Value, moves_data: bool) -> bool:
    """Whether the node that makes a value disappears once the thresholds have absorbed it."""
    if standard_op(value.producer()) in APPROXIMATE:
        return False
    if sole_reader(value):
        return True
    only_thresholds = all(MULTITHRESHOLD.defines(reader) and index == 0 for reader, index in value.uses())
    return only_thresholds and not moves_data and not value.is_graph_output()


def _absorb(context: Context, threshold: ThresholdNode, table: Array, ranges: Ranges) -> None:
    axis = axis_of(threshold)
    chain = Chain.before(operand(threshold.node, 0), axis if len(table) > 1 else None, _can_go)
    if not chain.links:
        return
    if chain.channels * table.shape[1] > MOST_THRESHOLDS or chain.channels < len(table):
        raise Declined(f"the number of channels is unknown, or needs more than {MOST_THRESHOLDS:,} thresholds")
    span, signs = ranges[chain.root], chain.directions()
    if span.size < np.inf:  # a flat channel needs its factor of 0 only to turn infinity into NaN
        signs = np.where(signs == 0, signs.dtype.type(1), signs)
    if _only_signs(chain) and (signs != 1).any():
        return
    pulled = chain.pull_back(table)
    # NaN stands for "never". Infinity suits other tools better, and is as good where the input stays finite.
    pulled = np.where(np.isnan(pulled) & ((span.size < np.inf) | (signs[:, None] == 0)), np.inf, pulled)
    _check_extremes(chain, table, signs, pulled, span)
    editor = context.editor
    new_axis = axis if chain.axis is None else chain.axis
    product = _with_signed_weights(editor, chain, signs)
    x = chain.rebuild(editor, signs if product is None else np.ones_like(signs), product)
    new = write_threshold(editor, x, pulled.astype(signs.dtype), new_axis, threshold.node)
    replace_threshold(editor, threshold.node, new)
    context.changed()


def _with_signed_weights(editor: Editor, chain: Chain, signs: Array) -> ir.Value | None:
    """`signs * root` as the product that makes the root. Negating a channel's weights negates its sum exactly."""
    root, node = chain.root, chain.root.producer()
    if (
        node is None
        or standard_op(node) not in PRODUCTS
        or not sole_reader(root)
        or signs.min() == 1
        or not signs.all()
    ):
        return None
    operands = [constant(value) for value in node.inputs[1:] if value is not None]
    channel_axis = 1 if node.op_type == "Conv" else (rank(root) or 0) - 1
    if any(data is None for data in operands) or chain.root_axis not in (None, channel_axis):
        return None
    weights, *bias = (np.asarray(data) for data in operands)
    if weights.ndim < 2 or not holds(label(operand(node, 1)), -weights):  # FINN relies on the label
        return None
    rows_first = node.op_type == "Conv" or attribute(node, "transB")
    negated = editor.constant(weights * signs.reshape(-1, *[1] * (weights.ndim - 1 if rows_first else 0)))
    set_label(negated, label(operand(node, 1)))
    product = editor.copy(node, [node.inputs[0], negated, *(data * signs for data in bias)])
    editor.created[-1].name, node.name = node.name, editor.created[-1].name
    return product


def _only_signs(chain: Chain) -> bool:
    """Whether the chain is already what this pass would leave."""
    first, *others = (link.node for link in chain.arithmetic)
    factors = [data for data in map(constant, first.inputs) if data is not None]
    return not others and first.op_type == "Mul" and bool(np.isin(factors[0], (-1, 0, 1)).all())


def _check_extremes(chain: Chain, table: Array, signs: Array, pulled: Array, span: Range) -> None:
    """The search assumes that f is monotone, but overflow times zero is NaN."""
    most = float(np.finfo(signs.dtype).max)
    ends = np.array([span.low, max(span.low, -most), min(span.high, most), span.high], signs.dtype)
    x = np.broadcast_to(ends, (len(signs), len(ends)))
    with np.errstate(invalid="ignore"):
        counts = (
            multithreshold(chain.apply(x), table, axis=0),
            multithreshold(signs[:, None] * x, pulled, axis=0),
        )
    if not np.array_equal(*counts):
        raise Declined("a huge or infinite input would become NaN on the way, and count differently")
