"""Write the terms that are sums, products, moves or maxima of others."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from mtop.analysis.terms import Maximum, Moved, Multiplied, Sum, Term, Total, Weighed
from mtop.graph.datatypes import bit_width, set_label
from mtop.graph.values import rank, static_shape
from mtop.kernels.base import Array
from mtop.ops.kinds import Join, Move
from mtop.ops.kinds.broadcast import compressed, varying_axes, with_rank
from mtop.transforms.context import write_threshold
from mtop.transforms.streamline import labels
from mtop.transforms.streamline.coded import Coded, add_line, common_divisor, divisor, evened
from mtop.transforms.streamline.draft import COUNTS_MATCHES, Draft
from mtop.transforms.streamline.wishes import counts_matches, is_padded, refuses_bipolar

_FIRST_OPSET_WITH_AXES_AS_INPUT = 13


def _bits(weights: Array) -> int:
    return bit_width(labels.of_integers(weights)) or 0


def _weighed(draft: Draft, term: Weighed, x: Coded) -> Coded:
    product, stated = term.product, term.weights(np.float32)
    if x.axes - {(rank(x.tensor) or 0) + product.axis} or (is_padded(term) and x.offset.any()):
        x = evened(draft.editor, x)
    if x.gain.size > 1 and _bits(stated * _on_inputs(term, np.sign(x.gain))) > _bits(stated):
        x = evened(draft.editor, x)
    if draft.is_bipolar_in_hardware(x.tensor) and counts_matches(term, stated):
        x = Coded(_counted(draft, x.tensor, [1], 0.0), 2 * x.gain, x.offset - x.gain)
    weights, gain = _integer_weights(term, stated, x.gain)
    signs = _wished_signs(draft, term, weights)
    weights, gain = _by_output(weights, signs), gain * signs
    y = _product(draft, term, x.tensor, weights)
    offset = np.zeros(len(stated))
    if x.offset.any():
        offset = (stated * _on_inputs(term, x.offset)).reshape(len(stated), -1).sum(axis=1, dtype=np.float64)
    if draft.for_hardware and draft.datatype(x.tensor) == labels.BINARY and counts_matches(term, weights):
        negatives = (weights < 0).reshape(len(weights), -1).sum(axis=1)
        y, offset = draft.editor.add(y, np.float32(product.on_channels(negatives))), offset - gain * negatives
        draft.editor.created[-1].meta[COUNTS_MATCHES] = True
    if draft.wishes[term].readers == 1:
        draft.unshared_sums.add(y)
    return Coded(y, compressed(product.on_channels(gain)), compressed(product.on_channels(offset)))


def _on_inputs(term: Weighed, numbers: Array) -> Array:
    """A number for each input channel, to broadcast to the weights."""
    shape, groups = term.product.weights.shape, term.product.groups
    by_group = np.broadcast_to(numbers.ravel(), groups * shape[1]).reshape(groups, -1)
    by_output = np.repeat(by_group, shape[0] // groups, axis=0) if groups > 1 else by_group
    return by_output.reshape(*by_output.shape, *[1] * (len(shape) - 2)).astype(np.float32)


def _by_output(weights: Array, factors: Array) -> Array:
    return weights if (factors == 1).all() else weights * np.float32(factors).reshape(-1, *[1] * (weights.ndim - 1))


def _integer_weights(term: Weighed, stated: Array, input_gain: Array) -> tuple[Array, Array]:
    """The weights for the input's tensor, and the gain of each of their sums."""
    unit = common_divisor(input_gain)
    if (input_gain == unit).all():
        return stated, np.full(len(stated), unit)
    weights = stated * _on_inputs(term, input_gain / unit)
    common = np.maximum(np.gcd.reduce(weights.reshape(len(weights), -1).astype(np.int64), axis=1), 1)
    return np.rint(_by_output(weights, 1 / common)), unit * common


def _wished_signs(draft: Draft, term: Weighed, weights: Array) -> Array:
    """Which outputs to negate. Unless a pool needs it, that is not worth a wider datatype."""
    wish, size, ones = draft.wishes[term], len(term.shape), np.ones(len(weights))
    if wish.signs is None or varying_axes(wish.signs, size) - {size + term.product.axis}:
        return ones
    signs = wish.signs.ravel() * ones
    return signs if wish.is_pooled or _bits(_by_output(weights, signs)) <= _bits(weights) else ones


def _counted(draft: Draft, x: ir.Value, thresholds: list[int], lowest: float) -> ir.Value:
    table = draft.editor.constant([thresholds], np.float32)
    set_label(table, labels.of_range(-1, 1))
    return write_threshold(draft.editor, x, table, min(1, (rank(x) or 1) - 1), out_bias=lowest)


def _product(draft: Draft, term: Weighed, x: ir.Value, weights: Array) -> ir.Value:
    editor, product = draft.editor, term.product
    if product.windows is None:
        weights = weights.T
    elif product.output_axis is None:
        arranged = np.empty(static_shape(product.node.inputs[1]) or (), np.float32)  # type: ignore[arg-type]
        arranged.flat[product.arrange(np.arange(arranged.size).reshape(arranged.shape))] = weights
        weights = arranged
    stored = editor.constant(weights + np.float32(0))  # no negative zeros
    set_label(stored, labels.of_integers(weights))
    y = editor.matmul(x, stored) if product.windows is None else editor.copy(product.node, [x, stored])
    return draft.named(y, term)


