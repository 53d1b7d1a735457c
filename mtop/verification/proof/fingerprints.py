"""Find elements that are the same polynomial, up to a gain and a shift, from their values at random points.

Round 0 has every variable at zero. An element's fingerprint is the direction in which the other rounds lie from there.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mtop.kernels.base import Array
from mtop.kernels.process import cached

ROUNDS = 8
EXACT = 2.0**-38  # how far apart float64 puts the fingerprints of one polynomial with integer coefficients
_FLOAT64_NOISE = 2.0**-44  # of a value
_WIDEST_WINDOW, _MOST_CANDIDATES = 2.0**-8, 4096
_INDEX_BITS, _KEY_UNIT = np.uint64(31), 2.0**-32
_TRIED_ELEMENTS = 64


class Relation(NamedTuple):
    """`old = gain * new + shift`, for pairs of elements."""

    gain: Array
    shift: Array


class Fingerprints:
    def __init__(self, values: Array, noise: Array | float = 0.0) -> None:
        """`values` is (rounds, elements). One counts as constant if it moves only by `noise`, or is ever not finite."""
        self.origins = values[0].copy()
        with np.errstate(invalid="ignore", over="ignore"):
            self.directions = values[1:] - values[0]
            self.spreads = np.sqrt(np.einsum("ij,ij->j", self.directions, self.directions))
            self.varies = np.isfinite(self.spreads) & (self.spreads > noise + _FLOAT64_NOISE * np.abs(self.origins))
            self.directions /= np.where(self.varies, self.spreads, np.inf)
        if not self.varies.all():
            self.directions[:, ~self.varies] = 0

    def values(self, elements: Array) -> Array:
        moves = self.directions[:, elements] * np.where(self.varies[elements], self.spreads[elements], 0)
        return np.asarray(np.vstack([np.zeros(len(elements)), moves]) + self.origins[elements])

    @cached
    def _sorted(self) -> tuple[Array, Array]:
        """The elements that vary, by one coordinate. With each index below its key, a sort is faster than argsort."""
        elements = np.flatnonzero(self.varies)
        keys = (np.abs(self.directions[0, elements]) / _KEY_UNIT).astype(np.uint64)
        both = np.sort(keys << _INDEX_BITS | elements.astype(np.uint64))
        return both.astype(np.int32) & np.int32((1 << int(_INDEX_BITS)) - 1), (both >> _INDEX_BITS) * _KEY_UNIT

    def _blur(self, elements: Array) -> Array:
        """A large origin leaves few digits for the direction."""
        return np.asarray(_FLOAT64_NOISE * np.abs(self.origins[elements]) / self.spreads[elements])

    def cosines(self, ours: Array, new: "Fingerprints", theirs: Array) -> Array:
        return np.asarray(sum(a[ours] * b[theirs] for a, b in zip(self.directions, new.directions, strict=True)))

    def angles(self, ours: Array, new: "Fingerprints", theirs: Array) -> Array:
        """How far apart pairs of fingerprints are, up to their sign."""
        signs = np.where(self.cosines(ours, new, theirs) < 0, -1.0, 1.0)
        gaps = (a[ours] - signs * b[theirs] for a, b in zip(self.directions, new.directions, strict=True))
        return np.asarray(np.sqrt(sum(gap * gap for gap in gaps)))

    def relation(self, ours: Array, new: "Fingerprints", theirs: Array) -> Relation:
        both_vary = self.varies[ours] & new.varies[theirs]
        signs = np.where(self.cosines(ours, new, theirs) < 0, -1.0, 1.0)
        gain = np.divide(signs * self.spreads[ours], new.spreads[theirs], out=np.ones(len(ours)), where=both_vary)
        gain = _snapped(gain, EXACT * np.abs(gain))
        with np.errstate(invalid="ignore"):
            size = np.abs(self.origins[ours]) + np.abs(gain * new.origins[theirs])
            return Relation(gain, _snapped(self.origins[ours] - gain * new.origins[theirs], EXACT * (1 + size)))

    def candidates(self, new: "Fingerprints", is_open: Array, tolerance: float) -> Iterator[tuple[Array, Array]]:
        """Yield pairs of elements (ours, theirs) with one fingerprint: first each one's first partner, and so on.

        The caller clears `is_open` for those of `new` that need no more. Within one tensor, partners come earlier.
        """
        if not (is_open & new.varies).any():
            return
        (elements, keys), (theirs, own_keys) = self._sorted, new._sorted
        reach = np.minimum(2 * (tolerance + new._blur(theirs)), _WIDEST_WINDOW) + _KEY_UNIT
        at = np.searchsorted(keys, own_keys - reach)
        end = np.arange(len(keys)) if new is self else np.searchsorted(keys, own_keys + reach, "right")
        for _ in range(_MOST_CANDIDATES):
            going = (at < end) & is_open[theirs]
            theirs, at, end, reach = theirs[going], at[going], end[going], reach[going]
            if not len(theirs):
                return
            ours = elements[at]
            near = np.flatnonzero(np.abs(np.abs(self.directions[1, ours]) - np.abs(new.directions[1, theirs])) <= reach)
            pairs = ours[near], theirs[near]
            same = self.agree(pairs[0], new, pairs[1], tolerance)
            if same.any():
                yield pairs[0][same], pairs[1][same]
            at = at + 1

    def in_place(
        self, new: "Fingerprints", is_open: Array, tolerance: float, layouts: Iterable[Array]
    ) -> Iterator[tuple[Array, Array]]:
        """The pairs in the first layout that fits, which spares a search. A layout gives ours for each of theirs."""

        def agreeing(places: Array, theirs: Array) -> tuple[Array, Array]:
            theirs = theirs[self.varies[places[theirs]]]
            theirs = theirs[self.agree(places[theirs], new, theirs, tolerance)]
            return places[theirs], theirs

        wanted = np.flatnonzero(is_open & new.varies).astype(np.int32)
        tried = wanted[:: len(wanted) // _TRIED_ELEMENTS + 1]
        for places in layouts:
            if 2 * len(agreeing(places, tried)[0]) > len(tried):
                yield agreeing(places, wanted)
                return

    def agree(self, ours: Array, new: "Fingerprints", theirs: Array, tolerance: float) -> Array:
        """For elements that vary."""
        return np.asarray(self.angles(ours, new, theirs) <= tolerance + self._blur(ours) + new._blur(theirs))


def _snapped(numbers: Array, slack: Array) -> Array:
    """Between integer sums, gains and shifts are nearly always multiples of a small power of two."""
    near = np.rint(numbers * 256) / 256
    return np.where(np.abs(numbers - near) <= slack, near, numbers)


def generic_maximum(taps: Array, present: Array) -> Array:
    """Stands in for the largest tap. It scales and shifts as that does, but every tap moves it in every round."""
    count = present.sum(axis=0)
    mean = taps.sum(axis=0, where=present) / count
    offsets = np.where(present, taps - mean, 0)
    spread = np.sqrt((offsets * offsets).sum(axis=0) / count)
    skew = np.exp(offsets / np.where(spread == 0, np.inf, 2 * spread)).sum(axis=0, where=present) / count
    return np.asarray(mean + spread * skew / 2)
