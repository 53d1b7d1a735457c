"""What one layer computes, on NHWC images of uint8 codes."""

from typing import NamedTuple

import numpy as np

from mtop.kernels.base import Array
from mtop.kernels.product.windows import Window

POINT = Window((1, 1))
WIDEST_SUMS = 1 << 30  # from the least to the greatest, so that any two differ by an int32


class Shortcut(NamedTuple):
    """Turns each sum into `gains[0] * sum + gains[1] * code`, with codes up to `top` from a second image.

    With `thresholds`, their count takes the place of the sum in that.
    """

    gains: Array  # (2, outputs)
    top: int
    thresholds: Array | None = None


class Layer(NamedTuple):
    """Sums of codes times weights, then a shortcut, then the count of the thresholds reached, then a max pool.

    Without thresholds, the result is `(sum + scaling[0]) * scaling[1] + scaling[2]` in float32, or the sum in int32.
    """

    weights: Array  # (outputs, kh, kw, inputs) of int8 or int16; `inputs` is 1 if depthwise
    window: Window = POINT
    depthwise: bool = False
    top: int = 255  # no code is greater
    pad_code: int = 0
    shortcut: Shortcut | None = None
    thresholds: Array | None = None  # (outputs, up to 255) whole numbers
    pool: Window | None = None
    scaling: Array | None = None  # (3, outputs); the first row is whole

    @property
    def outputs(self) -> int:
        return len(self.weights)

    @property
    def inputs(self) -> int:
        return int(self.weights.shape[0 if self.depthwise else 3])

    @property
    def result(self) -> str:
        return "uint8" if self.thresholds is not None else "int32" if self.scaling is None else "float32"

    def size(self, height: int, width: int) -> tuple[int, int]:
        """The height and width of the result."""
        for window in (self.window, self.pool or POINT):
            height, width = window.steps(0, height), window.steps(1, width)
        return height, width

    def sum_reach(self) -> tuple[Array, Array]:
        """The least and the greatest sum of each output."""
        rows = self.weights.reshape(self.outputs, -1)
        low, high = (totals(limit(rows, 0)) * self.top for limit in (np.minimum, np.maximum))
        return low, high

    def joined_reach(self, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        """The same for what meets the thresholds."""
        if self.shortcut is None:
            return sums
        (own, other), top, thresholds = self.shortcut.gains.astype(np.int64), *self.shortcut[1:]
        low, high = (own * end for end in (sums if thresholds is None else (0, thresholds.shape[1])))
        return np.minimum(low, high) + np.minimum(other * top, 0), np.maximum(low, high) + np.maximum(other * top, 0)


def totals(weights: Array) -> Array:
    """Sums over the last axis, as int64. numpy adds faster in 32 bits."""
    return np.asarray(weights.sum(axis=-1, dtype=np.int32 if weights.shape[-1] < 1 << 16 else np.int64), np.int64)
