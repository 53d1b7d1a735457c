"""Compare one output of two graphs, within a tolerance that follows its size."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtop.analysis.stairs import differ
from mtop.kernels.base import Array
from mtop.runtime.samples import squeezed

# Of each value, and of the output's size. Reordered float32 stays well inside; a 0.1% error does not.
_RELATIVE, _OF_SIZE = 2e-4, 5e-5
_LEAST_MASK, _MASK_RATIO = 2.0**13, 2.0**6  # a mask's size, and how many times any other value's that is


class Mismatch(NamedTuple):
    """One sample's output in both graphs, and the element that is worst, or None if the shapes differ."""

    output: int
    sample: int
    ours: Array
    theirs: Array
    element: int | None
    of_scores: bool = False  # whether these are the scores before the output


def _magnitudes(stack: Array) -> Array:
    flat = np.abs(stack.reshape(len(stack), -1).astype(np.float64))
    flat = np.where(flat < np.inf, flat, 0)
    masked = stack.reshape(flat.shape) <= -_LEAST_MASK
    if masked.any() and flat[masked].min() > _MASK_RATIO * flat[~masked].max(initial=0) > 0:
        flat[masked] = 0  # where a mask is off, it does not round
    return flat


def _middle(magnitudes: Array) -> float:
    nonzero = magnitudes[magnitudes > 0]
    return float(np.median(nonzero)) if nonzero.size else 0.0


def same_shape(ours: Array, theirs: Array) -> bool:
    return squeezed(ours.shape) == squeezed(theirs.shape)


@dataclass(frozen=True)
class Tolerance:
    """An element's size stands in where its value cancels to nothing. It is measured on a few samples.

    Sizes go by element and by medians, so that one huge element, such as a mask, excuses nothing in the others.
    """

    exact: bool
    atol: float | None
    rtol: float | None
    usual: Array  # each element's size
    varying: Array

    @classmethod
    def of(cls, first_samples: Array, exact: bool, atol: float | None, rtol: float | None) -> "Tolerance":
        magnitudes = _magnitudes(first_samples)
        usual, varying = magnitudes.max(axis=0), np.ptp(magnitudes, axis=0) > 0
        varying |= not varying.any()
        return cls(exact, atol, rtol, np.maximum(usual, _middle(usual[varying])), varying)

    @property
    def overridden(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def shares(self, coarse: bool) -> tuple[float, float]:
        """By default: of each value, and of its element's size. `coarse` is for float16."""
        return (1e-12, 1e-12) if self.exact else (2e-3, 2e-3) if coarse else (_RELATIVE, _OF_SIZE)

    def for_any_element(self) -> "Tolerance":
        """For values picked from anywhere in the output."""
        return dataclasses.replace(self, usual=np.asarray(_middle(self.usual)))

    def _sizes(self, ours: Array) -> Array:
        magnitudes = _magnitudes(ours)
        by_element = ours.shape[1:] == self.usual.shape
        usual, varying = (
            self.usual if by_element or not self.usual.ndim else 0.0,
            self.varying if by_element else slice(None),
        )
        return np.asarray(np.maximum(usual, [[_middle(row[varying])] for row in magnitudes]))

    def excess(self, ours: Array, theirs: Array) -> Array:
        """For two (samples, elements) arrays: how far each element is beyond the tolerance, or 0."""
        unequal = differ(ours, theirs)
        if not unequal.any() or (self.exact and not self.overridden):
            return unequal.astype(np.float64)
        of_value, of_size = self.shares(coarse=any(array.dtype == np.float16 for array in (ours, theirs)))
        size = self._sizes(ours)
        a, b = ours.astype(np.float64), theirs.astype(np.float64)
        with np.errstate(invalid="ignore"):
            if self.overridden:
                allowed = (self.atol or 0) + (self.rtol or 0) * np.abs(a)
            else:
                allowed = of_value * np.abs(a) + of_size * size
            beyond = np.where(np.isfinite(a) & np.isfinite(b), np.abs(a - b) - allowed, np.inf)
        return np.where(unequal, np.maximum(beyond, 0), 0)

    def check(self, output: int, first: int, ours: Array, theirs: Array) -> tuple[Array, Mismatch | None]:
        """Which samples of a stack fail, and the first that does. The stack starts at sample `first`."""
        if not same_shape(ours, theirs):
            return np.ones(len(ours), bool), Mismatch(output, first, ours[0, ...], theirs[0, ...], None)
        excess = self.excess(ours.reshape(len(ours), -1), theirs.reshape(len(ours), -1))
        failing = np.asarray(excess.any(axis=1))
        if not failing.any():
            return failing, None
        k = int(failing.argmax())
        return failing, Mismatch(output, first + k, ours[k, ...], theirs[k, ...], int(excess[k].argmax()))


@dataclass
class OutputTally:
    first: Array  # the original's value in the first sample
    varies: bool
    differing: int  # samples that are not equal when both graphs run freely
    largest: float
    mismatch: Mismatch | None
    first_tie: Mismatch | None = None  # of labels whose scores are equal within rounding

    @classmethod
    def of(cls, ours: Array, theirs: Array, mismatch: Mismatch | None) -> "OutputTally":
        tally = cls(ours[0, ...], bool(differ(ours, ours[:1]).any()), len(ours), np.inf, mismatch)
        if same_shape(ours, theirs):
            a, b = ours.reshape(len(ours), -1), theirs.reshape(len(ours), -1)
            unequal = differ(a, b)
            gaps = np.abs(a[unequal].astype(np.float64) - b[unequal].astype(np.float64))
            tally.differing = int(unequal.any(axis=1).sum())
            tally.largest = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
        return tally

    def add(self, later: "OutputTally") -> None:
        same = self.first.shape == later.first.shape and not differ(self.first, later.first).any()
        self.varies |= later.varies or not same
        self.differing, self.largest = self.differing + later.differing, max(self.largest, later.largest)
        self.mismatch, self.first_tie = self.mismatch or later.mismatch, self.first_tie or later.first_tie


def top1_changes(ours: Array, theirs: Array) -> Array | None:
    """For each sample, whether its best class changes. None unless the output looks like one score per class."""
    is_scores = ours.dtype.kind == "f" and sum(n > 1 for n in ours.shape[1:]) == 1 and ours.size
    if not is_scores or not same_shape(ours, theirs):
        return None
    return np.asarray(ours.reshape(len(ours), -1).argmax(axis=1) != theirs.reshape(len(ours), -1).argmax(axis=1))
