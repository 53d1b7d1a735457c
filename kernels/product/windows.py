"""Sliding windows over NHWC images, and the kernel that gathers their patches.

It takes whole output pixels, and trusts that its window fits the padded image.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from mtop.kernels.base import Array
from mtop.kernels.jit.launch import Kernel, KernelBody, Launch
from mtop.kernels.jit.pointers import I64, helper, intrinsic, pointer
from mtop.kernels.jit.vectors import VECTOR_BYTES, Lanes

_FLOAT = np.dtype(np.float32)
_GEOMETRY_WORDS = 13


class Window(NamedTuple):
    kernel: tuple[int, ...]
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right

    def steps(self, axis: int, length: int) -> int:
        """How many places the window takes along the height (0) or the width (1)."""
        reach = self.dilations[axis] * (self.kernel[axis] - 1) + 1
        return (length + self.pads[axis] + self.pads[axis + 2] - reach) // self.strides[axis] + 1

    def words(self, height: int, width: int, depth: int) -> list[int]:
        places = self.steps(0, height), self.steps(1, width)
        return [height, width, depth, *places, *self.kernel, *self.strides, *self.dilations, *self.pads[:2]]


@helper
def _geometry(params: int) -> Any:
    p = pointer(params, np.int64)
    return p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11], p[12]


@intrinsic
def _copy_vector(_: Any, to: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        lanes = Lanes(builder, _FLOAT)
        target, origin = (lanes.at(address, _FLOAT, I64(0)) for address in args)
        lanes.store(target, lanes.load(origin, _FLOAT))

    return types.void(types.int64, types.int64), emit


@helper
def _copy(to: int, source: int, size: int, advance: int, may_overrun: bool) -> None:
    """Copy bytes, or with `advance` 0 repeat one vector. Runs are short, so overrunning beats a tail loop."""
    for at in range(0, size, VECTOR_BYTES):
        if may_overrun or at + VECTOR_BYTES <= size:
            _copy_vector(to + at, source + at * advance)
        else:
            for k in range(size - at):
                pointer(to + at, np.uint8)[k] = pointer(source + at * advance, np.uint8)[k]


def _patches(kh: int, kw: int) -> KernelBody:
    def kernel(params: int, table: int, x: int, y: int, inner: int, begin: int, end: int) -> int:
        height, width, pixel, rows, columns, _, _, sh, sw, dh, dw, top, left = _geometry(params)
        item, padding = pointer(params, np.int64)[_GEOMETRY_WORDS], params + 8 * (_GEOMETRY_WORDS + 1)
        line, to, stop = width * pixel, y + begin * item, y + end * item
        place = begin * item // (kh * kw * pixel)
        image, row, column = (
            x + place // (rows * columns) * height * line,
            place // columns % rows,
            place % columns,
        )
        while to < stop:
            v, u = row * sh - top, column * sw - left
            joined = dw == 1 and u >= 0 and u + kw <= width
            # A 1x1 window only pads, so the rest of the line goes in one piece.
            places = min(width - u, (stop - to) // pixel) if kh * kw == sw == 1 and joined else 1
            size = places * kw * pixel if joined else pixel
            # An overrun must stay within this image and within this call's share of the output.
            roomy, last = to + places * kh * kw * pixel + VECTOR_BYTES <= stop, image + height * line - VECTOR_BYTES
            for i in range(kh):
                for j in range(1 if joined else kw):
                    if 0 <= v + i * dh < height and 0 <= u + j * dw < width:
                        source = image + (v + i * dh) * line + (u + j * dw) * pixel
                        _copy(to, source, size, 1, roomy and source + size <= last)
                    else:
                        _copy(to, padding, size, 0, roomy)
                    to += size
            column += places
            if column == columns:
                row, column = row + 1, 0
                if row == rows:
                    image, row = image + height * line, 0
        return 0

    return kernel


def patches_launch(window: Window, height: int, width: int, channels: int, padding: Array) -> Launch:
    """Copy each window's pixels, in (kh, kw, c) order. `padding` is one element of the images' dtype."""
    item = padding.itemsize
    filler = np.full(VECTOR_BYTES // item, padding).view(np.int64).tolist()
    params = [*window.words(height, width, channels * item), item, *filler]
    return Launch(
        Kernel(_patches, *window.kernel), params, cost=0.03 * item, grain=window.kernel[0] * window.kernel[1] * channels
    )
