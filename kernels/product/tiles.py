"""The inner loops of a layer's kernel: a tile of a few places by one block of channels stays in registers.

A block's constants are the finish's words, and then for each position a row of starting sums and a row of weights
for each word of the input. A table says where in a place each word lies, so one loop serves every window.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from mtop.kernels.jit.code import I8, I32, Code, Term, vector
from mtop.kernels.jit.vectors import VECTOR_BYTES
from mtop.kernels.product import winograd
from mtop.kernels.product.bands import PARAMS
from mtop.kernels.product.finish import Finish, emit_finish
from mtop.kernels.product.inner import PLANE_BYTES, Inner, widened
from mtop.kernels.product.lanes import LANES, WORDS, in_channel_order, interleaved, narrowed, split

_LEAD_PIXELS = 12
MOST_SINGLES = 2  # more places left over than this are done as a whole tile, which overlaps the one before


class Method(NamedTuple):
    """How sums are made. `scheme` is "direct", "winograd" or "depthwise"."""

    scheme: str
    inner: Inner


class Tile(NamedTuple):
    places: int
    vectors: int


def stays_interleaved(method: Method, finish: Finish) -> bool:
    """Whether a depthwise product's lanes keep their order to the end, where narrowing undoes it for nothing."""
    return method.scheme == "depthwise" and finish.result == "uint8" and not finish.shortcut


def block(
    code: Code,
    method: Method,
    tile: Tile,
    finish: Finish,
    params: Term,
    number: Term,
    source: Term,
    places: Term,
    shortcut: Term,
    to: Term,
    pitch: Term,
    scratch: Term,
) -> None:
    """Compute block `number` at all of a band's places. Results go `pitch` bytes apart."""
    emitter = _Block(code, method, tile.vectors, finish, params, number, (shortcut, to, pitch))
    left = places % tile.places
    singles = ((left <= MOST_SINGLES) | (places < tile.places)).pick(left, 0)
    for first in code.range(0, places - singles, tile.places):
        emitter.tile(source, first.at_most(places - tile.places), tile.places, scratch)
    for place in code.range(places - singles, places):
        emitter.tile(source, place, 1, scratch)


