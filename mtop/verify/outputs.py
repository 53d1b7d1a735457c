"""Compare one output of two graphs, within a tolerance that follows its size."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtop.kernels.base import Array
from mtop.verify.binding import squeezed

# Of each value, and of the output's size. Reordered float32 stays well inside; a 0.1% error does not.
_RELATIVE, _OF_SIZE = 2e-4, 2e-5


class Mismatch(NamedTuple):
    """One sample's output in both graphs, and the element that is worst, or None if the shapes differ."""

    output: int
    sample: int
    ours: Array
    theirs: Array
    element: int | None


def sizes(stack: Array) -> Array:
    """Each sample's largest finite magnitude."""
    flat = np.abs(stack.reshape(len(stack), -1).astype(np.float64))
    return np.asarray(np.where(flat < np.inf, flat, 0).max(axis=1, initial=0))


def unequal(ours: Array, theirs: Array) -> Array:
    """NaN equals NaN, and -0 equals 0."""
    return np.asarray((ours != theirs) & ((ours == ours) | (theirs == theirs)))


def same_shape(ours: Array, theirs: Array) -> bool:
    return squeezed(ours.shape) == squeezed(theirs.shape)


@dataclass(frozen=True)
class Tolerance:
    """`typical` is the size of this output in most samples, and stands in where one sample's cancels to nothing."""

    exact: bool
    typical: float
    atol: float | None = None
    rtol: float | None = None

    def excess(self, ours: Array, theirs: Array) -> Array:
        """For two (samples, elements) arrays: how far each element is beyond the tolerance, or 0."""
        differ = unequal(ours, theirs)
        overridden = self.atol is not None or self.rtol is not None
        if not differ.any() or (self.exact and not overridden):
            return differ.astype(np.float64)
        coarse = any(array.dtype == np.float16 for array in (ours, theirs))
        size = np.maximum(sizes(ours), self.typical)[:, None]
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
