"""Compare one output of two graphs, within a tolerance that follows its size."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtop.kernels.base import Array
from mtop.verification.binding import squeezed

# Of each value, and of the output's size. Reordered float32 stays well inside; a 0.1% error does not.
_RELATIVE, _OF_SIZE = 2e-4, 5e-5


class Mismatch(NamedTuple):
    """One sample's output in both graphs, and the element that is worst, or None if the shapes differ."""

    output: int
    sample: int
    ours: Array
    theirs: Array
    element: int | None


def _magnitudes(stack: Array) -> Array:
    flat = np.abs(stack.reshape(len(stack), -1).astype(np.float64))
    return np.where(flat < np.inf, flat, 0)


def _middle(magnitudes: Array) -> float:
    nonzero = magnitudes[magnitudes > 0]
    return float(np.median(nonzero)) if nonzero.size else 0.0


def unequal(ours: Array, theirs: Array) -> Array:
    """NaN equals NaN, and -0 equals 0."""
    return np.asarray((ours != theirs) & ((ours == ours) | (theirs == theirs)))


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

    def _sizes(self, ours: Array) -> Array:
        magnitudes = _magnitudes(ours)
        usual, varying = (self.usual, self.varying) if ours.shape[1:] == self.usual.shape else (0.0, slice(None))
        return np.asarray(np.maximum(usual, [[_middle(row[varying])] for row in magnitudes]))

    def excess(self, ours: Array, theirs: Array) -> Array:
        """For two (samples, elements) arrays: how far each element is beyond the tolerance, or 0."""
        differ = unequal(ours, theirs)
        overridden = self.atol is not None or self.rtol is not None
        if not differ.any() or (self.exact and not overridden):
            return differ.astype(np.float64)
        coarse = any(array.dtype == np.float16 for array in (ours, theirs))
        size = self._sizes(ours)
        a, b = ours.astype(np.float64), theirs.astype(np.float64)
        with np.errstate(invalid="ignore"):
            if overridden:
                allowed = (self.atol or 0) + (self.rtol or 0) * np.abs(a)
            else:
                allowed = 2e-3 * (np.abs(a) + size) if coarse else _RELATIVE * np.abs(a) + _OF_SIZE * size
            beyond = np.where(np.isfinite(a) & np.isfinite(b), np.abs(a - b) - allowed, np.inf)
        return np.where(differ, np.maximum(beyond, 0), 0)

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
