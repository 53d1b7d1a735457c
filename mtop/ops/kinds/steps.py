"""Elementwise ops that are step functions: quantizers, thresholds, rounding, comparisons and lookups."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.values import attribute, constant, dims, dtype_of, operand, optional_operand, rank
from mtop.kernels.base import Array, MtopError
from mtop.kernels.threshold.quantize import Formula, quantize
from mtop.kernels.threshold.thresholds import result_dtype
from mtop.ops.kinds.broadcast import along, with_rank
from mtop.ops.kinds.elementwise import CONVERT, Elementwise, Function, Interval, plain
from mtop.ops.kinds.moves import gathered_axis
from mtop.ops.multithreshold import ThresholdNode
from mtop.ops.quantizers import QuantizerNode

LOOKUP, THRESHOLDS = "lookup", "thresholds"  # the names of functions that hold a table


def count_reached(x: Array, table: Array, rows: Array) -> Array:
    """How many numbers in row `rows` of a sorted table are at most x. NaN reaches none, and none reaches NaN."""
    if len(table) == 1:
        return np.where(x == x, np.searchsorted(table[0], x, "right"), np.zeros(np.shape(rows), np.intp))
    steps, flat = table.shape[1], table.ravel()
    before = np.asarray(rows, np.intp) * steps - 1
    count = np.zeros(np.broadcast_shapes(np.shape(x), before.shape), np.intp)
    for power in reversed(range(steps.bit_length())):
        tried = np.minimum(count + (1 << power), steps)
        count = np.where(x >= flat[before + tried], tried, count)
    return count


def _whole_numbers(name: str, apply: Callable[..., Any], **traits: Any) -> Function:
    return Function(name, lambda *x: np.asarray(apply(*x), np.result_type(*x)), lattice=lambda *_: (1, 0), **traits)


_comparison = functools.partial(_whole_numbers, ignores_zero_sign=True)


def _read_threshold(threshold: ThresholdNode) -> Elementwise | None:
    x = operand(threshold.node, 0)
    try:
        axis = threshold.axis()
    except MtopError:  # reported where the node is lowered
        return None
    if threshold.table is None or not (axis or len(threshold.table) == 1):
        return None
    table, real = threshold.table, result_dtype(dtype_of(x)).type
    ascending = functools.cache(lambda: np.sort(table, axis=1))

    def apply(x: Array, rows: Array) -> Any:
        return count_reached(x, ascending(), rows).astype(real) * real(threshold.scale) + real(threshold.bias)

    lattice = float(real(threshold.scale)), float(real(threshold.bias))
    function = Function(THRESHOLDS, apply, lattice=lambda *_: lattice, quantizes=True)
    rows = along(np.arange(len(table)), axis.number, rank(x) or 0) if axis and len(table) > 1 else np.asarray(0)
    return Elementwise(threshold.node, function, [x, rows], broadcasts=False)


def _quantize(formula: Formula, x: Array, *operands: Array) -> Array:
    """The kernel takes rows of data that share their operands."""
    shape, dtype = np.broadcast_shapes(*map(np.shape, (x, *operands))), np.promote_types(np.result_type(x), np.float32)
    lengths = with_rank(np.broadcast_arrays(*operands)[0], len(shape)).shape
    split = max((axis + 1 for axis, length in enumerate(lengths) if length != 1), default=0)
    leading = (*shape[:split], *[1] * (len(shape) - split))
    columns = np.array([np.broadcast_to(array, leading).ravel() for array in operands], dtype)
    rows = np.broadcast_to(x, shape).astype(dtype).reshape(math.prod(leading), math.prod(shape[split:]))
    return quantize(formula, rows, columns).reshape(shape) if rows.size else rows.reshape(shape)


def _quantizer_lattice(formula: Formula, _: Any, scale: Array, *others: Array) -> tuple[Any, Any] | None:
    if formula.form == "float":
        return None
    if formula.form == "bipolar":
        return 2 * scale, -scale
    zero = others[0]
    if formula.form == "rescale":
        factor = 2.0 ** np.rint(np.log2(others[2] / scale))
        return others[2], -zero / factor * others[2]
    is_sign = (others[1] == 1) & (formula.form == "int" and formula.signed)
    return np.where(is_sign, 2 * scale, scale), -(zero + is_sign) * scale


@functools.cache
def _quantizer(formula: Formula) -> Function:
    def position(x: Array, scale: Array, zero: Any = 0, *_: Any) -> Any:
        return x if formula.form == "bipolar" else x / scale + (0 if formula.form == "float" else zero)

    apply, lattice = functools.partial(_quantize, formula), functools.partial(_quantizer_lattice, formula)
    return Function(f"quantizer {tuple(formula)}", apply, lattice=lattice, position=position, quantizes=True)


def read_custom(node: ir.Node) -> Elementwise | None:
    if threshold := ThresholdNode.of(node):
        return _read_threshold(threshold)
    quantizer = QuantizerNode.of(node)
    if quantizer is None or not np.isfinite(quantizer.table[:4]).all() or not quantizer.table[0].all():
        return None
    operands = [np.asarray(row) for row in quantizer.table]
    return Elementwise(node, _quantizer(quantizer.formula), [operand(node, 0), *operands])


def _scale_and_zero(node: ir.Node) -> list[Array] | None:
    """Those of QuantizeLinear or DequantizeLinear, on their axis."""
    stated, size = optional_operand(node, 2), rank(operand(node, 0))
    scale, zero = constant(node.inputs[1]), np.zeros(()) if stated is None else constant(stated)
    by_blocks = attribute(node, "block_size")
    if scale is None or zero is None or by_blocks or zero.dtype.kind not in "iuf":
        return None
    if scale.size > 1 and size is None:
        return None
    axis = attribute(node, "axis", 1)
    return [along(a, axis, size or 0) if a.size > 1 else a.reshape(()) for a in (scale, zero.astype(np.float64))]


def _read_quantize(node: ir.Node) -> Elementwise | None:
    operands, dtype = _scale_and_zero(node), dtype_of(node.outputs[0])
    if operands is None or dtype.kind not in "iu" or not (np.isfinite(operands[0]) & (operands[0] != 0)).all():
        return None
    limits = [np.asarray(float(limit)) for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max)]
    return Elementwise(node, _QUANTIZE, [operand(node, 0), *operands, *limits], broadcasts=False)


def _read_dequantize(node: ir.Node) -> Elementwise | None:
    operands = _scale_and_zero(node)
    return Elementwise(node, _DEQUANTIZE, [operand(node, 0), *operands], broadcasts=False) if operands else None


def _read_cast(node: ir.Node) -> Elementwise:
    source, target = dtype_of(operand(node, 0)).kind, dtype_of(node.outputs[0]).kind
    to_number = TRUNCATE if source == "f" and target != "f" else CONVERT
    function = _IS_NONZERO if target == "b" else to_number
    return Elementwise(node, function, [operand(node, 0)])


def read_lookup(node: ir.Node) -> Elementwise | None:
    """An embedding: each column of its table is a step function of the index."""
    table = constant(node.inputs[0]) if gathered_axis(node) == 0 else None
    if table is None or not table.size or not table.ndim or dims(operand(node, 1)) is None:
        return None
    matrix = table.reshape(len(table), -1)

    def valid(index: Array) -> Array:
        return np.asarray(np.clip(np.rint(index), -len(matrix), len(matrix) - 1), np.intp)

    def apply(index: Array, column: Array) -> Any:
        return matrix[valid(index), np.asarray(column, np.intp)]

    def bounds(index: Interval, column: Array) -> Interval:
        one, only = valid(index[0]) == valid(index[1]), apply(index[0], column)
        least, most = (np.where(one, only, end[np.asarray(column, np.intp)]) for end in extremes())
        return least.astype(np.float64), most.astype(np.float64)

    extremes = functools.cache(lambda: (matrix.min(axis=0), matrix.max(axis=0)))
    function = Function(LOOKUP, apply, bounds=bounds, lattice=lambda *_: None)
    columns = np.arange(matrix.shape[1]).reshape(table.shape[1:])
    return Elementwise(node, function, [operand(node, 1), columns], broadcasts=False, trailing=table.ndim - 1)


def _read_shift(node: ir.Node) -> Elementwise | None:
    """To the left it may wrap, and past the type's width processors differ."""
    bits = constant(node.inputs[1])
    is_plain = attribute(node, "direction") == "RIGHT" and bits is not None and (bits < 8 * bits.itemsize).all()
    return plain(_SHIFT)(node) if is_plain else None


