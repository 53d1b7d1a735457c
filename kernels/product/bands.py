"""The outer loops of a layer's kernel.

A band of output rows has its input staged in scratch space: padded, and in the form that the inner product reads.
Then each block of output channels is computed for the band, and pooled. Threads share out the (band, block) pairs.
"""

import numpy as np

from mtop.kernels.jit.code import I8, I16, Code, Term, vector
from mtop.kernels.jit.launch import TABLE_ALIGNMENT
from mtop.kernels.jit.vectors import VECTOR_BYTES
from mtop.kernels.product import winograd
from mtop.kernels.product.inner import PLANE_BYTES, Inner

_FIELDS = (
    # Functions. `stage`, `spread` and `pool` are 0 where there is no such step.
    "malloc free stage spread block pool",
    # Scratch space: its size, and where its parts start. Winograd's sums come first.
    "scratch_bytes levels_at spread_at staged_at",
    # The input, and its padding. A `height` of 0 stands for a matrix, all of whose rows make one image.
    "height width inputs pad_code pad_top pad_left pad_right row_stride",
    # The sums, and the result after the pool.
    "sum_rows sum_columns outputs place_channels item_bytes steps rows columns",
    "pool_height pool_width pool_down pool_across pool_top pool_left",
    # One band: its rows at each step, and its places, of one pixel or a few.
    "band_rows band_sum_rows band_staged_rows pixel_bytes places sources corners first_pixels lift position_bytes",
    # One block: its channels and bytes, where in a place each word lies, and how fast to prefetch the next block.
    "blocks block_channels block_bytes constants weights_at words offsets run pace place_share threshold_rows",
)
PARAMS = np.dtype([(name, np.int64) for names in _FIELDS for name in names.split()])
_CODES = vector(I8, VECTOR_BYTES)


