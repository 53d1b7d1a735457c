"""The random numbers that stand for the elements of a graph's cuts, and what its polynomials make of them."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtop.analysis.terms import Constant, Cut, Input, Layer, Maximum, OfRows, Operand, Term, evaluate, is_cut, upstream
from mtop.kernels.base import Array
from mtop.ops.kinds.moves import PADDING
from mtop.verification.proof.fingerprints import ROUNDS, Fingerprints, generic_maximum
from mtop.verification.proof.rows import what_counts
from mtop.verification.subject import flat_rows, is_masked, is_unbounded, mask_distance, read_by, widths

_DRAWS = 1 << 14  # a variable is one of twice as many numbers
_CANCELLED = 2.0**-48  # of a root's range: what float64 leaves of terms that cancel
_WIDEST_CANCELLED = 2.0**36  # a wider range comes from a huge constant
_FEW_ELEMENTS = 1 << 18  # in a term that is computed for all rounds at once
_KEPT_BYTES = 1 << 25


class Narrowing(NamedTuple):
    factor: float = 1.0
    centre: float = 0.0  # the tensor's value in round 0


class Spread(NamedTuple):
    """How widely variables are drawn: by default as each element's range, and about 1 without bounds."""

    huge: bool = False  # for the elements without bounds
    narrowed: Mapping[Term, Narrowing] = {}


