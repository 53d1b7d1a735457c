"""A chain of elementwise ops as a function of one number, its root, with a row of constants for each channel.

A curve is computed as the graph computes it wherever that is certain: from an exact root, and after a step function.
Elsewhere it is computed in float64, which stands for exact arithmetic.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mtop.analysis.scaled import finite_size, roundoff
from mtop.analysis.stairs import MOST_JUMPS, Grid, Stairs, tabulate
from mtop.graph.values import dtype_of
from mtop.kernels.base import Array, DType
from mtop.kernels.process import cached
from mtop.ops.kinds import Elementwise, elementwise
from mtop.ops.kinds.broadcast import compressed
from mtop.ops.kinds.elementwise import Interval

_ULPS = 4  # how far one op, and its counterpart in a rewritten graph, may round
_APPROXIMATE_ULPS = 16
_MOST_STEPS_IN_REACH = 2.0**16
_MOST_ROW_JUMPS = 1 << 20  # a row is compared in one piece
_MOST_PLAIN_POINTS = 1 << 20  # to tabulate a curve that is no step function


@dataclass(frozen=True, eq=False)
class Start:
    """The tensor that a chain starts at is `scale * root + bias`. The arrays have a number for each row."""

    scale: Array
    bias: Array
    low: Array
    high: Array
    dtype: DType
    whole: bool
    exact: bool


class Earlier(NamedTuple):
    """An operand that the chain itself made. `rows` maps a link's rows to that one's, unless they are the same."""

    link: "Link | Start"
    rows: Array | None = None

    def in_rows(self, rows: Array) -> tuple["Link | Start", Array]:
        return self.link, rows if self.rows is None else self.rows[rows]


@dataclass(frozen=True, eq=False)
class Link:
    op: Elementwise
    operands: Sequence[Earlier | Array]  # a constant is one number, or one for each row


class _Step(NamedTuple):
    """A link in running order. An integer operand is an earlier step, where 0 is the start."""

    op: Elementwise
    operands: list[int | Array]

    @property
    def sources(self) -> list[int]:
        return list(dict.fromkeys(item for item in self.operands if isinstance(item, int)))

    def given(self, results: Sequence[Any], rows: Array) -> list[Any]:
        return [results[item] if isinstance(item, int) else _column(item, rows) for item in self.operands]


class Doubt(NamedTuple):
    """What float rounding could make of some points."""

    low: Array
    high: Array
    nominal: Array  # what they give without it
    is_tie: Array  # whether a quantizer meets a point exactly on a boundary, with nothing rounded before


def _column(numbers: Array, rows: Array) -> Array:
    return numbers[rows, None] if numbers.ndim else numbers


def _in_rows(numbers: Array, rows: Array) -> Array:
    return compressed(numbers[rows] if numbers.ndim else numbers)


def _stored(y: Any, op: Elementwise) -> Array:
    dtype = dtype_of(op.node.outputs[0])
    return np.asarray(np.asarray(y, dtype) if dtype.kind == "f" else y, np.float64)


def _in_running_order(last: Link | Start, rows: Array) -> tuple[Start, Array, list[_Step]]:
    """The start, its row for each of these, and the links with their constants in these rows."""
    numbers: dict[tuple[Link | Start, bytes], int] = {}
    steps: list[_Step] = []
    todo = [(last, rows)]

    def key(link: Link | Start, own: Array) -> tuple[Link | Start, bytes]:
        return link, own.tobytes()

    while todo:  # no recursion: chains may be long
        link, own = todo[-1]
        if isinstance(link, Start):
            start, start_rows, numbers[key(*todo.pop())] = link, own, 0
            continue
        earlier = [item.in_rows(own) for item in link.operands if isinstance(item, Earlier)]
        if missing := [item for item in earlier if key(*item) not in numbers]:
            todo += missing
        elif key(*todo.pop()) not in numbers:
            operands = [
                numbers[key(*item.in_rows(own))] if isinstance(item, Earlier) else _in_rows(item, own)
                for item in link.operands
            ]
            steps.append(_Step(link.op, operands))
            numbers[key(link, own)] = len(steps)
    return start, start_rows, steps


class Curve:
    """Gives `(result - bias) / scale`, which is an integer if `gives_whole`. Points have the shape (rows, n)."""

    def __init__(self, last: Link | Start, rows: Array, scale: Array, bias: Array, gives_whole: bool) -> None:
        start, own, self._steps = _in_running_order(last, rows)
        self._start, self._gain, self._offset = start, start.scale[own], start.bias[own]
        self.low, self.high, self.whole, self.exact = start.low[own], start.high[own], start.whole, start.exact
        self._scale, self._bias, self.gives_whole = np.where(scale == 0, 1, scale), bias, gives_whole
        self.rows, self._last, self._last_rows = np.arange(len(rows)), last, rows

    def of_start(self, low: float, high: float) -> "Curve":
        """The same chain as the graph computes it, of the floats that its first tensor holds between these bounds."""
        curve = Curve(self._last, self._last_rows, self._scale, self._bias, self.gives_whole)
        curve._gain, curve._offset, curve.low, curve.high = (np.full(len(self.rows), x) for x in (1.0, 0.0, low, high))
        curve.whole, curve.exact = False, True
        return curve

    @property
    def ops(self) -> list[Elementwise]:
        return [step.op for step in self._steps]

    @property
    def bending_ops(self) -> list[Elementwise]:
        return [op for op in self.ops if not _is_polynomial(op)]

    @cached
    def is_stepped(self) -> bool:
        """Whether every path from the root passes a step function."""
        stepped = [False]
        for step in self._steps:
            stepped.append(step.op.function.lattice is not None or all(stepped[k] for k in step.sources))
        return stepped[-1]

    def start_at(self, rows: Array, points: Array) -> Array:
        """The value of the tensor that the chain starts at."""
        return np.asarray(self._gain[rows, None] * points + self._offset[rows, None])

    def root_at(self, rows: Array, start: Array) -> Array:
        gain = self._gain[rows, None]
        return np.asarray((start - self._offset[rows, None]) / np.where(gain == 0, np.inf, gain))

    def _encoded(self, rows: Array, y: Array) -> Array:
        n = (y - _column(self._bias, rows)) / _column(self._scale, rows)
        return np.asarray(np.rint(n) if self.gives_whole else n)

    def _results(self, rows: Array, points: Array) -> list[Array]:
        results, certain = [self.start_at(rows, points)], [self.exact]
        for step in self._steps:
            operands, as_run = step.given(results, rows), all(certain[k] for k in step.sources)
            y = step.op.as_run(operands) if as_run else step.op.function.apply(*operands)
            certain.append(as_run or step.op.function.lattice is not None)
            results.append(_stored(y, step.op) if certain[-1] else y)
        return results

    def at(self, rows: Array, points: Array) -> Array:
        with np.errstate(all="ignore"):
            return self._encoded(rows, self._results(rows, points)[-1])

    def bends(self, rows: Array, points: Array) -> list[tuple[Elementwise, list[Array]]]:
        """Each op that is no sum or product, with its operands at these points."""
        with np.errstate(all="ignore"):
            results = self._results(rows, points)
        return [(step.op, step.given(results, rows)) for step in self._steps if not _is_polynomial(step.op)]

    def doubt(self, rows: Array, points: Array, noise: Any = 0.0) -> Doubt:
        """`noise` is how far the root itself may be off."""
        low, high, is_tie = self._spread(rows, points, points, noise)
        return Doubt(low, high, self.at(rows, points), is_tie)

    def _spread(self, rows: Array, low: Array, high: Array, noise: Any = 0.0, rounds: bool = True) -> tuple[Array, ...]:
        """The results between two points. Where a number and all before it fit their type, nothing was rounded."""
        with np.errstate(all="ignore"):
            ends = self.start_at(rows, low), self.start_at(rows, high)
            exact = [(low == high) & (self.exact and self.whole)]
            size = finite_size(*ends) + np.abs(self._offset[rows, None])
            slack = self._unit(self._start.dtype) * rounds * size + np.abs(self._gain[rows, None]) * noise
            results = [_widened((np.minimum(*ends), np.maximum(*ends)), slack, exact[0])]
            is_tie = unknown = np.zeros(low.shape, bool)
            for step in self._steps:
                operands = step.given(results, rows)
                is_exact = functools.reduce(np.logical_and, (exact[k] for k in step.sources))
                unit = rounds * max(self._unit(dtype_of(v)) for v in (*step.op.data, step.op.node.outputs[0]))
                if step.op.function.lattice is None:
                    y, is_exact = _through_arithmetic(step.op, operands, is_exact, unit)
                else:
                    y, on_boundary = _through_step_function(step.op, operands, is_exact, unit)
                    is_tie, is_exact = is_tie | on_boundary, y[0] == y[1]
                if np.isnan(y[0]).any():  # a step function may turn NaN into a number, and so hide a pole
                    varies = functools.reduce(np.logical_or, (results[k][0] < results[k][1] for k in step.sources))
                    unknown = unknown | (np.isnan(y[0]) & varies & (low < high))
                results.append(y)
                exact.append(is_exact)
            first, last = (np.where(unknown, np.nan, self._encoded(rows, end)) for end in results[-1])
            return np.minimum(first, last), np.maximum(first, last), is_tie

    def _unit(self, dtype: DType) -> float:
        """A real root is tabulated at float32's resolution, whatever the graph's type."""
        return _ULPS * max(roundoff(dtype), 0 if self.whole else 2.0**-24)

    @cached
    def ends(self) -> Array:
        """The least and greatest root of each row, as finite numbers."""
        grid = Grid(self.whole)
        return grid.points(grid.keys(np.stack([self.low, self.high], axis=1)))

    @cached
    def is_monotonic(self) -> bool:
        """Whether every row only rises, or only falls."""
        with np.errstate(all="ignore"):
            results = self._results(self.rows, self.ends)
        for step in self._steps:
            operands, function = step.given(results, self.rows), step.op.function
            if step.op.line is not None:
                continue
            if sum(isinstance(item, int) for item in step.operands) > 1 or function.bounds:
                return False
            x = results[step.sources[0]]
            least, most = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
            turns_inside = ((least <= turn) & (turn <= most) & (least < most) for turn in function.turns(*operands))
            if any(inside.any() for inside in turns_inside):
                return False
        return not any(np.isnan(y).any() for y in results)

    @cached
    def directions(self) -> Array:
        """For each row: -1 if it ends lower than it starts, else 1."""
        first, last = self.at(self.rows, self.ends).T
        return np.where(last < first, -1.0, 1.0)

    @cached
    def stairs(self) -> Stairs | None:
        """The whole curve as a table, unless that would be too large."""
        points = float((self.high - self.low).sum()) if self.whole else math.inf
        if not self.is_stepped and not points <= _MOST_PLAIN_POINTS:
            return None
        if self.gives_whole and self.is_monotonic:
            jumps = np.minimum(
                np.abs(np.diff(self.at(self.rows, self.ends))), np.diff(self.ends) if self.whole else np.inf
            )
            if jumps.sum() > MOST_JUMPS or jumps.max() > _MOST_ROW_JUMPS:
                return None

        def may_vary(rows: Array, low: Array, high: Array) -> Array:
            least, most, _ = self._spread(rows, low[:, None], high[:, None], rounds=self.whole)
            return np.asarray(least != most)[:, 0]

        most = MOST_JUMPS if self.is_monotonic or self.whole else _MOST_PLAIN_POINTS
        return tabulate(self.at, None if self.is_monotonic else may_vary, Grid(self.whole), self.ends, most)


def _is_polynomial(op: Elementwise) -> bool:
    return op.line is not None or op.function in (elementwise.ADD, elementwise.SUBTRACT, elementwise.MULTIPLY)


def _widened(span: Interval, slack: Any, exact: Any) -> Interval:
    slack = np.where(exact, 0.0, slack)
    return span[0] - slack, span[1] + slack


def _size(operand: Interval | Array) -> Array:
    return finite_size(*operand) if isinstance(operand, tuple) else finite_size(operand)


def _fits(numbers: Array, dtype: DType) -> Array:
    return np.asarray(numbers.astype(dtype) == numbers) if dtype.kind == "f" else np.asarray(True)


def _through_arithmetic(op: Elementwise, operands: list[Any], exact: Array, unit: float) -> tuple[Interval, Array]:
    y = elementwise.bounds(op.function, operands)
    if op.function.picks or op.function is elementwise.CHOOSE:
        return y, exact
    size = _size(y)
    if op.function in (elementwise.ADD, elementwise.SUBTRACT):
        size = sum(map(_size, operands), np.zeros(()))
    elif op.function is elementwise.BATCH_NORM:
        x, gain, bias, mean, variance, epsilon = operands
        size = 2 * (np.abs(gain) / np.sqrt(variance + epsilon) * (_size(x) + np.abs(mean)) + np.abs(bias))
    elif not op.function.as_numpy:
        size = (size + 1) * _APPROXIMATE_ULPS / _ULPS
        if op.function.clips:  # a plateau is exact: doubt there would excuse any difference at a boundary on it
            size = np.where((y[0] == y[1]) & np.isin(y[0], (0, 1)), 0, size)
    exact = exact & _fits(y[0], dtype_of(op.node.outputs[0])) & op.function.as_numpy
    return _widened(y, unit * size, exact), exact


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
    spans = {  # a plateau at 0 has no reach: what rounds to another level there does so for all of it
        id(x): _widened(x, unit * (_size(x) + reach * (_size(x) > 0)), exact) for x in operands if isinstance(x, tuple)
    }
    if function.bounds:  # an index does not round
        spans = {}
    low, high = elementwise.bounds(function, [spans.get(id(x), x) for x in operands])
    return (_stored(low, op), _stored(high, op)), on_boundary
