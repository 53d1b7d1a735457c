"""Step functions as tables, found by splitting the range until each jump is cornered."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mtop.kernels.base import Array
from mtop.ops.kinds.steps import count_reached

MOST_JUMPS = 1 << 24  # over all rows
_FEWEST_POINTS, _MOST_INTERVALS, _MOST_WAYS = 1 << 13, 1 << 17, 64  # in one round
_MOST_SPLITS = 32 * MOST_JUMPS


class Stairs(NamedTuple):
    """In row r, a point that reaches n of `edges[r]` gives `values[r, n]`. Short rows end in infinite edges."""

    edges: Array
    values: Array

    def at(self, rows: Array, points: Array) -> Array:
        """For points of shape (len(rows), n)."""
        return np.asarray(self.values[rows[:, None], count_reached(points, self.edges, rows[:, None])])

    @property
    def jumps(self) -> Array:
        """How many each row has."""
        return np.asarray(np.isfinite(self.edges).sum(axis=1))


class Grid(NamedTuple):
    """The points that a function is asked at, numbered by keys: the integers, or else the float32 numbers."""

    whole: bool

    def keys(self, points: Array) -> Array:
        if self.whole:
            return np.clip(points, -(2.0**53), 2.0**53)
        most = np.finfo(np.float32).max
        bits = np.clip(points, -most, most).astype(np.float32).view(np.int32).astype(np.float64)
        return np.where(bits < 0, -(2.0**31) - bits, bits)

    def points(self, keys: Array) -> Array:
        if self.whole:
            return keys
        return np.copysign(np.abs(keys).astype(np.int32).view(np.float32).astype(np.float64), keys)


class _Intervals(NamedTuple):
    rows: Array
    ends: Array  # two keys each
    values: Array  # at those

    def where(self, chosen: Array) -> "_Intervals":
        places = np.flatnonzero(chosen)  # much faster than a mask on each field
        return _Intervals(*(field.take(places, axis=0) for field in self))


def differ(a: Array, b: Array) -> Array:
    """NaN equals NaN, and -0 equals 0."""
    return np.asarray((a != b) & ((a == a) | (b == b)))


def tabulate(
    function: Callable[[Array, Array], Array],
    may_vary: Callable[[Array, Array, Array], Array] | None,
    grid: Grid,
    limits: Array,
    most: int = MOST_JUMPS,
) -> Stairs | None:
    """The table of `function(rows, points)` between each row's two `limits`, or None if it has over `most` jumps.

    A monotonic function is constant between equal values. For any other, `may_vary(rows, low, high)` says where not.
    """
    rows, ends = np.arange(len(limits)), grid.keys(limits)
    whole_range = _Intervals(rows, ends, function(rows, grid.points(ends)))
    todo, jumps, found, splits = [whole_range], [], 0, 0
    most_splits = min(_MOST_SPLITS, most * (64 if grid.whole or may_vary is None else 2))
    while todo:
        part = todo.pop()
        width, changes = part.ends[:, 1] - part.ends[:, 0], differ(*part.values.T)
        jumps.append(part.where(changes & (width <= 1)))
        is_open = changes & (width > 1)
        if may_vary is not None and len(unsure := np.flatnonzero(~changes & (width > 1))):
            is_open[unsure] = may_vary(part.rows[unsure], *grid.points(part.ends[unsure]).T)
        part = part.where(is_open)
        found, splits = found + len(jumps[-1].rows), splits + len(part.rows)
        if found + len(part.rows) > most or splits > most_splits:
            return None
        for begin in range(0, len(part.rows), _MOST_INTERVALS):
            todo.append(_split(function, grid, _Intervals(*(f[begin : begin + _MOST_INTERVALS] for f in part))))
    return _table(whole_range.values[:, 0], _Intervals(*map(np.concatenate, zip(*jumps, strict=True))), grid, most)


def _split(function: Callable[[Array, Array], Array], grid: Grid, part: _Intervals) -> _Intervals:
    """Few intervals are split many ways at once, to save rounds."""
    ways = min(max(2, _FEWEST_POINTS // len(part.rows)), _MOST_WAYS)
    first, last = part.ends[:, :1], part.ends[:, 1:]
    inner = first + np.floor((last - first) * (np.arange(1, ways) / ways))
    keys = np.hstack([first, inner, last])
    values = np.hstack([part.values[:, :1], function(part.rows, grid.points(inner)), part.values[:, 1:]])
    ends, values = (np.stack([array[:, :-1], array[:, 1:]], axis=2).reshape(-1, 2) for array in (keys, values))
    return _Intervals(np.repeat(part.rows, ways), ends, values)


def _table(first: Array, jumps: _Intervals, grid: Grid, most: int) -> Stairs | None:
    counts = np.bincount(jumps.rows, minlength=len(first))
    if len(first) * counts.max() > 4 * most:
        return None
    order = np.lexsort((jumps.ends[:, 1], jumps.rows))
    filled = np.arange(counts.max()) < counts[:, None]
    edges, values = np.full(filled.shape, np.inf), np.empty((len(first), filled.shape[1] + 1))
    edges[filled], values[:, 0] = grid.points(jumps.ends[order, 1]), first
    values[:, 1:][filled] = jumps.values[order, 1]
    return Stairs(edges, np.take_along_axis(values, np.minimum(np.arange(values.shape[1]), counts[:, None]), axis=1))