class Lines(NamedTuple):
    """For each row of a layer: whether it is `slope * root + intercept` wherever its root can be."""

    holds: Array
    slope: Array
    intercept: Array

    @classmethod
    def of(cls, layer: Layer) -> "Lines":
        curve, stairs = layer.curve, layer.curve.stairs
        if stairs is None:
            nothing = np.zeros(len(curve.rows))
            return cls(nothing != 0, nothing, nothing)
        with np.errstate(invalid="ignore"):
            rises = np.diff(stairs.values, axis=1, append=stairs.values[:, -1:])
        even = (np.isclose(rises, rises[:, :1], 1e-11, 0) | (rises == 0)).all(axis=1)
        straight = even & curve.whole & (stairs.jumps == curve.high - curve.low)
        slope = np.where(straight, rises[:, 0], 0)
        return cls(straight | (stairs.jumps == 0), slope, stairs.values[:, 0] - slope * curve.ends[:, 0])

    @classmethod
    def nearest(cls, layer: Layer) -> "Lines":
        """What a layer would be if it never saturated."""
        points = probes_of(layer)
        values = layer.curve.at(layer.curve.rows, points)
        with np.errstate(all="ignore"):
            slopes = np.diff(values, axis=1) / np.diff(points, axis=1)
        rising = np.isfinite(slopes) & (slopes != 0)
        middle = (
            np.arange(len(slopes)),
            np.argsort(np.where(rising, slopes, np.inf), axis=1)[np.arange(len(slopes)), rising.sum(axis=1) // 2],
        )
        slope = np.where(rising.any(axis=1), slopes[middle], 0)
        return cls(np.ones(len(slope), bool), slope, values[middle] - slope * points[middle])


def probes_of(layer: Layer) -> Array:
    """For each row: ascending points over the root's whole range."""
    low, high = np.hsplit(np.clip(layer.curve.ends, -(2.0**40), 2.0**40), 2)
    near_zero = np.clip(np.outer([-1, 1], 2.0 ** np.arange(-4, 16)).ravel(), low, high)
    points = np.sort(np.hstack([low + (high - low) * np.linspace(0, 1, 129), near_zero]), axis=1)
    return np.rint(points) if layer.curve.whole else points


class Variables:
    """Those of one graph. Each cut's numbers are (rounds, elements)."""

    def __init__(self, seed: Sequence[int], spread: Spread) -> None:
        self._rng, self.spread = np.random.default_rng(seed), spread
        self._numbers: dict[Term, Array | Callable[[], Array]] = {}
        self._kept: collections.OrderedDict[Term, Fingerprints] = collections.OrderedDict()

    def __getitem__(self, cut: Term) -> Array:
        numbers = self._numbers[cut]
        return numbers() if callable(numbers) else numbers

    def __setitem__(self, cut: Term, numbers: Array) -> None:
        with np.errstate(over="ignore"):
            narrow = numbers.astype(np.float32)
        self._numbers[cut] = narrow if np.array_equal(narrow, numbers) else numbers

    def derive(self, cut: Term, recipe: Callable[[], Array]) -> None:
        """For numbers that follow from others, and so need no memory."""
        self._numbers[cut] = recipe

    def fresh(self, cut: Term) -> Array:
        """New numbers. In round 0 its tensor is zero, or nearly."""
        held, (factor, centre) = cut.held, self.spread.narrowed.get(cut, Narrowing())
        with np.errstate(all="ignore"):
            span = widths(held)
            unit = factor * 2.0 ** np.maximum(np.ceil(np.log2(span)), -60) / _DRAWS
            if self.spread.huge:
                unit = np.where(is_unbounded(held), 2.0 ** (16 if isinstance(cut, Input) else 46), unit)
            zero = np.clip(np.nan_to_num((centre - held.bias) / held.scale), held.low - 4 * span, held.high + 4 * span)
        draws = self._rng.integers(-_DRAWS, _DRAWS, (ROUNDS, *cut.shape), np.int16)
        draws[0] = 0
        return np.asarray(unit * (draws + np.rint(zero / unit))).reshape(ROUNDS, -1)

    def of(self, operand: Operand) -> Array:
        """What a polynomial of the cuts is in each round, as (rounds, *shape)."""
        terms = upstream([operand.term], is_cut)
        cuts = {term: self[term] for term in terms if isinstance(term, Cut)}
        # Patches, and the input of a pool, may be much larger than the result.
        step = max(1, ROUNDS * max(operand.term.size, _FEW_ELEMENTS) // max(1, *(term.size for term in terms)))
        with np.errstate(all="ignore"):
            lifts: dict[Maximum, tuple[Maximum, Array]] = {}
            some = (range(k, min(k + step, ROUNDS)) for k in range(0, ROUNDS, step))
            parts = [_evaluate(operand.term, cuts, rounds, lifts) for rounds in some]
            return operand.of(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def fingerprints(self, cut: Layer | OfRows) -> Fingerprints:
        """Of what decides each element: a layer's root, or what a rowwise op does not ignore."""
        if cut not in self._kept:
            values, noise = self.of(cut.operands[0]), np.zeros(())
            if isinstance(cut, OfRows):
                values = what_counts(cut, values)
            else:
                values = values * (cut.rows >= 0) if (cut.rows < 0).any() else values
                noise = self._noise(cut)
            self._kept[cut] = Fingerprints(values.reshape(ROUNDS, -1), noise)
        self._kept.move_to_end(cut)
        while len(self._kept) > 1 and sum(term.size for term in self._kept) * 100 > _KEPT_BYTES:
            self._kept.popitem(last=False)
        return self._kept[cut]

    def _noise(self, layer: Layer) -> Array:
        """A root's range says how large its terms are only if it is modest, and the variables span their own."""
        if self.spread.narrowed or any(is_unbounded(source.held).any() for source in read_by(layer)):
            return np.zeros(())
        with np.errstate(invalid="ignore"):
            ranges = layer.curve.high - layer.curve.low
        return np.asarray(_CANCELLED * np.where(ranges <= _WIDEST_CANCELLED, ranges, 0)[flat_rows(layer)])

    def clear(self) -> None:
        self._numbers.clear()
        self._kept.clear()

    def settled(self, cut: Layer | OfRows, lines: Lines | None = None) -> tuple[Array, Array]:
        """The elements that need no variable, because they are constant or a line of their root, and their numbers."""
        prints = self.fingerprints(cut)
        if isinstance(cut, OfRows):
            elements = np.flatnonzero(~prints.varies & (cut.op.does != "normalization"))
            logarithms = np.broadcast_to(np.nan_to_num(prints.origins[elements], nan=-np.inf), (ROUNDS, len(elements)))
            return elements, np.exp(logarithms) if cut.op.does == "softmax" else logarithms
        lines, rows = lines or Lines.of(cut), flat_rows(cut)
        elements = np.flatnonzero(~prints.varies | lines.holds[rows] | (rows < 0))
        rows, roots = rows[elements], prints.values(elements)
        with np.errstate(all="ignore"):
            numbers = np.where(lines.slope[rows] == 0, 0, lines.slope[rows] * roots) + lines.intercept[rows]
        if len(fixed := np.flatnonzero(~prints.varies[elements] & (rows >= 0))):
            at = roots[0, fixed, None]
            numbers[:, fixed] = cut.curve.at(rows[fixed], np.rint(at) if cut.curve.whole else at)[:, 0]
        return elements, np.where(rows < 0, 0, numbers)


def _evaluate(
    end: Term, cuts: Mapping[Cut, Array], rounds: range, lifts: dict[Maximum, tuple[Maximum, Array]]
) -> Array:
    """Round 0 fills in `lifts`, which make each stand-in for a maximum true there, and so for a window of constants."""

    def known(term: Term) -> Array | None:
        shape = len(rounds), *term.shape
        if isinstance(term, Cut):
            return cuts[term][rounds.start : rounds.stop].astype(np.float64).reshape(shape)
        return np.broadcast_to(term.numbers, shape) if isinstance(term, Constant) else None

    def rule(term: Term, *operands: Array) -> Array:
        if not isinstance(term, Maximum):
            return term.compute(*operands)
        first = operands[0][:1]
        pool = lifts[term][0] if rounds.start else _without_masked_taps(term, first)
        found = pool.reduce(operands[0], generic_maximum)
        if not rounds.start:
            lifts[term] = pool, term.compute(first) - found[:1]
        return np.asarray(found + lifts[term][1])

    return evaluate(end, known, rule)


def _without_masked_taps(maximum: Maximum, first_round: Array) -> Maximum:
    """They alone would move the stand-in."""
    if not is_masked(maximum):
        return maximum
    windows = maximum.windows()
    behind = np.abs(maximum.compute(first_round)[0][..., None] - first_round.ravel()[windows])
    return dataclasses.replace(maximum, windows=lambda: np.where(behind > mask_distance(maximum), PADDING, windows))
