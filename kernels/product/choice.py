"""Choosing a layer's method, tile and bands, by a rough model in cycles that only has to rank the choices."""

from typing import NamedTuple

from mtop.kernels.jit.cache import has
from mtop.kernels.jit.vectors import VECTOR_BYTES
from mtop.kernels.product import winograd
from mtop.kernels.product.inner import PLANE_BYTES, Inner, usable
from mtop.kernels.product.lanes import LANES
from mtop.kernels.product.layer import POINT, WIDEST_SUMS, Layer
from mtop.kernels.product.tiles import MOST_SINGLES, Method, Tile
from mtop.kernels.product.windows import Window

_REGISTERS = 32 if VECTOR_BYTES == 64 or has("dotprod") else 16
_MOST_PLACES = 8  # each takes a general register
_MOST_WINOGRAD_SUMS = 16  # in a tile, so that those of all positions stay in the first-level cache
_BAND_BYTES = 160 << 10  # well within a second-level cache
_MOST_BAND_PLACES = 2048  # each has entries in tables
_BYTES_PER_CYCLE, _FINISH_CYCLES, _WINOGRAD_CYCLES = 32, 2, 40


def parts(length: int, part: int) -> int:
    return -(-length // part)


def methods(layer: Layer, height: int, width: int) -> list[Method]:
    """All the ways that this processor has to compute a layer."""
    least, most = int(layer.weights.min()), int(layer.weights.max())
    inners = usable(layer.top, least, most)
    if layer.depthwise:
        return [Method("depthwise", inner) for inner in inners if inner.kind != "planes"]
    found, spread = [Method("direct", inner) for inner in inners], winograd.WEIGHT_GROWTH * max(most, -least)
    is_plain_3x3 = layer.window._replace(pads=POINT.pads) == Window((3, 3))
    has_a_square = min(layer.window.steps(0, height), layer.window.steps(1, width)) >= 2
    sums_fit = layer.top * spread * layer.inputs < WIDEST_SUMS >> winograd.SHIFT
    if is_plain_3x3 and has_a_square and sums_fit and spread < 1 << 15:
        inners = usable(layer.top * winograd.CODE_GROWTH, -spread, spread)
        found += [Method("winograd", inner) for inner in inners if inner.kind != "planes"]
    return found


class Work(NamedTuple):
    """A layer on an image, by one method."""

    layer: Layer
    height: int
    width: int
    method: Method

    @property
    def spreads(self) -> bool:
        return self.method.scheme == "winograd"

    @property
    def sum_size(self) -> tuple[int, int]:
        return self.layer.window.steps(0, self.height), self.layer.window.steps(1, self.width)

    @property
    def staging(self) -> Inner:
        """Whose form the staged codes have. A depthwise product widens its own."""
        return Inner("bytes") if self.layer.depthwise or self.method.inner.kind == "pairs" else self.method.inner

    @property
    def pixel_bytes(self) -> int:
        planes = parts(self.layer.inputs, VECTOR_BYTES) * PLANE_BYTES * self.staging.planes
        return {"planes": planes, "shorts": 2 * self.layer.inputs}.get(self.staging.kind, self.layer.inputs)

    @property
    def line_bytes(self) -> int:
        return (self.width + sum(self.layer.window.pads[1::2])) * self.pixel_bytes

    @property
    def position_bytes(self) -> int:
        return parts(self.pixel_bytes, VECTOR_BYTES) * VECTOR_BYTES

    @property
    def square_bytes(self) -> int:
        """Of a place in Winograd's form. A power of two would put all of a tile in one set of the cache."""
        return (winograd.POSITIONS * self.position_bytes + VECTOR_BYTES) * self.spreads

    @property
    def runs(self) -> tuple[int, int]:
        """The runs of codes that one place multiplies, each padded to whole words, and their length."""
        _, kh, kw, inputs = self.layer.weights.shape
        if self.method.scheme != "direct":
            return (winograd.POSITIONS, inputs) if self.spreads else (1, kh * kw)
        apart = self.method.inner.kind == "planes" or self.layer.window.dilations[1] > 1
        return (kh * kw, inputs) if apart else (kh, kw * inputs)

    @property
    def place_size(self) -> tuple[int, int]:
        """The pixels that are computed as one. Few depthwise channels fill their vectors with neighbours."""
        if self.layer.depthwise and self.layer.window.strides[1] == 1:
            return 1, max(1, min(VECTOR_BYTES // self.layer.inputs, self.sum_size[1]))
        return (2, 2) if self.spreads else (1, 1)

    def sum_rows(self, band_rows: int) -> int:
        pool = self.layer.pool or POINT
        return min(self.sum_size[0], (band_rows - 1) * pool.strides[0] + pool.kernel[0])

    def staged_rows(self, sum_rows: int) -> int:
        window = self.layer.window
        return (sum_rows - 1) * window.strides[0] + (window.kernel[0] - 1) * window.dilations[0] + 1

    def places(self, sum_rows: int) -> int:
        return parts(sum_rows, self.place_size[0]) * parts(self.sum_size[1], self.place_size[1])

    def block_cycles(self, tile: Tile, places: int) -> float:
        """For one block of channels at so many places, with the loading of its weights."""
        words = self.runs[0] * parts(self.runs[1], self.method.inner.channels)
        each = words * self.method.inner.cycles + (
            _WINOGRAD_CYCLES + 4 * _FINISH_CYCLES if self.spreads else _FINISH_CYCLES
        )
        weight_bytes = words * self.method.inner.weight_words * tile.vectors * VECTOR_BYTES
        return _tile_cost(tile, places) * each + weight_bytes / _BYTES_PER_CYCLE

    def cycles(self) -> float:
        places = self.places(self.sum_size[0])
        tile = _tile(self.method, self.layer.outputs, places)
        return self.block_cycles(tile, places) * parts(self.layer.outputs, tile.vectors * LANES)

    def bands(self, threads: int) -> tuple[int, Tile]:
        """The rows in a band, and the tile, with which the busiest thread is done first."""
        rows, choices = self.layer.size(self.height, self.width)[0], []
        for band_rows in {parts(rows, count) for count in range(1, min(rows, _MOST_BAND_PLACES) + 1)}:
            sum_rows = self.sum_rows(band_rows)
            places = self.places(sum_rows)
            size = self.staged_rows(sum_rows) * self.line_bytes + places * self.square_bytes
            size += sum_rows * self.sum_size[1] * VECTOR_BYTES * bool(self.layer.pool)
            if sum_rows >= 2 or not self.spreads:
                choices.append((max(1, size / _BAND_BYTES, places / _MOST_BAND_PLACES), -band_rows, places))
        costs = []
        for excess, band_rows, places in sorted(choices)[:6] + sorted(choices)[-1:]:
            tile = _tile(self.method, self.layer.outputs, places)
            count, blocks = parts(rows, -band_rows), parts(self.layer.outputs, tile.vectors * LANES)
            each = self.block_cycles(tile, places)
            staging = parts(count, threads) * (self.staged_rows(self.sum_rows(-band_rows)) * self.line_bytes) / 16
            costs.append(((parts(count * blocks, threads) * each + staging) * excess**0.1, -band_rows, tile))
        return min(costs)[1:]


def _tile_cost(tile: Tile, places: int) -> float:
    """In products of one place by one vector. A small tile waits for loads, and for its own results."""

    def cost(count: int) -> float:
        return max(count * tile.vectors, 8) + 0.25 * (count + 3 * tile.vectors)

    whole, left = divmod(places, tile.places)
    return whole * cost(tile.places) + (left * cost(1) if left <= MOST_SINGLES or not whole else cost(tile.places))


def _tile(method: Method, outputs: int, places: int) -> Tile:
    """The fastest tile that the registers hold."""
    if method.scheme == "depthwise":
        return Tile(_REGISTERS // 8, 4)
    inner, tiles = method.inner, []
    for vectors in range(1, 5):
        spare = _REGISTERS - vectors * inner.weight_words - (1 if inner.kind == "bytes" else 2)
        spare = min(spare, _MOST_WINOGRAD_SUMS) if method.scheme == "winograd" else spare
        most = min(_MOST_PLACES, spare // (vectors * inner.planes))
        tiles += [Tile(count, vectors) for count in range(most, max(most - 3, 0), -1)]
    return min(tiles, key=lambda tile: parts(outputs, tile.vectors * LANES) * _tile_cost(tile, places))