class _Block:
    def __init__(
        self, code: Code, method: Method, vectors: int, finish: Finish, params: Term, number: Term, ends: Sequence[Term]
    ) -> None:
        self.code, (self.scheme, self.inner), self.vectors, self.finish = code, method, vectors, finish
        self.shortcut, self.to, self.pitch = ends
        self.p = p = code.fields(params, PARAMS)
        self.is_interleaved = stays_interleaved(method, finish)
        self.row_bytes = vectors * VECTOR_BYTES
        self.constants, self.channel = p.constants + number * p.block_bytes, number * p.block_channels
        self.channels = (p.place_channels - self.channel).at_most(p.block_channels)

    def row(self, address: Term, count: int = 1) -> list[Term]:
        return [self.code.load(address + k * VECTOR_BYTES, WORDS) for k in range(count * self.vectors)]

    def tile(self, source: Term, first: Term, count: int, scratch: Term) -> None:
        code, p = self.code, self.p
        source = source + self.channel if self.scheme == "depthwise" else source
        sources = [code.opaque(source + code.entry(p.sources, first + k)) for k in range(count)]
        weights = self.constants + p.weights_at
        ahead = self.constants + p.block_bytes + first * p.place_share  # this tile's part of the next block
        if self.scheme != "winograd":
            sums = self.sums(sources, weights, p.offsets, ahead)
            if self.scheme == "depthwise" and not self.is_interleaved:
                sums = [total for k in range(0, len(sums), 4) for total in in_channel_order(sums[k : k + 4])]
            pixels = [first + k for k in range(count)]
            self.write([code.entry(p.first_pixels, k) for k in pixels] if self.scheme == "depthwise" else pixels, sums)
            return
        position_bytes = count * self.row_bytes
        for position in code.carry([], 0, winograd.POSITIONS):
            before = position * p.words
            own = weights + (before + position) * self.row_bytes
            for k, total in enumerate(self.sums(sources, own, p.offsets + before * 8, ahead + before * p.pace)):
                code.store(scratch + position * position_bytes + k * VECTOR_BYTES, total)
        for place in code.carry([], 0, count):
            rows = [self.row(scratch + place * self.row_bytes + k * position_bytes) for k in range(winograd.POSITIONS)]
            squares = [winograd.gather_sums(column) for column in zip(*rows, strict=True)]
            pixel = code.entry(p.first_pixels, first + place)
            pixels = [pixel, pixel + 1, pixel + p.sum_columns, pixel + p.sum_columns + 1]
            self.write(pixels, [total for row in zip(*squares, strict=True) for total in row])

    def sums(self, sources: Sequence[Term], weights: Term, offsets: Term, ahead: Term) -> list[Term]:
        """The sums of each place in turn, a vector at a time."""
        code, p, inner = self.code, self.p, self.inner
        totals, zero = self.row(weights) * len(sources), code.zeros(WORDS)
        rows, step = weights + self.row_bytes, inner.weight_words * self.row_bytes
        entries = 8 * (inner.channels if self.scheme == "depthwise" else 1)  # bytes of `offsets` for each word

        def add_words(partial: list[Term], start: Term | int, stop: Term) -> list[Term]:
            state = [rows + start * step, offsets + start * entries, ahead + start * p.pace, *partial]
            end = offsets + stop * entries
            with code.repeat(state, lambda: state[1] < end):
                at, entry, coming = map(code.opaque, state[:3])
                row, partial = self.row(at, inner.weight_words), []
                if len(sources) > 1 and self.scheme != "depthwise":
                    code.prefetch(coming)
                taps = [code.entry(entry, k) for k in range(entries // 8)]
                for plane, place in itertools.product(range(inner.planes), sources):
                    for k, codes in enumerate(read([place + tap + plane * PLANE_BYTES for tap in taps])):
                        partial.append(inner.add(code, state[3 + len(partial)], codes, row[k :: self.vectors]))
                    code.complete(partial[-self.vectors :])
                state[:] = at + step, entry + entries, coming + p.pace, *partial
            return state[3:]

        def read(taps: Sequence[Term]) -> list[Term]:
            if self.scheme == "depthwise":
                return interleaved([code.load(tap, vector(I8, VECTOR_BYTES)) for tap in taps])
            return [code.load(taps[0], I32).splat(LANES)] * self.vectors

        if inner.kind == "pairs":
            for start in code.carry(totals, 0, p.words, p.run):
                pairs = add_words([zero] * len(totals), start, (start + p.run).at_most(p.words))
                totals[:] = [total + widened(code, pair) for total, pair in zip(totals, pairs, strict=True)]
            return totals
        count = len(totals)
        planes = add_words(totals + [zero] * count * (inner.planes - 1), 0, p.words)
        return [sum((planes[k + n * count] << n for n in range(1, inner.planes)), planes[k]) for k in range(count)]

    def write(self, pixels: Sequence[Term], sums: Sequence[Term]) -> None:
        code, p = self.code, self.p
        starts = [self.shortcut + pixel * p.outputs for pixel in pixels if self.finish.shortcut]
        for start in starts:  # a block's pixels lie too far apart for the processor to see this coming
            code.prefetch(start + _LEAD_PIXELS * p.outputs)
        shortcuts = [split(code.load_some(start, self.vectors * LANES, self.channels)) for start in starts]
        columns = []
        for k in range(self.vectors):
            words = (code.load(self.constants + at, WORDS) for at in itertools.count(k * VECTOR_BYTES, self.row_bytes))
            beside = [parts[k] for parts in shortcuts]
            columns.append(emit_finish(code, self.finish, sums[k :: self.vectors], beside, words, p.threshold_rows))
        for pixel, results in zip(pixels, zip(*columns, strict=True), strict=True):
            to = self.to + pixel * self.pitch
            if self.finish.result == "uint8":
                most = p.steps.convert("trunc", I8).splat(self.vectors * LANES)
                code.store_some(to, narrowed(code, results, self.is_interleaved).intrinsic("umin", most), self.channels)
            else:
                for k, result in enumerate(results):
                    code.store_some(to + k * VECTOR_BYTES, result, self.channels * 4 - k * VECTOR_BYTES)