_SHIFT = _whole_numbers("shift", lambda x, bits: np.floor(x / 2.0**bits))
_QUANTIZE = _whole_numbers(
    "quantize",
    lambda x, scale, zero, low, high: np.clip(np.rint(x / scale) + zero, low, high),
    position=lambda x, scale, *_: x / scale,
    quantizes=True,
)
_DEQUANTIZE = Function("dequantize", lambda x, scale, zero: (x - zero) * scale, lambda _, s, zero: (s, -zero * s))
TRUNCATE = _whole_numbers("truncate", np.trunc, position=lambda x: x)
_IS_NONZERO = _whole_numbers("is nonzero", lambda x: x != 0, turns=lambda _: (0.0,))

READERS: dict[str, Callable[[ir.Node], Elementwise | None]] = {
    "QuantizeLinear": _read_quantize,
    "DequantizeLinear": _read_dequantize,
    "Cast": _read_cast,
    "Floor": plain(_whole_numbers("floor", np.floor, position=lambda x: x)),
    "Ceil": plain(_whole_numbers("ceil", np.ceil, position=lambda x: x)),
    "Round": plain(_whole_numbers("round", np.rint, position=lambda x: x)),
    "BitShift": _read_shift,
    "Sign": plain(_whole_numbers("sign", np.sign, position=lambda x: x)),
    "Less": plain(_comparison("less", np.less)),
    "LessOrEqual": plain(_comparison("at most", np.less_equal)),
    "Greater": plain(_comparison("greater", np.greater)),
    "GreaterOrEqual": plain(_comparison("at least", np.greater_equal)),
    "Equal": plain(_comparison("equal", np.equal, turns=lambda a, b: (a, b))),
    "Not": plain(_whole_numbers("not", np.logical_not)),
    "And": plain(_whole_numbers("and", np.logical_and)),
    "Or": plain(_whole_numbers("or", np.logical_or)),
    "Xor": plain(_whole_numbers("xor", np.logical_xor)),
}
