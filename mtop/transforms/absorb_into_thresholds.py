"""absorb-into-thresholds: `MultiThreshold(f(x), t)` -> `MultiThreshold(x, t')` for a monotone per-channel f.

f is a chain of Add, Sub, Mul, Div, Neg, BatchNormalization, Relu and Clip, which may pass through transposes,
reshapes and MaxPool. Where f falls, the weights before it are negated, or else a Mul by -1 stays. The chain
ends at a tensor that anything but thresholds needs. Declines where an infinite input would count differently.
"""

import functools

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import holds, label, set_label
from mtop.graph.edit import Editor
from mtop.graph.values import constant, operand, rank, sole_reader
from mtop.kernels.base import Array
from mtop.kernels.threshold.function import multithreshold
from mtop.ops.kinds import Product, kind_of
from mtop.ops.kinds.broadcast import along
from mtop.ops.kinds.elementwise import MULTIPLY
from mtop.ops.multithreshold import MULTITHRESHOLD, ThresholdNode
from mtop.transforms.chain import Chain
from mtop.transforms.context import MOST_THRESHOLDS, Context, Declined, axis_of, replace_threshold, write_threshold


def run(context: Context) -> None:
    for node in context.nodes():
        threshold = ThresholdNode.of(node)
        if threshold and threshold.table is not None and threshold.table.size:
            try:
                _absorb(context, threshold, threshold.table)
            except Declined as reason:
                context.decline(node, reason)


def _can_go(value: ir.Value, moves_data: bool) -> bool:
    """Whether the node that makes a value disappears once the thresholds have absorbed it."""
    if sole_reader(value):
        return True
    only_thresholds = all(MULTITHRESHOLD.defines(reader) and index == 0 for reader, index in value.uses())
    return only_thresholds and not moves_data and not value.is_graph_output()


def _absorb(context: Context, threshold: ThresholdNode, table: Array) -> None:
    axis = axis_of(threshold)
    chain = Chain.before(operand(threshold.node, 0), axis if len(table) > 1 else None, _can_go)
    if not chain.links:
        return
    if chain.channels * table.shape[1] > MOST_THRESHOLDS or chain.channels < len(table):
        raise Declined(f"the number of channels is unknown, or needs more than {MOST_THRESHOLDS:,} thresholds")
    signs = chain.directions()
    if not signs.all() and context.facts[chain.root].bounded:
        signs = np.where(signs == 0, signs.dtype.type(1), signs)  # a factor of 0 only turns infinity into NaN
    if _only_signs(chain) and (signs != 1).any():
        return
    pulled = chain.pull_back(table)
    if np.isnan(pulled).any():
        # NaN stands for "never". Infinity suits other tools better, and is as good where the input stays finite.
        pulled = np.where(
            np.isnan(pulled) & (context.facts[chain.root].bounded | (signs[:, None] == 0)), np.inf, pulled
        )
    agree = functools.partial(_ends_count_alike, chain, table, signs, pulled)
    if not agree(-np.inf, np.inf) and not agree(*context.facts[chain.root].span):
        raise Declined("a huge or infinite input would become NaN on the way, and count differently")
    editor = context.editor
    new_axis = axis if chain.axis is None else chain.axis
    product = _with_signed_weights(editor, chain, signs)
    x = chain.rebuild(editor, signs if product is None else np.ones_like(signs), product)
    new = write_threshold(editor, x, pulled.astype(signs.dtype), new_axis, threshold.node)
    replace_threshold(editor, threshold.node, new)
    context.changed()


def _with_signed_weights(editor: Editor, chain: Chain, signs: Array) -> ir.Value | None:
    """`signs * root` as the product that makes the root. Negating a channel's weights negates its sum exactly."""
    if signs.min() == 1 or not signs.all() or not sole_reader(chain.root):
        return None
    kind = kind_of(chain.root.producer())
    if not isinstance(kind, Product) or kind.output_axis is None:
        return None
    node, datatype = kind.node, label(operand(kind.node, 1))
    weights, *bias = (np.asarray(constant(value)) for value in node.inputs[1:] if value is not None)
    on_its_channels = chain.root_axis in (None, (rank(chain.root) or 0) + kind.axis)
    if not on_its_channels or not holds(datatype, -weights):  # FINN relies on the label
        return None
    negated = editor.constant(weights * along(signs, kind.output_axis, weights.ndim))
    set_label(negated, datatype)
    product = editor.copy(node, [node.inputs[0], negated, *(data * signs for data in bias)])
    editor.created[-1].name, node.name = node.name, editor.created[-1].name
    return product


def _only_signs(chain: Chain) -> bool:
    """Whether the chain is already what this pass would leave."""
    first, *others = chain.arithmetic
    if others or first.function is not MULTIPLY or first.line is None:
        return False
    return bool(np.isin(first.line[0], (-1, 0, 1)).all())


def _ends_count_alike(chain: Chain, table: Array, signs: Array, pulled: Array, low: float, high: float) -> bool:
    """The search assumes that f is monotone, but overflow times zero is NaN."""
    most = float(np.finfo(signs.dtype).max)
    with np.errstate(over="ignore"):
        ends = np.array([low, max(low, -most), min(high, most), high]).astype(signs.dtype)
    x = np.broadcast_to(ends, (len(signs), len(ends)))
    with np.errstate(invalid="ignore"):
        counts = (
            multithreshold(chain.apply(x), table, axis=0),
            multithreshold(signs[:, None] * x, pulled, axis=0),
        )
    return np.array_equal(*counts)
