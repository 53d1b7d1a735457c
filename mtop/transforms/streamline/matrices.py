"""A convolution's weights as the matrix that multiplies its patches, channels last."""

import itertools
import math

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


def by_phases(
    taps: Array, windows: Windows, lengths: tuple[int, ...], places: tuple[int, ...]
) -> tuple[Array, Windows]:
    """A transposed convolution as a plain one, whose outputs are (row, column, channel) of a block of the result.

    `lengths` are those of the input, and `places` those of the result. No product with an inserted zero is left.
    """
    reads, kernel, before, after = [], [], [], []
    for axis, (spread, length) in enumerate(zip(windows.spreads, lengths, strict=True)):
        pairs = itertools.product(range(spread), range(windows.kernel[axis]))
        spots = {(phase, tap): phase + tap * windows.dilations[axis] - windows.before[axis] for phase, tap in pairs}
        reads.append({pair: spot // spread for pair, spot in spots.items() if spot % spread == 0})
        spare = length - math.ceil(places[axis] / spread)
        before.append(-min(0, *reads[-1].values()))
        after.append(max(spare, *reads[-1].values()) - spare)
        kernel.append(before[-1] + after[-1] + spare + 1)
    result = np.zeros((*kernel, taps.shape[2], *windows.spreads, taps.shape[3]), taps.dtype)
    for ((row, i), down), ((column, j), across) in itertools.product(*(found.items() for found in reads)):
        result[down + before[0], across + before[1], :, row, column] = taps[i, j]
    plain = Windows.plain(kernel)._replace(before=tuple(before), after=tuple(after))
    return result.reshape(*result.shape[:3], -1), plain


def without_idle_taps(taps: Array, windows: Windows, lengths: tuple[int, ...]) -> tuple[Array, Windows]:
    """qonnx refuses to pad an axis of length 1. If there is one window along it, only one tap meets the image."""
    for axis, length in enumerate(lengths):
        tap, misses = divmod(windows.before[axis], windows.dilations[axis])
        room = windows.before[axis] + length + windows.after[axis] - windows.reaches[axis]
        if length == 1 and room < windows.strides[axis] and not misses and tap < windows.kernel[axis]:
            taps = taps.take([tap], axis)
            fields = zip(windows[:5], (1, 1, 1, 0, 0), strict=True)
            kernel, strides, dilations, before, after = ((*f[:axis], n, *f[axis + 1 :]) for f, n in fields)
            windows = Windows(kernel, strides, dilations, before, after, windows.spreads)
    return taps, windows