def drive(code: Code, params: Term, shortcut: Term, x: Term, y: Term, size: Term, begin: Term, end: Term) -> Term:
    """A kernel in the sense of `launch.py`. `size` is that of y, and `begin` to `end` only measure out a share."""
    p = code.fields(params, PARAMS)
    all_rows, is_matrix = size // (p.columns * p.outputs), p.height.equals(0)
    height, sum_rows, rows = (is_matrix.pick(all_rows, n) for n in (p.height, p.sum_rows, p.rows))
    bands = (rows + p.band_rows - 1) // p.band_rows
    first, last = (at * (all_rows // rows * bands * p.blocks) // size for at in (begin, end))
    level_bytes = p.block_channels.at_most(p.outputs)
    space = code.call(p.malloc, p.scratch_bytes + TABLE_ALIGNMENT)
    scratch = (space + (TABLE_ALIGNMENT - 1)) & -TABLE_ALIGNMENT
    with code.when(space.differs(0) & (first < last)):
        for band in code.range(first // p.blocks, (last + p.blocks - 1) // p.blocks):
            # An image's last band overlaps the one before it. A matrix's is short.
            image, row = band // bands, band % bands * p.band_rows
            row = is_matrix.pick(row, row.at_most(rows - p.band_rows))
            missing = (row + p.band_rows - rows).at_least(0)
            sum_row = (row * p.pool_down - p.pool_top).at_least(0).at_most(sum_rows - p.band_sum_rows + missing)
            top, pixels = sum_row * p.row_stride - p.pad_top, x + image * height * p.width * p.inputs
            source = p.stage.equals(0).pick(pixels + top * p.width * p.inputs, scratch + p.staged_at)
            with code.when(p.stage.differs(0)):
                code.call(p.stage, params, pixels, height, top, top + p.band_staged_rows - missing, source)
            with code.when(p.spread.differs(0)):
                code.call(p.spread, params, source, scratch + p.spread_at)
            source = p.spread.equals(0).pick(source, scratch + p.spread_at)
            beside = shortcut + (image * sum_rows + sum_row) * p.sum_columns * p.outputs
            results = y + (image * rows + row) * p.columns * p.outputs * p.item_bytes
            for block in code.range((first - band * p.blocks).at_least(0), (last - band * p.blocks).at_most(p.blocks)):
                channel = block * p.block_channels
                to, levels, pools = results + channel * p.item_bytes, scratch + p.levels_at, p.pool.differs(0)
                target, pitch = pools.pick(levels, to), pools.pick(level_bytes, p.outputs * p.item_bytes)
                code.call(p.block, params, block, source, p.places - missing, beside + channel, target, pitch, scratch)
                with code.when(pools):
                    count = (p.outputs - channel).at_most(p.block_channels)
                    code.call(p.pool, params, levels - sum_row * p.sum_columns * pitch, row, to, count)
    code.call(p.free, space)
    return space.equals(0).convert("zext", space.type)


def stage(code: Code, inner: Inner, params: Term, image: Term, height: Term, top: Term, bottom: Term, to: Term) -> None:
    """Pad and convert rows `top` to `bottom`. Each store may run over by two vectors, into what is written next."""
    p = code.fields(params, PARAMS)
    padding = p.pad_code.convert("trunc", I8).splat(VECTOR_BYTES)

    def put(target: Term, pixels: Term, source: Term | None) -> None:
        if inner.kind != "planes":
            for at in code.range(0, pixels * p.inputs, VECTOR_BYTES):
                codes = padding if source is None else code.load_some(source + at, VECTOR_BYTES, pixels * p.inputs - at)
                wide = inner.kind == "shorts"
                code.store(target + at * (2 if wide else 1), codes.convert("zext", I16) if wide else codes)
            return
        for pixel in code.range(0, pixels):
            for at in code.carry([], 0, p.inputs, VECTOR_BYTES):
                start = pixel * p.inputs + at
                codes = padding if source is None else code.load_some(source + start, VECTOR_BYTES, p.inputs - at)
                planes = target + pixel * p.pixel_bytes + (at >> 3) * inner.planes
                for plane in range(inner.planes):
                    code.store(planes + plane * PLANE_BYTES, (codes & (1 << plane)).differs(0).bits())

    width = p.pad_left + p.width + p.pad_right
    for row in code.range(top, bottom):
        line, inside = to + (row - top) * width * p.pixel_bytes, (row >= 0) & (row < height)
        put(line, inside.pick(p.pad_left, width), None)
        with code.when(inside):
            put(line + p.pad_left * p.pixel_bytes, p.width, image + row * p.width * p.inputs)
            put(line + (p.pad_left + p.width) * p.pixel_bytes, p.pad_right, None)


def spread(code: Code, inner: Inner, params: Term, staged: Term, to: Term) -> None:
    """Turn each place's 4x4 staged pixels into Winograd's positions."""
    p, element = code.fields(params, PARAMS), I16 if inner.kind == "shorts" else I8
    kind = vector(element, 8 * VECTOR_BYTES // element.width)
    lift = p.lift.convert("trunc", element).splat(kind.count)
    line = (p.pad_left + p.width + p.pad_right) * p.pixel_bytes
    for place in code.range(0, p.places):
        corner, target = staged + code.entry(p.corners, place), to + code.entry(p.sources, place)
        for at in code.carry([], 0, p.pixel_bytes, VECTOR_BYTES):
            square = [[code.load(corner + at + line * i + p.pixel_bytes * j, kind) for j in range(4)] for i in range(4)]
            for position, codes in enumerate(winograd.spread_codes(square, lift)):
                code.store(target + at + p.position_bytes * position, codes)


def pool(code: Code, params: Term, levels: Term, first_row: Term, to: Term, count: Term) -> None:
    """Pool `count` channels of a band. `levels` is where row 0 of the block's levels would lie."""
    p = code.fields(params, PARAMS)
    for row in code.range(0, p.band_rows):
        top = (first_row + row) * p.pool_down - p.pool_top
        for column in code.range(0, p.columns):
            left, most = column * p.pool_across - p.pool_left, [code.zeros(_CODES)]
            for i in code.carry(most, top.at_least(0), (top + p.pool_height).at_most(p.sum_rows)):
                for j in code.carry(most, left.at_least(0), (left + p.pool_width).at_most(p.sum_columns)):
                    pixel = levels + (i * p.sum_columns + j) * p.block_channels.at_most(p.outputs)
                    most[0] = most[0].intrinsic("umax", code.load(pixel, _CODES))
            code.store_some(to + (row * p.columns + column) * p.outputs, most[0], count)
