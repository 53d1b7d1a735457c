"""The smallest float at which a monotone condition starts to hold."""

from collections.abc import Callable

import numpy as np

from mtop.kernels.base import Array, DType

_POINTS_PER_ROUND = 4096  # small tables try many points at once, to save rounds


def first_true(holds: Callable[[Array], Array], shape: tuple[int, ...], dtype: DType) -> Array:
    """Bisect over bit patterns, from -inf to +inf. The result is NaN where the condition never holds.

    `holds` gets an array of shape (*shape, n), and must go from false to true along the floats.
    """
    word, width = np.dtype(f"u{dtype.itemsize}"), 8 * dtype.itemsize
    top = word.type(1 << (width - 1))
    infinity = np.array(np.inf, dtype).view(word)
    lowest, highest = ~(infinity | top), infinity | top

    def floats(keys: Array) -> Array:
        """Keys count the floats in ascending order."""
        keys = np.minimum(np.maximum(keys, lowest), highest)
        return np.asarray(np.where(keys >= top, keys ^ top, ~keys).view(dtype))

    bits = next(n for n in (8, 4, 2, 1) if n == 1 or int(np.prod(shape)) << n <= _POINTS_PER_ROUND)
    digits = np.arange(1, 1 << bits, dtype=word)
    last_false = np.zeros(shape, word)
    with np.errstate(all="ignore"):
        for shift in map(word.type, range(width - bits, -1, -bits)):
            falses = ~holds(floats(last_false[..., None] + (digits << shift)))
            last_false += falses.sum(axis=-1, dtype=word) << shift
    return np.where(last_false >= highest, dtype.type(np.nan), floats(last_false + word.type(1)))