def _sum(draft: Draft, term: Sum, *parts: Coded) -> Coded:
    editor, offset = draft.editor, compressed(sum(x.offset for x in parts))
    if len(parts) == 1:
        return parts[0]._replace(tensor=draft.broadcast(parts[0].tensor, term))
    unit = divisor(*(x.gain for x in parts))
    if (parts[0].gain < 0).all():
        unit = -unit
    total = add_line(editor, parts[0].tensor, parts[0].gain / unit)
    for x in parts[1:]:
        build, sign = (editor.sub, -1) if (x.gain / unit < 0).all() else (editor.add, 1)
        total = build(total, add_line(editor, x.tensor, sign * x.gain / unit))
    return Coded(draft.named(total, term), unit, offset)


def _multiplied(draft: Draft, term: Multiplied, a: Coded, b: Coded) -> Coded:
    def plain(x: Coded, summed: int) -> Coded:
        is_uneven = term.as_matrices and (rank(x.tensor) or 0) + summed in x.axes
        return evened(draft.editor, x) if is_uneven or x.offset.any() else x

    a, b = plain(a, -1), plain(b, -2)
    y = (draft.editor.matmul if term.as_matrices else draft.editor.mul)(a.tensor, b.tensor)
    if term.as_matrices and draft.wishes[term].readers == 1:
        draft.unshared_sums.add(y)
    return Coded(draft.named(y, term), compressed(a.gain * b.gain))


def _pooled(term: Total | Maximum, tensor: ir.Value, gain: Array, offset: Array) -> Coded:
    """From a coding that is the same throughout each window."""
    size, axes = rank(term.pool.x) or 0, () if term.pool.keeps_axes else term.pool.axes
    return Coded(tensor, *(compressed(with_rank(array, size).squeeze(axes)) for array in (gain, offset)))


def _total(draft: Draft, term: Total, x: Coded) -> Coded:
    editor, pool, windows = draft.editor, term.pool, term.pool.windows
    if not x.axes.isdisjoint(pool.axes) or (pool.padded and x.offset.any()):
        x = evened(editor, x)
    if windows is None:
        as_input = editor.opset >= _FIRST_OPSET_WITH_AXES_AS_INPUT
        inputs, stated = ([np.array(pool.axes, np.int64)], {}) if as_input else ([], {"axes": pool.axes})
        y = editor.op("ReduceSum", x.tensor, *inputs, keepdims=int(pool.keeps_axes), **stated)
    else:
        geometry = zip(term.shape[2:], windows.strides, windows.reaches, windows.before, strict=True)
        ends = [(places - 1) * stride + reach - before for places, stride, reach, before in geometry]
        overhang = np.subtract(ends, (static_shape(x.tensor) or ())[2:])
        pads = [*windows.before, *map(int, np.maximum(overhang, 0) if windows.overhangs else windows.after)]
        ones = np.ones((term.shape[1], 1, *windows.kernel), np.float32)
        stated = {"kernel_shape": windows.kernel, "strides": windows.strides, "dilations": windows.dilations}
        y = editor.conv(x.tensor, ones, group=len(ones), pads=pads, **stated)
    return _pooled(term, draft.named(y, term), x.gain, x.offset * (pool.size or 0))


def _maximum(draft: Draft, term: Maximum, x: Coded) -> Coded:
    editor, signs = draft.editor, term.signs * (1 if term.pool.takes == "max" else -1)
    if not term.pool.keeps_axes and signs.ndim:
        signs = np.expand_dims(with_rank(signs, len(term.shape)), term.pool.axes)
    if not x.axes.isdisjoint(term.pool.axes) or (x.gain * signs < 0).any():
        x = evened(editor, x._replace(gain=x.gain * signs, offset=x.offset * signs))
        x = x._replace(gain=x.gain * signs)
    return _pooled(term, draft.mover.repeat(term.value, x.tensor), x.gain, x.offset)


def _moved(draft: Draft, term: Moved, *parts: Coded) -> Coded:
    kind, x = draft.facts.kind(term.value.producer()), parts[0]
    if not isinstance(kind, Join | Move):
        return x._replace(tensor=draft.broadcast(x.tensor, term))

    def carried(parts: Sequence[Coded]) -> list[Array | None]:
        codings = [x.gain for x in parts], [x.offset for x in parts]
        return [kind.carry(a) if isinstance(kind, Join) else kind.carry(a[0], term.value) for a in codings]

    if is_padded(term) and x.offset.any():
        parts = (evened(draft.editor, x),)
    gain, offset = carried(parts)
    if gain is None or offset is None or draft.lengths.vary(term.value, gain, offset):
        parts = tuple(Coded(add_line(draft.editor, x.tensor, x.gain, x.offset)) for x in parts)
        gain, offset = np.ones(()), np.zeros(())
    tensors = [x.tensor for x in parts]
    if isinstance(kind, Join):
        y = draft.editor.copy(kind.node, tensors)
        if draft.wishes[term].readers == 1 and not draft.unshared_sums.isdisjoint(tensors):
            draft.unshared_sums.add(y)
        return Coded(y, gain, offset)
    return Coded(draft.mover.repeat(term.value, tensors[0]), np.nan_to_num(gain, nan=1), np.nan_to_num(offset))


_RULES: dict[type[Term], Callable[..., Coded]] = {
    Weighed: _weighed,
    Sum: _sum,
    Multiplied: _multiplied,
    Total: _total,
    Maximum: _maximum,
    Moved: _moved,
}


def is_polynomial(term: Term) -> bool:
    return type(term) in _RULES


def write_polynomial(draft: Draft, term: Term, operands: Sequence[Coded]) -> Coded:
    """`operands` give the numbers that the term reads, with its factors and offsets."""

    def usable(x: Coded) -> Coded:
        if refuses_bipolar(term) and draft.is_bipolar_in_hardware(x.tensor):
            return x._replace(tensor=_counted(draft, x.tensor, [1, 1], -1.0))
        return x

    return _RULES[type(term)](draft, term, *map(usable, operands))
