"""Kernels that read a raw threshold table: one lays it out for the search, one counts straight from it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mtop.kernels.base import Array, DType
from mtop.kernels.jit.launch import Kernel, KernelBody, address_of
from mtop.kernels.jit.pointers import helper, pointer, reinterpret
from mtop.kernels.threshold.convert import compare_dtype

# The parameters of every threshold kernel. WIDTH is a whole number of periods of the channel pattern, and
# PITCH is the distance between nodes in the column layout, or 0 without one.
CHANNELS, STEPS, DEPTH, INNER, WIDTH, PITCH, SCALE, BIAS = range(8)


def _round_up(stored: DType, target: DType) -> Callable[[Any], tuple[bool, Any]]:
    """Make `t -> (can count, v)`, where `x >= t` exactly when `x >= v`, for every x of the target type."""
    to, back, bits = target.type, stored.type, np.dtype(f"i{target.itemsize}").type
    stored_is_float = stored.kind == "f"
    if target.kind == "f":
        past_stored = np.inf if stored_is_float else float(np.iinfo(stored).max + 1)

        def to_float(t: Any) -> tuple[bool, Any]:
            v = to(t)
            if v < t if stored_is_float else v < past_stored and back(v) < t:
                v = reinterpret(bits(reinterpret(v, bits) + (-1 if v < 0 else 1)), to)
            return v == v, v

        return helper(to_float)

    least, most = np.iinfo(target).min, np.iinfo(target).max
    if stored_is_float:
        low, past = float(least), float(most + 1)

        def float_to_integer(t: Any) -> tuple[bool, Any]:
            v = np.ceil(np.float64(t))
            return v < past, to(max(v, low) if v < past else 0.0)

        return helper(float_to_integer)

    floor, ceiling = back(max(least, np.iinfo(stored).min)), back(min(most, np.iinfo(stored).max))
    return helper(lambda t: (t <= ceiling, to(max(t, floor))))


def _sorter(dtype: DType) -> Callable[[int, int], None]:
    """A bitonic sort, for a power of two of elements: in place, and with no branch to mispredict."""
    kind, item = dtype.type, dtype.itemsize

    def sort(row: int, size: int) -> None:
        block = 2
        while block <= size:
            gap = block // 2
            while gap:
                for start in range(0, size, 2 * gap):
                    first, second = row + start * item, row + (start + gap) * item
                    low, high = (second, first) if start & block else (first, second)
                    for k in range(gap):
                        a, b = pointer(low, kind)[k], pointer(high, kind)[k]
                        pointer(low, kind)[k], pointer(high, kind)[k] = (a if a < b else b), (b if a < b else a)
                gap //= 2
            block *= 2

    return helper(sort)


def lay_out(stored: DType, target: DType) -> KernelBody:
    """Write the raw table at x to y as [columns, trees, one row of scratch]."""
    round_up, sort = _round_up(stored, target), _sorter(target)
    raw_type, kind, size = stored.type, target.type, target.itemsize
    last = kind(np.inf if target.kind == "f" else np.iinfo(target).max)
    never = kind(np.nan) if target.kind == "f" else last

    def kernel(params: int, table: int, x: int, y: int, inner: int, begin: int, end: int) -> int:
        p = pointer(params, np.int64)
        channels, steps, nodes, pitch = p[CHANNELS], p[STEPS], 1 << p[DEPTH], p[PITCH]
        raw, columns = pointer(x, raw_type), pointer(y, kind)
        trees = pointer(y + nodes * pitch * size, kind)
        scratch = y + nodes * (pitch + channels) * size
        row = pointer(scratch, kind)
        for channel in range(channels):
            real, ordered = 0, True
            for step in range(steps):
                counts, value = round_up(raw[channel * steps + step])
                if counts:
                    ordered &= real == 0 or row[real - 1] <= value
                    row[real] = value
                    real += 1
            if not ordered:
                for step in range(real, nodes):
                    row[step] = last
                sort(scratch, nodes)
            for step in range(real, nodes):
                row[step] = never
            trees[channel * nodes] = real
            for level in range(p[DEPTH]):
                gap = nodes >> level
                for k in range(1 << level):
                    trees[channel * nodes + (1 << level) + k] = row[k * gap + gap // 2 - 1]
        for column in range(pitch):
            channel = column // p[INNER] % channels
            for node in range(nodes):
                columns[node * pitch + column] = trees[channel * nodes + node]
        return 0

    return kernel


def ascending_rows(table: Array, target: DType) -> Array | None:
    """A raw table's rows in order, as the search compares them. None if some threshold can never count."""
    channels, steps = table.shape
    depth, places = steps.bit_length(), np.arange(1, steps + 1)
    params, trees = np.array([channels, steps, depth, 1, 0, 0], np.int64), np.empty((channels + 1, 1 << depth), target)
    Kernel(lay_out, table.dtype, target).call(address_of(params), 0, address_of(table), address_of(trees), 0, 0, 0)
    nodes = ((1 << depth) + places) // (2 * (places & -places))
    return trees[:-1].take(nodes, axis=1) if (trees[:-1, 0] == steps).all() else None


def count_directly(stored: DType, source: DType, result: DType) -> KernelBody:
    """Compare each element with its whole raw row: best when a row meets too few elements to repay sorting."""
    raw_type, x_type, y_type, size = stored.type, source.type, result.type, stored.itemsize
    wide = compare_dtype(source).type
    round_up = _round_up(stored, compare_dtype(source))
    numba_is_exact = all(dtype.kind == "f" or dtype.itemsize < 8 for dtype in (stored, source))

    def kernel(params: int, table: int, x: int, y: int, inner: int, begin: int, end: int) -> int:
        p, reals = pointer(params, np.int64), pointer(params, np.float64)
        channels, steps, scale, bias = p[CHANNELS], p[STEPS], y_type(reals[SCALE]), y_type(reals[BIAS])
        channel, place = begin // inner % channels, begin % inner
        for at in range(begin, end):
            value, row = wide(pointer(x, x_type)[at]), pointer(table + channel * steps * size, raw_type)
            count = 0
            for step in range(steps):
                if numba_is_exact:
                    count += value >= row[step]
                else:
                    counts, threshold = round_up(row[step])
                    count += counts & (value >= threshold)
            pointer(y, y_type)[at] = y_type(count) * scale + bias
            place += 1
            if place == inner:
                channel, place = (0 if channel + 1 == channels else channel + 1), 0
        return 0

    return kernel
