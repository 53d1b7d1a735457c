"""A convolution's weights as the matrix that multiplies its patches, channels last."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from mtop.kernels.base import Array
from mtop.kernels.product.windows import Window
from mtop.ops.kinds.windows import Windows


def in_two_dimensions(windows: Windows) -> Windows:
    """A sequence is an image that is one column wide."""
    if len(windows.kernel) == 2:
        return windows
    kernel, strides, dilations, before, after, spreads, overhangs = windows
    return Windows((*kernel, 1), (*strides, 1), (*dilations, 1), (*before, 0), (*after, 0), (*spreads, 1), overhangs)


def as_window(windows: Windows) -> Window:
    return Window(windows.kernel, windows.strides, windows.dilations, (*windows.before, *windows.after))


def by_taps(weights: Array, groups: int) -> Array:
    """From (outputs, inputs of a group, height, width) to (height, width, inputs, outputs)."""
    taps = weights.transpose(2, 3, 1, 0)
    if groups == 1:
        return taps
    inputs, outputs = weights.shape[1], len(weights) // groups
    dense = np.zeros((*taps.shape[:2], groups, inputs, groups, outputs), weights.dtype)
    each = np.arange(groups)
    dense[:, :, each, :, each] = np.moveaxis(taps.reshape(*taps.shape[:3], groups, outputs), 3, 0)
    return dense.reshape(*taps.shape[:2], groups * inputs, -1)


def is_depthwise(matrix: Array, kernel: tuple[int, ...]) -> bool:
    channels = matrix.shape[1]
    if channels == 1 or len(matrix) != math.prod(kernel) * channels:
        return False
    own = matrix.reshape(-1, channels, channels).diagonal(axis1=1, axis2=2)
    return bool(np.count_nonzero(own) == np.count_nonzero(matrix))


class _Axis(NamedTuple):
    """A plain window along one axis, which gives a block of several places of the result at once."""

    block: int
    taps: dict[tuple[int, int], int]  # by place in the block and old tap: the new tap
    geometry: tuple[int, int, int, int, int]  # kernel, stride, dilation, and padding before and after


def _plain_axis(windows: Windows, axis: int, length: int, places: int) -> _Axis:
    kernel, stride, dilation, before, after, spread = (numbers[axis] for numbers in windows[:6])
    if length > 1 and spread == 1 and min(before, after) >= 0:
        return _Axis(1, {(0, tap): tap for tap in range(kernel)}, (kernel, stride, dilation, before, after))
    block = spread if length > 1 else places
    pairs = itertools.product(range(block), range(kernel))
    spots = {(place, tap): place * stride + tap * dilation - before for place, tap in pairs}
    if length == 1:  # qonnx refuses to pad such an axis
        return _Axis(block, {pair: 0 for pair, spot in spots.items() if spot == 0}, (1, 1, 1, 0, 0))
    reads = {pair: spot // spread for pair, spot in spots.items() if spot % spread == 0}
    spare = length - math.ceil(places / spread)
    first, last = min([0, *reads.values()]), max([spare, *reads.values()])
    taps = {pair: read - first for pair, read in reads.items()}
    return _Axis(block, taps, (last - first + 1, 1, 1, -first, last - spare))


def by_blocks(
    taps: Array, windows: Windows, lengths: tuple[int, ...], places: tuple[int, ...]
) -> tuple[Array, Windows]:
    """Any convolution as a plain one, with weights of shape (height, width, inputs, rows, columns, outputs).

    Each of its windows gives a block of so many rows and columns of the result, so a transposed convolution needs no
    inserted zeros. `lengths` are those of the input, and `places` those of the result.
    """
    down, across = (_plain_axis(windows, axis, lengths[axis], places[axis]) for axis in (0, 1))
    kernel, strides, dilations, before, after = zip(down.geometry, across.geometry, strict=True)
    result = np.zeros((*kernel, taps.shape[2], down.block, across.block, taps.shape[3]), taps.dtype)
    for ((row, i), new_i), ((column, j), new_j) in itertools.product(down.taps.items(), across.taps.items()):
        result[new_i, new_j, :, row, column] = taps[i, j]
    return result, Windows(kernel, strides, dilations, before, after, (1, 1))
