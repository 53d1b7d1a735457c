"""The loops that take the search over a tensor seen as (outer, channels, inner).

Each is a kernel in the sense of `launch.py`, and handles any range of elements.
"""

from typing import Any

import numpy as np

from mtop.kernels.jit.launch import KernelBody
from mtop.kernels.jit.pointers import helper, pointer, prefetch, stack
from mtop.kernels.jit.vectors import VECTOR_BYTES, lane_count
from mtop.kernels.threshold.convert import compare_dtype
from mtop.kernels.threshold.doubts import QUEUE_BYTES
from mtop.kernels.threshold.search import Variant, last_step, tile_steps, vector_step
from mtop.kernels.threshold.tables import BIAS, CHANNELS, PITCH, SCALE, WIDTH

_LINE_BYTES = 64
_LEAD = 1024  # elements
_LIGHT_DEPTH = 4
_TILES_DOWN = 4  # tiles that use the same trees before the walk moves sideways
_queue_space = stack(QUEUE_BYTES)


@helper
def _job(params: int, table: int, x: int, y: int, queue: int) -> Any:
    reals = pointer(params, np.float64)
    pointer(queue, np.int64)[0] = 0
    return x, y, table, queue, pointer(params, np.int64)[PITCH], reals[SCALE], reals[BIAS]


def _fetcher(variant: Variant) -> Any:
    """Prefetch four vectors of x and y. The hardware alone falls behind when the search is long or hops about."""
    lanes, x_bytes, y_bytes = (
        lane_count(compare_dtype(variant.source)),
        variant.source.itemsize,
        variant.result.itemsize,
    )
    line = _LINE_BYTES // max(x_bytes, y_bytes)
    # Where a light search writes y in order, Zen 4 does not read it first, unless it is asked to.
    fetches_y = variant.depth > _LIGHT_DEPTH or variant.walk in ("columns", "tiles")

    def fetch(x: int, y: int, start: int) -> None:
        for offset in range(0, 4 * lanes, line):
            prefetch(x + (start + offset) * x_bytes)
            if fetches_y:
                prefetch(y + (start + offset) * y_bytes)

    return helper(fetch)


def planes(variant: Variant) -> KernelBody:
    """All lanes in one channel. Four vectors are in flight: from one long plane, or from four short ones."""
    step, finish = vector_step(variant), last_step(variant)
    lanes, nodes = lane_count(compare_dtype(variant.source)), 1 << variant.depth
    short, fetch = variant.walk == "short planes", _fetcher(variant)

    def kernel(params: int, table: int, x: int, y: int, inner: int, begin: int, end: int) -> int:
        job = _job(params, table, x, y, _queue_space())
        last_row = (pointer(params, np.int64)[CHANNELS] - 1) * nodes
        if last_row == 0:
            inner = end
        at, stop = begin, (begin // inner + 1) * inner
        row = begin // inner * nodes % (last_row + nodes)
        while at < end:
            if short and at + inner == stop and at + 4 * inner <= end and row + 3 * nodes <= last_row:
                rows = (row, row + nodes, row + 2 * nodes, row + 3 * nodes)
                ahead = at + max(4 * inner, _LEAD)
                while at + lanes <= stop:
                    fetch(x, y, ahead)
                    ahead += 4 * lanes
                    step(job, ((at, at + inner, at + 2 * inner, at + 3 * inner), rows, None))
                    at += lanes
                if at < stop:
                    fetch(x, y, ahead)
                    step(job, ((at, at + inner, at + 2 * inner, at + 3 * inner), rows, stop - at))
                stop, row = stop + 3 * inner, rows[3]
            else:
                stop = min(stop, end)
                while not short and at + 4 * lanes <= stop:
                    fetch(x, y, at + _LEAD)
                    starts = (at, at + lanes, at + 2 * lanes, at + 3 * lanes)
                    step(job, (starts, (row, row, row, row), None))
                    at += 4 * lanes
                while at < stop:
                    step(job, ((at,), (row,), min(stop - at, lanes)))
                    at += lanes
            at, stop = stop, stop + inner
            row = 0 if row == last_row else row + nodes
        finish(job, ())
        return 0

    return kernel


def columns(variant: Variant) -> KernelBody:
    """Each lane in its own channel, for shallow trees. The table has one column per element of a period."""
    step, finish, fetch = vector_step(variant), last_step(variant), _fetcher(variant)
    lanes = lane_count(compare_dtype(variant.source))
    # Four vectors, whole periods apart, use each load from the table. A line has too few loads to repay the hops.
    shares_loads = variant.depth > 2 and not variant.even

    def kernel(params: int, table: int, x: int, y: int, inner: int, begin: int, end: int) -> int:
        job = _job(params, table, x, y, _queue_space())
        width = pointer(params, np.int64)[WIDTH]
        apart, top = -(-16 * lanes // width) * width, begin
        while top < end:
            banded = shares_loads and top + 4 * apart <= end
            at, stop, column = top, top + apart if banded else end, begin % width
            while at + lanes <= stop:
                if banded:
                    fetch(x, y, top + max(4 * apart, _LEAD) + 4 * (at - top))
                    starts = (at, at + apart, at + 2 * apart, at + 3 * apart)
                    step(job, (starts, (column, column, column, column), None))
                else:
                    step(job, ((at,), (column,), None))
                at, column = at + lanes, column + lanes
                if column >= width:
                    column -= width
            if at < stop:
                for start in range(at, top + 4 * apart if banded else stop, apart):
                    step(job, ((start,), (column,), stop - at))
            top = top + 4 * apart if banded else end
        finish(job, ())
        return 0

    return kernel


def tiles(variant: Variant) -> KernelBody:
    """For deep trees and short planes: turn square tiles, so that all lanes of a vector share a channel."""
    read, count, write = tile_steps(variant)
    lanes, nodes = lane_count(compare_dtype(variant.source)), 1 << variant.depth
    fetch = _fetcher(variant)
    tile_space, rows_space = stack(max(lanes, 4) * VECTOR_BYTES), stack(max(lanes, 4) * 8)

    def kernel(params: int, table: int, x: int, y: int, inner: int, begin: int, end: int) -> int:
        job = _job(params, table, x, y, _queue_space())
        width, channels = pointer(params, np.int64)[WIDTH], pointer(params, np.int64)[CHANNELS]
        tile, rows = tile_space(), pointer(rows_space(), np.int64)
        band = _TILES_DOWN * lanes * width
        for top in range(begin, end, band):
            channel, place, ahead = top // inner % channels, top % inner, top + band
            for left in range(0, min(width, end - top), lanes):
                for k in range(max(lanes, 4)):
                    rows[k] = channel * nodes
                    place += k < lanes
                    if place == inner:
                        channel, place = (0 if channel + 1 == channels else channel + 1), 0
                used = min(lanes, width - left)
                for start in range(top + left, min(top + band, end), lanes * width):
                    whole = used == lanes and start + (lanes - 1) * width + lanes <= end
                    if whole:
                        read(job, (tile, start, width, None))
                    else:
                        read(job, (tile, start, width, (used, end)))
                    for k in range(0, min(used, end - start), 4):
                        fetch(x, y, ahead)  # the next band, in memory order
                        ahead += 4 * lanes
                        trees = (rows[k], rows[k + 1], rows[k + 2], rows[k + 3])
                        count(job, (tile, (k, k + 1, k + 2, k + 3), trees))
                    if whole:
                        write(job, (tile, start, width, None))
                    else:
                        write(job, (tile, start, width, (used, end)))
        return 0

    return kernel


WALKS = {"planes": planes, "short planes": planes, "columns": columns, "tiles": tiles}
