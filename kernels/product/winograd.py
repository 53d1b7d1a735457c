"""Winograd's F(2x2, 3x3) in integers: 16 products for four pixels, in place of 36.

Each function maps one axis, and serves numpy arrays and code alike. The weights' map is doubled to stay whole, so
the results are four times the sums.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mtop.kernels.base import Array

POSITIONS = 16
SHARED = 5  # the position that adds to all four results, and the only one whose codes cannot be negative
CODE_GROWTH, WEIGHT_GROWTH, SHIFT = 4, 9, 2


def _both_ways(line: Callable[..., list[Any]], square: Sequence[Sequence[Any]]) -> list[Any]:
    columns = [line(*column) for column in zip(*square, strict=True)]
    return [item for row in zip(*columns, strict=True) for item in line(*row)]


def spread_weights(weights: Array) -> Array:
    """(outputs, 3, 3, inputs) to (outputs, POSITIONS, inputs). The type must hold nine times a weight."""
    square: Any = np.moveaxis(weights, 0, 2)
    return np.stack(_both_ways(lambda a, b, c: [a + a, a + c + b, a + c - b, c + c], square), axis=1)


def spread_codes(square: Sequence[Sequence[Any]], lift: Any) -> list[Any]:
    """4x4 codes to one for each position. A `lift` of twice the top code keeps them from being negative."""
    spread = _both_ways(lambda a, b, c, d: [a - c, b + c, c - b, b - d], square)
    return [item if position == SHARED else item + lift for position, item in enumerate(spread)]


def gather_sums(sums: Sequence[Any]) -> list[Any]:
    """The positions' sums to those of 2x2 pixels."""
    square = [sums[at : at + 4] for at in range(0, POSITIONS, 4)]
    return [total >> SHIFT for total in _both_ways(lambda a, b, c, d: [a + b + c, b - c - d], square)]
