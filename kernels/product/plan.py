"""Laying out what a layer's kernel reads."""

import ctypes
import math
from typing import Any

import numpy as np

from mtop.kernels.base import Array
from mtop.kernels.jit.code import compile_code
from mtop.kernels.jit.launch import Kernel, Launch, address_of, aligned_bytes
from mtop.kernels.jit.vectors import VECTOR_BYTES
from mtop.kernels.product import bands, winograd
from mtop.kernels.product.choice import Work, methods, parts
from mtop.kernels.product.finish import Constants
from mtop.kernels.product.inner import PLANE_BYTES, run_length
from mtop.kernels.product.lanes import INTERLEAVED_ORDER, LANES
from mtop.kernels.product.layer import POINT, Layer, totals
from mtop.kernels.product.tiles import Method, block, stays_interleaved
from mtop.kernels.product.windows import Window

ALLOCATOR = ctypes.pythonapi.PyMem_RawMalloc, ctypes.pythonapi.PyMem_RawFree  # these two need no GIL
_USUAL_COUNT = 240  # of rows, where their number is unknown
_CYCLES_PER_NS = 4


class LayerLaunch(Launch):
    """A layer's kernel, for any number of images of one size. Its table is the shortcut's codes, `inner` y's size.

    It is fastest for `count` images on `threads` threads. The layer must be consistent, and fit the images.
    """

    def __init__(
        self,
        layer: Layer,
        height: int,
        width: int,
        count: int | None = None,
        threads: int = 1,
        method: Method | None = None,
    ) -> None:
        if layer.window == Window((height, width)) and not layer.depthwise:
            layer = layer._replace(weights=layer.weights.reshape(layer.outputs, 1, 1, -1), window=POINT)
            height = width = 1
        is_matrix = layer.window == POINT and not layer.pool and not (layer.depthwise and width > 1)
        if is_matrix:
            height, width = max(count * height * width if count else _USUAL_COUNT, height * width), 1
        ways = [method] if method else methods(layer, height, width)
        work = self._work = min((Work(layer, height, width, way) for way in ways), key=Work.cycles)
        self.method, self.most_parts = work.method, threads
        self._band_rows, self.tile = work.bands(threads)
        self._kept: list[Array] = []
        fields = {"height": 0 if is_matrix else height, **self._geometry(), **self._band(), **self._blocks()}
        super().__init__(
            Kernel(bands.drive, compiler=compile_code),
            [int(fields[name]) for name in bands.PARAMS.names or ()],
            cost=work.cycles() / (layer.outputs * math.prod(layer.size(height, width)) * _CYCLES_PER_NS),
            grain=1,
        )

    def _keep(self, table: Any, dtype: Any = np.int64) -> int:
        self._kept.append(np.ascontiguousarray(table, dtype))
        return address_of(self._kept[-1])

    def _geometry(self) -> dict[str, Any]:
        layer, height, width, _ = self._work
        (rows, columns), pool = layer.size(height, width), layer.pool or POINT
        malloc, free = (ctypes.cast(function, ctypes.c_void_p).value for function in ALLOCATOR)
        return {
            "malloc": malloc,
            "free": free,
            "width": width,
            "inputs": layer.inputs,
            "pad_code": layer.pad_code,
            "pad_top": layer.window.pads[0],
            "pad_left": layer.window.pads[1],
            "pad_right": layer.window.pads[3],
            "row_stride": layer.window.strides[0],
            "sum_rows": self._work.sum_size[0],
            "sum_columns": self._work.sum_size[1],
            "outputs": layer.outputs,
            "place_channels": layer.outputs * self._work.place_size[1] if layer.depthwise else layer.outputs,
            "item_bytes": np.dtype(layer.result).itemsize,
            "steps": 0 if layer.thresholds is None else layer.thresholds.shape[1],
            "rows": rows,
            "columns": columns,
            "pool": compile_code(bands.pool) if layer.pool else 0,
            "pool_height": pool.kernel[0],
            "pool_width": pool.kernel[1],
            "pool_down": pool.strides[0],
            "pool_across": pool.strides[1],
            "pool_top": pool.pads[0],
            "pool_left": pool.pads[1],
        }

    def _reads_in_place(self) -> bool:
        """Whether the input needs no padding or conversion, and no load runs past a pixel that it needs."""
        work = self._work
        run, load = (work.runs[1], 4) if self.method.scheme == "direct" else (work.layer.inputs, VECTOR_BYTES)
        return run % load == 0 and work.staging.kind == "bytes" and not any(work.layer.window.pads)

    def _band(self) -> dict[str, Any]:
        work, strides = self._work, self._work.layer.window.strides
        shape = work.sum_rows(self._band_rows), work.sum_size[1]
        # The last place may overlap the one before it.
        down, across = (np.minimum(np.arange(0, n, k), n - k) for n, k in zip(shape, work.place_size, strict=True))
        corners = np.add.outer(down * strides[0] * work.line_bytes, across * strides[1] * work.pixel_bytes).ravel()
        staged_rows, in_place = work.staged_rows(shape[0]), self._reads_in_place()
        sizes = {
            "levels_at": winograd.POSITIONS * math.prod(self.tile) * VECTOR_BYTES * work.spreads,
            "spread_at": (math.prod(shape) + 1) * VECTOR_BYTES * bool(work.layer.pool),
            "staged_at": corners.size * work.square_bytes,
            "scratch_bytes": 0 if in_place else staged_rows * work.line_bytes + 2 * VECTOR_BYTES,
        }
        return {
            **dict(zip(sizes, np.cumsum(list(sizes.values())), strict=True)),
            "stage": 0 if in_place else compile_code(bands.stage, work.staging),
            "spread": compile_code(bands.spread, work.staging) if work.spreads else 0,
            "band_rows": self._band_rows,
            "band_sum_rows": shape[0],
            "band_staged_rows": staged_rows,
            "pixel_bytes": work.pixel_bytes,
            "places": corners.size,
            "sources": self._keep(np.arange(corners.size) * work.square_bytes if work.spreads else corners),
            "corners": self._keep(corners),
            "first_pixels": self._keep(np.add.outer(down * shape[1], across)),
            "lift": 2 * work.layer.top,
            "position_bytes": work.position_bytes,
        }

    def _offsets(self, words: int) -> Array:
        """Where each word lies, from the start of a place; for a depthwise product, each tap."""
        work, inner, window = self._work, self.method.inner, self._work.layer.window
        down, across = (np.arange(n) * gap for n, gap in zip(window.kernel, window.dilations, strict=True))
        taps, within = np.add.outer(down * work.line_bytes, across * work.pixel_bytes), 4 * np.arange(words)
        if work.layer.depthwise:
            return _padded(taps.ravel(), inner.channels)
        if work.spreads:
            return np.add.outer(np.arange(winograd.POSITIONS) * work.position_bytes, within)
        if inner.kind == "planes":
            within = within // PLANE_BYTES * PLANE_BYTES * inner.planes + within % PLANE_BYTES
        return np.add.outer(taps.reshape(work.runs[0], -1)[:, 0], within)

    def _blocks(self) -> dict[str, Any]:
        work, layer, inner = self._work, self._work.layer, self.method.inner
        constants, top = Constants(layer), layer.top * (winograd.CODE_GROWTH if work.spreads else 1)
        weights: Array = layer.weights.astype(inner.weight_type, copy=False)
        weights = winograd.spread_weights(weights) if work.spreads else weights
        weights = weights.reshape(layer.outputs, winograd.POSITIONS if work.spreads else 1, -1, work.runs[1])
        packed, starts = inner.pack(_padded(weights, inner.channels))
        starts = starts.sum(axis=2)
        if work.spreads:
            lifted = np.arange(winograd.POSITIONS) != winograd.SHARED
            starts -= 2 * layer.top * lifted * totals(weights[:, :, 0])
            starts[:, winograd.SHARED] -= constants.origin << winograd.SHIFT
        else:
            starts[:, 0] -= constants.origin
        positions = [part for k in range(starts.shape[1]) for part in (starts[:, k], packed[:, k])]
        blocks = self._in_blocks([*constants.words, *positions])
        if layer.depthwise:
            first = 0 if stays_interleaved(self.method, constants.finish) else len(constants.words)
            blocks[:, first:] = blocks[:, first:, INTERLEAVED_ORDER]
        places, row_bytes = work.places(work.sum_rows(self._band_rows)), blocks[0, 0].nbytes
        return {
            "block": compile_code(block, self.method, self.tile, constants.finish),
            "blocks": len(blocks),
            "block_channels": blocks.shape[2],
            "block_bytes": blocks[0].nbytes,
            "constants": self._keep(blocks, np.int32),
            "weights_at": row_bytes * len(constants.words),
            "words": math.prod(packed.shape[2:4]),
            "offsets": self._keep(self._offsets(packed.shape[3])),
            "run": run_length(top, max(int(weights.max()), -int(weights.min()))) if inner.kind == "pairs" else 0,
            "pace": row_bytes * inner.weight_words * self.tile.places // places,
            "place_share": blocks[0].nbytes // places,
            "threshold_rows": self._keep(constants.rows, np.int32),
        }

    def _in_blocks(self, tables: list[Array]) -> Array:
        """Tables with a row for each output, as (blocks, all their columns, a block's channels).

        Spare channels, and those of pixels abreast, repeat the real ones.
        """
        table = np.hstack([part.astype(np.int32, copy=False).reshape(len(part), -1) for part in tables])
        channels = self.tile.vectors * LANES
        count = parts(len(table), channels)
        blocks = aligned_bytes(4 * count * table.shape[1] * channels).view(np.int32).reshape(count, -1, channels)
        for number, target in enumerate(blocks):
            target[...] = table.take(range(number * channels, (number + 1) * channels), axis=0, mode="wrap").T
        return blocks


def _padded(array: Array, multiple: int) -> Array:
    extra = -array.shape[-1] % multiple
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)]) if extra else array
