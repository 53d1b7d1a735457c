"""Every tensor as a scaled integer, derived from quantizers and weights and never from labels."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.analysis import sums
from mtop.analysis.scaled import WRAPPED, Scaled, finite_size, roundoff
from mtop.analysis.units import common_unit, grains, is_power_of_two, unit_of_arrays
from mtop.analysis.weights import stated_scale
from mtop.graph.values import constant, dims, dtype_of, is_numeric, operand
from mtop.kernels.base import Array, DType
from mtop.ops.kinds import Elementwise, Join, Kind, MatrixProduct, Move, Pool, Product, Rowwise, elementwise, kind_of
from mtop.ops.kinds.steps import LOOKUP, THRESHOLDS
from mtop.ops.multithreshold import ThresholdNode

_APPROXIMATION = 2.0**-18  # how far onnxruntime's Sigmoid, Erf and the like may be off
_LARGEST_FILL = 2.0**12  # of real numbers, which are counted from it, and would lose their digits
_LONGEST_JOIN = 1 << 20  # that is described element by element


class Facts:
    """Looks up what each tensor holds, working it out on demand.

    `assumed` gives that of graph inputs. `expanded` may answer for the result of a custom op that has no kind.
    A tensor is opaque unless the caller `accepts` what its rule finds.
    """

    def __init__(
        self,
        assumed: Mapping[ir.Value, Scaled] | None = None,
        expanded: Callable[[ir.Value], Scaled | None] = lambda _: None,
        accepts: Callable[[ir.Value, Kind, Scaled], bool] = lambda *_: True,
    ) -> None:
        self._known, self._expanded, self._accepts = dict(assumed or {}), expanded, accepts
        self._kinds: dict[ir.Node | None, Kind | None] = {}
        self._opaque: set[ir.Value] = set()
        self._products: dict[ir.Value, tuple[Scaled, Scaled | None]] = {}  # each one's input and result

    def assuming(self, assumed: Mapping[ir.Value, Scaled]) -> "Facts":
        """Of the same graph. Behind the first quantizer little differs, so the two share their passes over weights."""
        other = Facts(assumed, self._expanded, self._accepts)
        other._products = self._products
        return other

    def _product(self, product: Product, y: ir.Value) -> Scaled | None:
        x, known = self[product.x], self._products.get(y)
        if known is None or not known[0].same_as(x):
            known = self._products[y] = x, sums.of_weights(x, product, dtype_of(y))
        return known[1]

    def __getitem__(self, value: ir.Value) -> Scaled:
        todo = [value]
        while todo:  # no recursion: graphs are deep
            top = todo[-1]
            if missing := self._unknown_sources(top):
                todo += missing
            elif todo.pop() not in self._known:
                self._known[top] = self._derive(top)
        return self._known[value]

    def _unknown_sources(self, value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        if node is None or value in self._known or value.const_value is not None or not self.kind(node):
            return []
        return [x for x in node.inputs if x is not None and x.const_value is None and x not in self._known]

    def kind(self, node: ir.Node | None) -> Kind | None:
        if node not in self._kinds:
            self._kinds[node] = kind_of(node)
        return self._kinds[node]

    def explanation(self, value: ir.Value) -> Kind | None:
        """The kind by whose rule the tensor follows from others. None if no rule holds, as where integers wrap."""
        self[value]
        return None if value in self._opaque else self.kind(value.producer())

    def _derive(self, value: ir.Value) -> Scaled:
        if is_numeric(value) and (data := constant(value)) is not None:
            return Scaled.of_data(data)
        kind = self.kind(value.producer()) if is_numeric(value) else None
        with np.errstate(all="ignore"):
            found = _RULES[type(kind)](self, kind, value) if kind else None
        if kind and found is not None and found is not WRAPPED and self._accepts(value, kind, found):
            return found
        self._opaque.add(value)
        return self._expanded(value) or _without_rule(value)


def _without_rule(value: ir.Value) -> Scaled:
    if not is_numeric(value):
        return Scaled()
    threshold = ThresholdNode.of(value.producer()) if dtype_of(value).kind == "f" else None
    levels = threshold.levels() if threshold else None  # they are known even if the thresholds are not
    return Scaled.of_dtype(dtype_of(value)) if levels is None else Scaled.of_data(levels)


def _elementwise(facts: Facts, op: Elementwise, y: ir.Value) -> Scaled | None:
    if not op.data or any(isinstance(item, np.ndarray) and not item.size for item in op.operands):
        return None
    if op.line is not None:
        return _line(facts[op.data[0]], op, dtype_of(y))
    tensors = [facts[item] for item in op.operands if isinstance(item, ir.Value)]
    if len(tensors) == 2 and op.function in (elementwise.ADD, elementwise.SUBTRACT):
        total = sums.of_two(tensors[0], tensors[1], op.function is elementwise.SUBTRACT, dtype_of(y))
        return _of_two_thresholds(facts, op, total)
    if len(tensors) == 2 and op.function is elementwise.MULTIPLY:
        return sums.of_products(tensors[0], tensors[1], 1, dtype_of(y), square=len(op.data) == 1)
    return _curved(facts, op, dtype_of(y))


def _of_two_thresholds(facts: Facts, op: Elementwise, total: Scaled) -> Scaled:
    """Thresholds on the same tensor move together, so their sum or difference reaches less than their bounds do."""

    def original(value: ir.Value) -> ir.Value:
        while isinstance(move := facts.kind(value.producer()), Move) and move.is_copy:
            value = move.x
        return value

    kinds = [facts.explanation(original(value)) for value in op.data]
    steps = [kind for kind in kinds if isinstance(kind, Elementwise) and kind.function.name == THRESHOLDS]
    if len(steps) != 2 or original(steps[0].data[0]) is not original(steps[1].data[0]) or not total.exact:
        return total
    rows = np.broadcast_arrays(*(np.asarray(step.operands[1]) for step in steps))
    tables = [np.asarray(constant(step.node.inputs[1]))[own] for step, own in zip(steps, rows, strict=True)]
    edges = np.concatenate([*tables, np.full((*rows[0].shape, 1), np.nan)], axis=-1)  # NaN reaches none
    levels = op.function.apply(
        *(step.function.apply(edges, own[..., None]) for step, own in zip(steps, rows, strict=True))
    )
    ends = [np.rint((extreme(levels, axis=-1) - total.bias) / total.scale) for extreme in (np.min, np.max)]
    low, high = np.fmax(total.low, np.minimum(*ends)), np.fmin(total.high, np.maximum(*ends))
    return Scaled.of(total.scale, total.bias, low, high, total.error, whole=True, nan=total.nan)


def _line(x: Scaled, op: Elementwise, dtype: DType) -> Scaled:
    """The whole number stays, and only its scale and bias change."""
    gain, offset = op.line or (np.ones(()), np.zeros(()))
    nan = x.nan or (not x.bounded and not gain.all())
    error = np.where(gain == 0, 0, np.abs(gain) * x.error)
    y = Scaled.of(gain * x.scale, gain * x.bias + offset, x.low, x.high, error, whole=x.whole, nan=nan)
    if op.function is elementwise.CONVERT and np.can_cast(dtype_of(op.data[0]), dtype) and dtype.kind != "f":
        return y
    if op.function is elementwise.NEGATE and dtype.kind == "f":
        return y
    constants = [item for item in op.operands if isinstance(item, np.ndarray)]
    partial = np.abs(gain) * finite_size(*x.ideal) + np.abs(offset)
    if op.function is elementwise.BATCH_NORM:
        _, bias, mean, *_ = constants
        return y.stored_as(dtype, 0, partial + np.abs(gain * mean) + np.abs(bias), roundings=8)
    # A quotient is exact only where its divisor is a power of two.
    divides_evenly = op.function is not elementwise.DIVIDE or is_power_of_two(gain)
    grain = np.minimum(grains(gain) * x.grains, grains(offset)) if divides_evenly else 0
    return y.stored_as(dtype, grain, partial)


def _curved(facts: Facts, op: Elementwise, dtype: DType) -> Scaled | None:
    function, tensors = op.function, [facts[value] for value in op.data]
    spans = {value: tuple(_spread(end, op) for end in _widened(facts[value], op)) for value in op.data}
    operands: list[Any] = [spans[x] if isinstance(x, ir.Value) else x.astype(np.float64) for x in op.operands]
    low, high = elementwise.bounds(function, operands)
    undefined = np.isnan(low) | np.isnan(high)
    low, high = np.where(undefined, -math.inf, low), np.where(undefined, math.inf, high)
    meets_nan = any(x.nan for x in tensors)
    nan = bool(undefined.any()) or (meets_nan and not _hides_nan(op, operands, dtype))
    # onnxruntime's own formula may divide infinity by itself, or multiply it by zero.
    has_own_formula = not (function.as_numpy and function.sure_of_nan)
    nan = nan or (has_own_formula and not all(x.bounded for x in tensors))
    if meets_nan and not nan:
        if function.position and not function.quantizes:
            return None  # NaN cast to an integer
        low, high = _any_result(op, operands)
    if function.lattice:
        lattice = _lookup_lattice(op) if function.name == LOOKUP else function.lattice(*operands)
        if lattice is not None:
            scale, bias = map(np.asarray, lattice)
            return _on_lattice(low, high, scale, bias, nan, dtype, function.name == LOOKUP)
    if function.picks or function is elementwise.CHOOSE:
        chosen = op.operands[1:] if function is elementwise.CHOOSE else op.operands
        kept = _picked([facts[x] if isinstance(x, ir.Value) else x for x in chosen], low, high, nan)
        return kept or (Scaled.real(low, high, nan) if dtype.kind == "f" else None)
    if dtype.kind != "f":
        return None
    slack = 0 if function.as_numpy else _APPROXIMATION * (1 + finite_size(low, high))
    return Scaled.real(low, high, nan, slack).stored_as(dtype, 0, 0, roundings=4)


def _spread(array: Array, op: Elementwise) -> Array:
    return np.reshape(array, np.shape(array) + (1,) * op.trailing)


def _widened(x: Scaled, op: Elementwise) -> tuple[Array, Array]:
    """The bounds of an operand, with room for the rounding inside a quantizer."""
    low, high = x.bounds
    if op.function.position is None or len(op.operands) == 1:
        return low, high
    zero = finite_size(op.operands[1] * op.operands[2]) if len(op.operands) > 2 else 0
    slack = 4 * roundoff(op.dtype) * (finite_size(low, high) + zero)
    return np.where(low == 0, 0.0, low - slack), np.where(high == 0, 0.0, high + slack)


def _hides_nan(op: Elementwise, operands: Sequence[Any], dtype: DType) -> bool:
    if dtype.kind != "f":
        return True
    nans = [np.asarray(math.nan) if isinstance(item, tuple) else item for item in operands]
    return op.function.quantizes and not np.isnan(op.function.apply(*nans)).any()


def _any_result(op: Elementwise, operands: Sequence[Any]) -> tuple[Array, Array]:
    """The bounds for any input at all, NaN included."""

    def given(replacement: Any) -> list[Any]:
        return [replacement() if isinstance(item, tuple) else item for item in operands]

    low, high = elementwise.bounds(op.function, given(lambda: (np.asarray(-math.inf), np.asarray(math.inf))))
    at_nan = op.function.apply(*given(lambda: np.asarray(math.nan)))
    return np.fmin(low, at_nan), np.fmax(high, at_nan)


def _lookup_lattice(op: Elementwise) -> tuple[Any, Any] | None:
    table = operand(op.node, 0)
    data = np.asarray(constant(table))
    unit = common_unit(data.reshape(1, -1).astype(np.promote_types(data.dtype, np.float32)))
    unit = stated_scale(table) if unit is None else unit
    if unit is None or unit.size != 1:
        return None
    return (unit.reshape(()), 0) if np.allclose(np.rint(data / unit), data / unit, 1e-6, 0) else None


def _on_lattice(low: Array, high: Array, scale: Array, bias: Array, nan: bool, dtype: DType, rounded: bool) -> Scaled:
    """The result of a step function. With `rounded`, it may miss its lattice by a few roundings."""
    ends = [np.where(scale == 0, 0, np.rint((end - bias) / scale)) for end in (low, high)]
    y = Scaled.of(scale, bias, np.minimum(*ends), np.maximum(*ends), 0, whole=True, nan=nan)
    is_its_own_number = (y.scale == 1).all() and not y.bias.any()
    if is_its_own_number and dtype.kind == "f" and not rounded:
        return y  # a float that was rounded to a whole number is one, however large
    partial = np.abs(scale) * finite_size(y.low, y.high) + np.abs(bias)
    may_miss = rounded and not is_power_of_two(scale)
    grain = 0 if may_miss else y.grains
    return y.stored_as(dtype, grain, partial, roundings=16 if rounded else 3)


def _picked(choices: Sequence[Scaled | Array], low: Array, high: Array, nan: bool) -> Scaled | None:
    """One of several operands, if they share a lattice. A constant that is never the result does not count."""
    tensors = [x for x in choices if isinstance(x, Scaled)]
    if not all(x.whole for x in tensors):
        return None
    anchor = tensors[0].bias if tensors else np.zeros(())
    constants = [np.where((low <= c) & (c <= high), c, anchor) for c in choices if isinstance(c, np.ndarray)]
    steps = [*(x.scale for x in tensors), *(x.bias - anchor for x in tensors), *(c - anchor for c in constants)]
    unit = unit_of_arrays(*steps)
    if unit is None:
        return None
    misfits = [np.abs(c - anchor - unit * np.rint((c - anchor) / unit)) for c in constants]
    error = functools.reduce(np.maximum, [*(x.on_lattice(unit, anchor).error for x in tensors), *misfits])
    first, last = (np.rint((end - anchor) / unit) for end in (low, high))
    return Scaled.of(unit, anchor, first, last, error, whole=True, nan=nan)


def _move(facts: Facts, move: Move, y: ir.Value) -> Scaled | None:
    x = facts[move.x]
    if move.fill is not None:
        if not abs(move.fill) < (math.inf if x.whole else _LARGEST_FILL):
            return None
        x = x.rebased(move.fill)
    carried = [move.carry(array, y) for array in x.arrays]
    if any(array is None for array in carried):
        x = _uniform([x])
        carried = list(x.arrays)
    scale, bias, low, high, error = (np.asarray(array) for array in carried)
    if move.fill is not None:
        scale, bias, error = np.nan_to_num(scale, nan=1), np.nan_to_num(bias, nan=move.fill), np.fmax(error, 0)
        padding = np.where(scale == 0, 0, (move.fill - bias) / scale)
        low, high = np.fmin(low, padding), np.fmax(high, padding)
    return Scaled.of(scale, bias, low, high, error, whole=x.whole, nan=x.nan)


def _share_lattice(parts: Sequence[Scaled]) -> bool:
    scale, bias = parts[0].scale.flat[0], parts[0].bias.flat[0]
    return all((x.scale == scale).all() and (x.bias == bias).all() for x in parts)


def _uniform(parts: Sequence[Scaled]) -> Scaled:
    """One description that fits every element, for where it is not known which goes where."""
    nan, error = any(x.nan for x in parts), max(x.error.max() for x in parts)
    scale, bias = parts[0].scale.flat[0], parts[0].bias.flat[0]
    if _share_lattice(parts):
        low, high = min(x.low.min() for x in parts), max(x.high.max() for x in parts)
        return Scaled.of(scale, bias, low, high, error, whole=all(x.whole for x in parts), nan=nan)
    low, high = min(x.ideal[0].min() for x in parts), max(x.ideal[1].max() for x in parts)
    grain = min(x.grain for x in parts)
    if grain:
        return Scaled.of(grain, 0, low / grain, high / grain, 0, whole=True, nan=nan)
    return Scaled.real(low, high, nan, error)


def _join(facts: Facts, join: Join, y: ir.Value) -> Scaled | None:
    parts, shape = [facts[value] for value in join.parts], dims(y)
    if shape and (shape[join.axis] or 0) > _LONGEST_JOIN:
        return _uniform(parts) if _share_lattice(parts) else None
    carried = [join.carry(list(arrays)) for arrays in zip(*(x.arrays for x in parts), strict=True)]
    if any(array is None for array in carried):
        return _uniform(parts)
    return Scaled.of(*carried, whole=all(x.whole for x in parts), nan=any(x.nan for x in parts))


def _rowwise(facts: Facts, op: Rowwise, y: ir.Value) -> Scaled | None:
    x, lengths = facts[op.x], [(dims(op.x) or ())[axis] for axis in op.axes]
    length = math.inf if None in lengths else math.prod(n or 0 for n in lengths)
    if y is not op.y:
        return None
    if op.does == "ranking":
        return Scaled.integers(0, int(min(length, 2**62)) - 1)
    if op.does != "normalization":
        low, high = (0, 1) if op.does == "softmax" else (-math.inf, 0)
        return Scaled.real(low, high, not x.finite, _APPROXIMATION + 4 * roundoff(dtype_of(y)))
    # A variance that cancels to nothing may come out wrong, so nothing bounds what the graph computes.
    found = Scaled.of(op.gain, op.bias, -math.sqrt(length), math.sqrt(length), math.inf, whole=False, nan=True)
    return found if np.isfinite(found.scale + found.bias).all() else None


def _matrix_product(facts: Facts, product: MatrixProduct, y: ir.Value) -> Scaled | None:
    a, b = sums.matrix_factors(facts[product.a], facts[product.b])
    return None if product.length is None else sums.of_products(a, b, product.length, dtype_of(y))


_RULES: dict[type, Callable[[Facts, Any, ir.Value], Scaled | None]] = {
    Elementwise: _elementwise,
    Move: _move,
    Join: _join,
    Product: Facts._product,
    MatrixProduct: _matrix_product,
    Pool: lambda facts, pool, y: sums.of_pool(facts[pool.x], pool, dtype_of(y)),
    Rowwise: _rowwise,
}
