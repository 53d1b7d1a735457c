"""How far float rounding could move the result of a link, in this graph or in a rewritten one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mtop.analysis.links import Ordered
from mtop.analysis.scaled import finite_size
from mtop.graph.values import dtype_of
from mtop.kernels.base import Array, DType
from mtop.ops.kinds import Elementwise, elementwise
from mtop.ops.kinds.elementwise import Interval

ULPS = 4  # how far one op, and its counterpart in a rewritten graph, may round
_APPROXIMATE_ULPS = 16
_MOST_STEPS_IN_REACH = 2.0**16


class Span(NamedTuple):
    """A link's least and greatest result at some points."""

    ends: Interval
    exact: Array  # where the number and all before it fit their type, so that nothing was rounded
    flat: Array = np.asarray(False)  # where it follows from a plateau alone
    is_tie: Array = np.asarray(False)  # where a quantizer meets an exact number exactly on a boundary


def span_of(link: Ordered, rows: Array, earlier: Sequence[Span], unit: float) -> Span:
    """`unit` is the share of a number by which one op may move it.

    A plateau is one float for a whole range of the root. Doubt there would excuse any difference in all that range.
    """
    op, operands = link.op, link.given([span.ends for span in earlier], rows)
    exact, flat = link.in_all_sources([s.exact for s in earlier]), link.in_all_sources([s.flat for s in earlier])
    is_plateau = is_tie = np.asarray(False)
    if op.function.lattice is None:
        ends = elementwise.bounds(op.function, operands)
        is_plateau = link.is_plateau(rows, ends[0]) & (ends[0] == ends[1])
        ends, exact = _through_arithmetic(op, operands, ends, exact, unit * ~is_plateau)
    else:
        ends, is_tie = _through_step_function(op, operands, exact, unit)
        ends = link.stored(ends[0]), link.stored(ends[1])
    points = [x[0] if isinstance(x, tuple) else x for x in operands]
    low, high = (link.as_run_at(flat, points, end) for end in ends)
    return Span((low, high), exact if op.function.lattice is None else low == high, flat | is_plateau, is_tie)


def widened(span: Interval, slack: Any, exact: Any) -> Interval:
    slack = np.where(exact, 0.0, slack)
    return span[0] - slack, span[1] + slack


def _size(operand: Interval | Array) -> Array:
    return finite_size(*operand) if isinstance(operand, tuple) else finite_size(operand)


def _fits(numbers: Array, dtype: DType) -> Array:
    return np.asarray(numbers.astype(dtype) == numbers) if dtype.kind == "f" else np.asarray(True)


def _through_arithmetic(
    op: Elementwise, operands: list[Any], y: Interval, exact: Array, unit: Array
) -> tuple[Interval, Array]:
    if op.function.picks or op.function is elementwise.CHOOSE:
        return y, exact
    size = _size(y)
    if op.function in (elementwise.ADD, elementwise.SUBTRACT):
        size = sum(map(_size, operands), np.zeros(()))
    elif op.function is elementwise.BATCH_NORM:
        x, gain, bias, mean, variance, epsilon = operands
        size = 2 * (np.abs(gain) / np.sqrt(variance + epsilon) * (_size(x) + np.abs(mean)) + np.abs(bias))
    elif not op.function.as_numpy:
        size = (size + 1) * _APPROXIMATE_ULPS / ULPS
    exact = exact & _fits(y[0], dtype_of(op.node.outputs[0])) & op.function.as_numpy
    return widened(y, unit * size, exact), exact


def _through_step_function(op: Elementwise, operands: list[Any], exact: Array, unit: float) -> tuple[Interval, Array]:
    """The results, and where an exact input lies exactly on a boundary."""
    function, reach, on_boundary = op.function, np.zeros(()), np.asarray(False)
    if function.position is not None:
        position = np.asarray(function.position(operands[0][0], *operands[1:]))
        exact = exact & _fits(position, op.dtype)
        on_boundary = exact & (2 * position == np.rint(2 * position))
    if function.quantizes and function.position is not None:
        # Thresholds that are computed as lowest + k * scale carry the rounding error of the whole range.
        extremes = elementwise.bounds(function, [(np.asarray(-math.inf), np.asarray(math.inf)), *operands[1:]])
        in_steps = 1 if dtype_of(op.node.outputs[0]).kind != "f" else np.abs(operands[1])
        steps = np.minimum(np.maximum(-extremes[0], extremes[1]) / in_steps, _MOST_STEPS_IN_REACH)
        reach = np.abs(operands[1]) * np.where(np.isnan(steps) | (steps < 2), 0, steps)
    spans = {id(x): widened(x, unit * (_size(x) + reach), exact) for x in operands if isinstance(x, tuple)}
    if function.bounds:  # an index does not round
        spans = {}
    return elementwise.bounds(function, [spans.get(id(x), x) for x in operands]), on_boundary
