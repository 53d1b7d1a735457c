"""A chain of elementwise ops as a function of one number, its root, with a row of constants for each channel.

A curve is computed as the graph computes it wherever that is certain: from an exact root, after a step function, and on
a plateau. Elsewhere it is computed in float64, which stands for exact arithmetic.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from mtop.analysis.doubts import ULPS, Span, span_of, widened
from mtop.analysis.links import Link, Start, column, in_running_order
from mtop.analysis.scaled import finite_size, roundoff
from mtop.analysis.stairs import MOST_JUMPS, Grid, Stairs, tabulate
from mtop.graph.values import dtype_of
from mtop.kernels.base import Array, DType
from mtop.kernels.process import cached
from mtop.ops.kinds import Elementwise, elementwise

_FAR = 2.0**24  # beyond a root's range
_MOST_CANCELLED = 2.0**16  # times a result: an offset that is larger still excuses no more rounding
_MOST_ROW_JUMPS = 1 << 20  # a row is compared in one piece
_MOST_PLAIN_POINTS = 1 << 20  # to tabulate a curve that is no step function


class Doubt(NamedTuple):
    """What float rounding could make of some points."""

    low: Array
    high: Array
    nominal: Array  # what they give without it
    is_tie: Array  # whether a quantizer meets a point exactly on a boundary, with nothing rounded before


class Curve:
    """Gives `(result - bias) / scale`, which is an integer if `gives_whole`. Points have the shape (rows, n)."""

    def __init__(self, last: Link | Start, rows: Array, scale: Array, bias: Array, gives_whole: bool) -> None:
        start, own, self._links = in_running_order(last, rows)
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
        return [link.op for link in self._links]

    @property
    def bending_ops(self) -> list[Elementwise]:
        return [op for op in self.ops if not _is_polynomial(op)]

    @cached
    def is_stepped(self) -> bool:
        """Whether every path from the root passes a step function."""
        stepped = [False]
        for link in self._links:
            stepped.append(link.op.function.lattice is not None or all(stepped[k] for k in link.sources))
        return stepped[-1]

    def start_at(self, rows: Array, points: Array) -> Array:
        """The value of the tensor that the chain starts at."""
        return np.asarray(self._gain[rows, None] * points + self._offset[rows, None])

    def root_at(self, rows: Array, start: Array) -> Array:
        gain = self._gain[rows, None]
        return np.asarray((start - self._offset[rows, None]) / np.where(gain == 0, np.inf, gain))

    def _encoded(self, rows: Array, y: Array) -> Array:
        n = (y - column(self._bias, rows)) / column(self._scale, rows)
        return np.asarray(np.rint(n) if self.gives_whole else n)

    def _results(self, rows: Array, points: Array) -> list[Array]:
        results, certain, flat = [self.start_at(rows, points)], [self.exact], [np.asarray(False)]
        for link in self._links:
            operands, as_run = link.given(results, rows), all(certain[k] for k in link.sources)
            if as_run:
                y, is_flat = link.op.as_run(operands), np.asarray(False)
            else:
                is_flat = link.in_all_sources(flat)
                y = link.as_run_at(is_flat, operands, link.op.function.apply(*operands))
                is_flat = is_flat | link.is_plateau(rows, y)
            certain.append(as_run or link.op.function.lattice is not None)
            results.append(link.stored(y) if certain[-1] else y)
            flat.append(is_flat)
        return results

    def at(self, rows: Array, points: Array) -> Array:
        with np.errstate(all="ignore"):
            return self._encoded(rows, self._results(rows, points)[-1])

    def bends(self, rows: Array, points: Array) -> list[tuple[Elementwise, list[Array]]]:
        """Each op that is no sum or product, with its operands at these points."""
        with np.errstate(all="ignore"):
            results = self._results(rows, points)
        return [(link.op, link.given(results, rows)) for link in self._links if not _is_polynomial(link.op)]

    def doubt(self, rows: Array, points: Array, noise: Any = 0.0) -> Doubt:
        """`noise` is how far the root itself may be off."""
        low, high, is_tie = self._spread(rows, points, points, noise)
        return Doubt(low, high, self.at(rows, points), is_tie)

    def _spread(self, rows: Array, low: Array, high: Array, noise: Any = 0.0, rounds: bool = True) -> tuple[Array, ...]:
        """The least and greatest results between two points, and the ties."""
        with np.errstate(all="ignore"):
            ends = self.start_at(rows, low), self.start_at(rows, high)
            exact = (low == high) & (self.exact and self.whole)
            size = finite_size(*ends)
            size = size + np.minimum(np.abs(self._offset[rows, None]), _MOST_CANCELLED * (1 + size))
            slack = self._unit(self._start.dtype) * rounds * size + np.abs(self._gain[rows, None]) * noise
            spans = [Span(widened((np.minimum(*ends), np.maximum(*ends)), slack, exact), exact)]
            is_tie = unknown = np.zeros(low.shape, bool)
            for link in self._links:
                unit = rounds * max(self._unit(dtype_of(v)) for v in (*link.op.data, link.op.node.outputs[0]))
                spans.append(span := span_of(link, rows, spans, unit))
                is_tie = is_tie | span.is_tie
                if (is_nan := np.isnan(span.ends[0])).any():  # a later step function could hide a pole
                    varies = functools.reduce(np.logical_or, (np.less(*spans[k].ends) for k in link.sources))
                    unknown = unknown | (is_nan & varies & (low < high))
            first, last = (np.where(unknown, np.nan, self._encoded(rows, end)) for end in spans[-1].ends)
            return np.minimum(first, last), np.maximum(first, last), is_tie

    def _unit(self, dtype: DType) -> float:
        """A real root is tabulated at float32's resolution, whatever the graph's type."""
        return ULPS * max(roundoff(dtype), 0 if self.whole else 2.0**-24)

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
        for link in self._links:
            operands, function = link.given(results, self.rows), link.op.function
            if link.op.line is not None:
                continue
            if sum(isinstance(item, int) for item in link.operands) > 1 or function.bounds:
                return False
            x = results[link.sources[0]]
            least, most = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
            turns_inside = ((least <= turn) & (turn <= most) & (least < most) for turn in function.turns(*operands))
            if any(inside.any() for inside in turns_inside):
                return False
        return not any(np.isnan(y).any() for y in results)

    @cached
    def directions(self) -> Array:
        """For each row: -1 if it ends lower than it starts, else 1."""
        return self._directions_between(self.ends)

    @property
    def trends(self) -> Array:
        """The same, but a constant row goes by what it does beyond its range, as in a graph that knows a looser one."""
        first, last = self.at(self.rows, self.ends).T
        return np.where(first == last, self._directions_between(self.ends + np.array([-_FAR, _FAR])), self.directions)

    def _directions_between(self, ends: Array) -> Array:
        first, last = self.at(self.rows, ends).T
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
