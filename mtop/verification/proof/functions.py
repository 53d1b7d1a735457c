"""Compare two layers as functions of roots that are known to agree, at every point that those can reach."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mtop.analysis.curves import Curve
from mtop.analysis.stairs import Stairs, differ
from mtop.analysis.terms import Layer
from mtop.kernels.base import Array
from mtop.ops.kinds.steps import LOOKUP, THRESHOLDS
from mtop.verification.subject import Levels

_CONSTANTS = 2.0**-20  # how far the rounding of its constants may move a real root or value
_RESIDUE = 2.0**-24  # of a root's range: a shift this small is what rounded biases leave when they cancel
_WIDEST_RESIDUE_RANGE = 2.0**20  # a wider one comes from a mask, and says nothing about the biases
_MOST_OF_A_UNIT = 2.0**-8  # that the rounded constants of an integer sum may excuse
_MOST_CANCELLED = 2.0**8  # how many times as large as a real sum its terms are taken to be
_UNDERFLOW = 2.0**-100  # a root this small may become 0 when it is scaled
_MOST_CELLS = 1 << 19  # at a time
_FARTHEST_PROBE = 2.0**40
_PROBES = np.outer([-1.37, -1, 1, 1.37], 2.0 ** np.arange(-24, 41)).ravel()
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Groups(NamedTuple):
    """Pairs of rows, where `a's root = gain * b's root + shift`."""

    rows_a: Array
    rows_b: Array
    gain: Array
    shift: Array
    spread: Array  # of a's root over the rounds, which is all that the gain was measured on

    def some(self, chosen: Any) -> "Groups":
        return Groups(*(field[chosen] for field in self))

    def to_a(self, points: Array) -> Array:
        return np.asarray(self.gain[:, None] * points + self.shift[:, None])

    def to_b(self, points: Array) -> Array:
        return np.asarray((points - self.shift[:, None]) / self.gain[:, None])


@dataclass
class Comparison:
    """For each group: `b's numbers = factor * a's + offset`, and where that fails."""

    groups: Groups
    factor: Array
    offset: Array
    faults: Array  # how many stretches of the root get other numbers than rounding explains
    ties: Array  # how many of those are a single point that lies exactly on a boundary
    flips: Array  # how many get others that rounding does explain
    witness: Array  # the first point of those, in a's root and in b's
    complete: Array  # whether every point was covered, and not only some

    def some(self, chosen: Any) -> "Comparison":
        groups, *others = vars(self).values()
        return Comparison(groups.some(chosen), *(field[chosen] for field in others))

    @classmethod
    def joined(cls, parts: list["Comparison"]) -> "Comparison":
        groups, *others = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(Groups(*map(np.concatenate, zip(*groups, strict=True))), *map(np.concatenate, others))


class _Stretches(NamedTuple):
    """By group: stretches of the root on which both layers are constant, in the units of the leading one."""

    first: Array
    last: Array
    a: Array
    b: Array
    reached: Array


def compare(a: Layer, b: Layer, groups: Groups) -> Comparison:
    tabulated = a.curve.stairs is not None and b.curve.stairs is not None
    width = sum(layer.curve.stairs.edges.shape[1] for layer in (a, b) if layer.curve.stairs) if tabulated else 512
    step, parts = max(1, _MOST_CELLS // (width + 1)), []
    # The coarser lattice leads: thresholds may have been rounded to it, and nothing lies between its points.
    b_leads = np.full(len(groups.gain), b.curve.whole) & ((np.abs(groups.gain) > 1) | (not a.curve.whole))
    order = np.argsort(b_leads, kind="stable")
    for leads in np.unique(b_leads):
        chosen = order[b_leads[order] == leads]
        for begin in range(0, len(chosen), step):
            with np.errstate(all="ignore"):
                parts.append(_Pair(a, b, groups.some(chosen[begin : begin + step]), bool(leads)).compare())
    return Comparison.joined(parts).some(np.argsort(order))


class _Pair:
    def __init__(self, a: Layer, b: Layer, groups: Groups, b_leads: bool) -> None:
        self.a, self.b, self.groups, self.b_leads = a, b, groups, b_leads
        self.whole = (b if b_leads else a).curve.whole
        ends = self._leading(a.curve.ends[groups.rows_a], False), self._leading(b.curve.ends[groups.rows_b], True)
        self.low = np.maximum(*(end.min(axis=1, keepdims=True) for end in ends))
        self.high = np.minimum(*(end.max(axis=1, keepdims=True) for end in ends))
        if self.whole:
            self.low, self.high = np.ceil(self.low - 1e-3), np.floor(self.high + 1e-3)
        self.high = np.maximum(self.low, self.high)

    def _leading(self, points: Array, of_b: bool) -> Array:
        return points if of_b == self.b_leads else self.groups.to_a(points) if of_b else self.groups.to_b(points)

    def _both(self, groups: Groups, points: Array) -> tuple[Array, Array]:
        """Leading points in a's root and in b's."""
        other = groups.to_a(points) if self.b_leads else groups.to_b(points)
        other = np.rint(other) if (self.a if self.b_leads else self.b).curve.whole else other
        return (other, points) if self.b_leads else (points, other)

    def _edges(self, curve: Curve, stairs: Stairs, of_b: bool) -> tuple[Array, Array]:
        """Where a layer's numbers change along the leading root, and whether that runs backwards through them."""
        edges = stairs.edges[self.groups.rows_b if of_b else self.groups.rows_a]
        if of_b == self.b_leads:
            return edges, np.zeros((len(edges), 1), bool)
        backwards, mapped = self.groups.gain[:, None] < 0, self._leading(edges - 0.5 * curve.whole, of_b)
        return np.where(backwards, np.floor(mapped) + 1, np.ceil(mapped)) if self.whole else mapped, backwards

    def _all_stretches(self, ours: Stairs, theirs: Stairs) -> _Stretches:
        (edges_a, backwards_a), (edges_b, backwards_b) = (
            self._edges(self.a.curve, ours, False),
            self._edges(self.b.curve, theirs, True),
        )
        edges = np.hstack([np.full_like(self.low, -np.inf), edges_a, edges_b])
        order = np.argsort(edges, axis=1, kind="stable")
        starts = np.take_along_axis(edges, order, axis=1)
        passed_b = np.cumsum(order > edges_a.shape[1], axis=1)
        passed_a = np.arange(edges.shape[1]) - passed_b
        a = ours.values[self.groups.rows_a[:, None], np.where(backwards_a, edges_a.shape[1] - passed_a, passed_a)]
        b = theirs.values[self.groups.rows_b[:, None], np.where(backwards_b, edges_b.shape[1] - passed_b, passed_b)]
        stops = np.hstack([starts[:, 1:], np.full_like(self.low, np.inf)])
        first = np.maximum(starts, self.low)
        last = np.minimum(stops - 1 if self.whole else np.nextafter(stops, -np.inf), self.high)
        return _Stretches(first, last, a, b, first <= last)

    def _probes(self) -> _Stretches:
        low, high = (np.clip(end, -_FARTHEST_PROBE, _FARTHEST_PROBE) for end in (self.low, self.high))
        spaced = low + (high - low) * np.linspace(0, 1, 65)
        points = np.sort(np.hstack([spaced, np.clip(np.append(_PROBES, 0), low, high)]), axis=1)
        points = np.rint(points) if self.whole else points.astype(np.float32).astype(np.float64)
        at_a, at_b = self._both(self.groups, points)
        a, b = self.a.curve.at(self.groups.rows_a, at_a), self.b.curve.at(self.groups.rows_b, at_b)
        a, b = (np.clip(numbers, -_FLOAT32_MAX, _FLOAT32_MAX) for numbers in (a, b))
        return _Stretches(points, points, a, b, np.ones(points.shape, bool))

    def _fits(self, found: _Stretches) -> Iterator[tuple[Array, Array]]:
        """Factors and offsets to try. The first is the likeliest."""
        a, b = (np.where(found.reached & np.isfinite(found.a + found.b), numbers, np.nan) for numbers in found[2:4])
        spread_a, spread_b = (np.fmax.reduce(x, axis=1) - np.fmin.reduce(x, axis=1) for x in (a, b))
        rows = self.groups.rows_a, self.groups.rows_b
        signs = self.a.curve.directions[rows[0]] * self.b.curve.directions[rows[1]] * np.sign(self.groups.gain)
        centred = a - np.nansum(a, axis=1, keepdims=True) / np.isfinite(a).sum(axis=1, keepdims=True)
        both_vary = (spread_a > 0) & (spread_b > 0)
        signs = np.where(both_vary, np.where(np.nansum(centred * b, axis=1) < 0, -1.0, 1.0), 1.0 + 0 * signs)
        ours, theirs = Levels.of(self.a), Levels.of(self.b)
        if not (self.a.held.whole and self.b.held.whole):
            yield signs, np.zeros(len(signs))
        else:
            if ours.steps == theirs.steps:
                yield signs, theirs.lowest - signs * np.where(signs > 0, ours.lowest, ours.highest)
            gaps = np.sort(b - signs[:, None] * a, axis=1)
            yield (
                signs,
                np.nan_to_num(gaps[np.arange(len(gaps)), np.isfinite(gaps).sum(axis=1) // 2 * (gaps.shape[1] > 1)]),
            )
        factor = signs * np.where(both_vary, spread_b / spread_a, 1)
        nearest = np.arange(len(a)), np.nan_to_num(np.abs(a), nan=np.inf).argmin(axis=1)
        yield factor, np.nan_to_num(b[nearest] - factor * a[nearest])
        # That stretch may be a sliver between two roundings of one boundary.
        yield factor, np.nan_to_num(np.fmin.reduce(b, axis=1) - np.fmin.reduce(factor[:, None] * a, axis=1))

    def compare(self) -> Comparison:
        ours, theirs = self.a.curve.stairs, self.b.curve.stairs
        found = self._all_stretches(ours, theirs) if ours and theirs else self._probes()
        complete = np.ones(len(self.low), bool) if ours and theirs else self._same_spelling(found.first)
        best = None
        for factor, offset in self._fits(found):
            tried = self._judged(found, factor, offset, complete)
            if best is not None:
                better = (best.faults > 0) & (tried.faults == 0)
                tried = Comparison.joined([best, tried]).some(np.arange(len(better)) + len(better) * better)
            best = tried
            if not best.faults.any():
                break
        assert best is not None
        return best

    def _judged(self, found: _Stretches, factor: Array, offset: Array, complete: Array) -> Comparison:
        expected, count = factor[:, None] * found.a + offset[:, None], len(factor)
        slack = (1e-9 if self.a.held.whole and self.b.held.whole else _CONSTANTS) * (
            np.abs(expected) + np.abs(offset[:, None])
        )
        group, stretch = np.nonzero(found.reached & differ(expected, found.b) & ~(np.abs(expected - found.b) <= slack))
        first, last = found.first[group, stretch], found.last[group, stretch]
        middle = np.floor((first + last) / 2) if self.whole else (first + last) / 2
        some = self.groups.some(group)
        at_a, at_b = self._both(some, np.stack([middle, first, last], axis=1))
        explained, is_tie = within_rounding(self.a, self.b, some, factor[group], offset[group], at_a, at_b)
        faulty, witness = ~explained.all(axis=1), np.full((count, 2), np.nan)
        point = np.arange(len(group)), explained.argmin(axis=1)
        for chosen in (~faulty, faulty):  # a fault overwrites a flip, and an earlier one a later
            witness[group[chosen][::-1]] = np.stack([at_a[point], at_b[point]], axis=1)[chosen][::-1]
        tied = faulty & is_tie.all(axis=1) & (first == last)
        faults, ties, flips = (np.bincount(group[chosen], minlength=count) for chosen in (faulty, tied, ~faulty))
        return Comparison(self.groups, factor, offset, faults, ties, flips, witness, complete)

    def _same_spelling(self, points: Array) -> Array:
        """Whether both apply the same functions to the same operands, so that agreeing at some points is agreeing."""
        at_a, at_b = self._both(self.groups, points)
        ours, theirs = self.a.curve.bends(self.groups.rows_a, at_a), self.b.curve.bends(self.groups.rows_b, at_b)
        same = np.full(len(points), spelled_alike(self.a, self.b))
        for (op, given_a), (_, given_b) in zip(ours, theirs, strict=False) if same.any() else ():
            function, factor = op.function, np.ones((len(points), 1))
            if function.name in (THRESHOLDS, LOOKUP):
                return np.zeros(len(points), bool)
            if function.position is not None:
                given_a, given_b = ([function.position(*given), *given[2:]] for given in (given_a, given_b))
            if function.homogeneous:
                sizes = [np.abs(given[0]).max(axis=1, keepdims=True) for given in (given_a, given_b)]
                factor = np.where((sizes[0] > 0) & (sizes[1] > 0), sizes[1] / sizes[0], 1)
            for k, (x, y) in enumerate(zip(given_a, given_b, strict=True)):
                x, y = np.broadcast_arrays(x * (factor if k == 0 or function.picks else 1), y, points)[:2]
                # An operand may cancel to nothing, so it is as precise as its size near the root's zero.
                floor = np.abs(x[np.arange(len(x)), np.abs(points).argmin(axis=1)])[:, None]
                close = np.abs(x - y) <= 4 * _CONSTANTS * (np.abs(x) + floor)
                same &= (close | ~differ(x, y) | (np.minimum(np.abs(x), np.abs(y)) > _FLOAT32_MAX / 4)).all(axis=1)
        return same


def spelled_alike(a: Layer, b: Layer) -> bool:
    ours, theirs = ([op.function.name for op in layer.curve.bending_ops] for layer in (a, b))
    return ours == theirs


def _left_by_cancelling(a: Layer, b: Layer, groups: Groups, at_a: Array) -> Array:
    """How far rounded constants may move a real root. That goes by the size of its terms, and not by its own."""
    theirs = np.abs(groups.gain[:, None]) * _inexact_size(b.curve, groups.rows_b)
    terms = np.maximum(_inexact_size(a.curve, groups.rows_a), theirs)
    in_shift = np.minimum(terms, _MOST_CANCELLED * (1 + np.abs(at_a)))
    in_gain = np.minimum(terms / groups.spread[:, None], _MOST_CANCELLED) * np.abs(at_a)
    return np.asarray(_CONSTANTS * (in_shift + in_gain))


def _inexact_size(curve: Curve, rows: Array) -> Array:
    """Of each row's largest root, as a column. It is 0 if the root does not round, or has no bounds."""
    size = np.abs(curve.ends[rows]).max(axis=1, keepdims=True)
    return np.where((size < _FARTHEST_PROBE) & (not curve.exact), size, 0)


def within_rounding(
    a: Layer,
    b: Layer,
    groups: Groups,
    factor: Array,
    offset: Array,
    at_a: Array,
    at_b: Array,
    noise: Any = 0.0,
    seen: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Whether rounding can make both layers give the same at these points, and whether they are exact ties.

    `noise` is how far a's root may be off. Rounding must also be able to give the numbers that were `seen`.
    """
    shift = np.abs(groups.shift[:, None])
    if a.curve.whole and b.curve.whole:  # a shift comes from several rounded biases
        noise = noise + np.minimum(_CONSTANTS / 4 * shift, _MOST_OF_A_UNIT)
    else:
        noise = noise + _left_by_cancelling(a, b, groups, at_a)
        size = np.abs(a.curve.ends[groups.rows_a]).max(axis=1, keepdims=True)
        residue = shift * ((shift <= _RESIDUE * size) & (size < _WIDEST_RESIDUE_RANGE))
        noise = noise + _CONSTANTS * (np.abs(at_a) + shift) + residue + _UNDERFLOW * (at_a != 0)
    ours = a.curve.doubt(groups.rows_a, at_a, noise)
    theirs = b.curve.doubt(groups.rows_b, at_b, noise / np.abs(groups.gain[:, None]))
    ends = [factor[:, None] * end + offset[:, None] for end in (ours.low, ours.high)]
    low, high = np.minimum(*ends), np.maximum(*ends)
    slack = (1e-9 if a.held.whole and b.held.whole else _CONSTANTS) * (np.abs(theirs.low) + np.abs(offset[:, None]))
    explained = (low <= theirs.high + slack) & (theirs.low - slack <= high)
    for numbers, doubt in zip(seen or (), (ours, theirs), strict=False):
        margin = _CONSTANTS * np.abs(numbers) * (not (a.held.whole and b.held.whole))
        explained &= (doubt.low - margin <= numbers) & (numbers <= doubt.high + margin)
    for doubt in (ours, theirs):  # at the edge of a function's domain
        explained |= np.isnan(doubt.low) & ~np.isnan(doubt.nominal)
    is_tie = ours.is_tie | (theirs.is_tie & ~(ours.low < ours.high))  # unless the original's own rounding decides
    return explained & ~is_tie, is_tie
