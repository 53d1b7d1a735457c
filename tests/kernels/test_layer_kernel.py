"""The layer kernel against numpy, by every method that this processor has, between pages that fault when touched."""

import ctypes
import itertools

import numpy as np
import pytest

from bench.variants import ONE, SAME, SHAPES, Shape, draw_layer, square
from mtop import MtopError
from mtop.kernels.product import choice, plan
from mtop.kernels.product.finish import BY_LINE, Constants
from mtop.kernels.product.layer import Layer
from mtop.kernels.product.windows import Window
from tests.helpers import assert_same_bits
from tests.kernels.guards import guarded


def taps(image, window, filler):
    """(samples, rows, columns, channels, kh, kw)"""
    (kh, kw), (sh, sw), (dh, dw), (top, left, bottom, right) = window
    padded = np.pad(image, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=filler)
    reach = (kh - 1) * dh + 1, (kw - 1) * dw + 1
    return np.lib.stride_tricks.sliding_window_view(padded, reach, (1, 2))[:, ::sh, ::sw, :, ::dh, ::dw]


def expected(layer, x, beside):
    def count(values, table):
        return (values[..., None] >= table).sum(axis=-1)

    windows, weights = taps(x.astype(float), layer.window, layer.pad_code), layer.weights.astype(float)
    if layer.depthwise:
        y = np.einsum("nhwcij,cij->nhwc", windows, weights[..., 0])
    else:
        y = np.tensordot(windows, weights, ((4, 5, 3), (1, 2, 3)))
    if layer.shortcut:
        gains, _, first = layer.shortcut
        y = gains[0] * (y if first is None else count(y, first)) + gains[1] * beside
    if layer.scaling is not None:
        return np.float32(y + layer.scaling[0]) * np.float32(layer.scaling[1]) + np.float32(layer.scaling[2])
    if layer.thresholds is None:
        return np.int32(y)
    y = np.uint8(count(y, layer.thresholds))
    return taps(y, layer.pool, 0).max(axis=(4, 5)) if layer.pool else y


@pytest.fixture(autouse=True)
def guarded_scratch(monkeypatch):
    """Scratch space full of junk, that ends at a guard page."""
    kept = []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
    def malloc(size):  # the kernel adds 64 bytes for alignment, and needs none of them here
        kept[:] = [guarded(np.full(max(1, (size - 1) // 64) * 64, 0xA5, np.uint8), True)]
        return kept[0].ctypes.data

    monkeypatch.setattr(plan, "ALLOCATOR", (malloc, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)))


def check(layer, x, beside=None, threads=3):
    """Run each method in uneven shares, last first."""
    wanted, found = expected(layer, x, beside), choice.methods(layer, *x.shape[1:3])
    # Of each scheme, shorts only where nothing else serves.
    for method in {method.scheme + str(method.inner.kind == "planes"): method for method in found}.values():
        launch = plan.LayerLaunch(layer, *x.shape[1:3], threads=threads, method=method)
        for at_end in (False, True):
            arrays = [
                guarded(a, at_end)
                for a in (x if beside is None else beside, x, np.full(wanted.shape, 77, wanted.dtype))
            ]
            cuts = [0, *(wanted.size // 5, wanted.size // 2) * at_end, wanted.size]
            for begin, end in reversed(list(itertools.pairwise(cuts))):
                assert launch.kernel.call(launch.params, *(a.ctypes.data for a in arrays), wanted.size, begin, end) == 0
            assert_same_bits(arrays[-1], wanted)


def shrunk(shape):
    outputs = min(shape.outputs, 136)
    size = min(shape.size[0], 13), min(shape.size[1], 11)
    return shape._replace(size=size, inputs=min(shape.inputs, 136), outputs=outputs, count=min(shape.count + 1, 245))


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_benchmarked_shapes(shape, monkeypatch):
    monkeypatch.setattr(choice, "_BAND_BYTES", 4096)  # so that small images have several bands
    check(*draw_layer(shrunk(shape), np.random.default_rng(0)))


# On both sides of each limit: bit planes, Winograd in bytes, a run of pairs, bytes, and 16 bits.
RANGES = [(1, 1), (3, 1), (7, 1), (8, 1), (3, 2), (63, 14), (64, 14), (63, 15), (15, 7), (255, 16), (255, 17)]
RANGES += [(255, 127), (255, 128), (255, 3640), (15, 32767)]


@pytest.mark.parametrize(("top", "most"), RANGES)
@pytest.mark.parametrize("depthwise", [False, True])
def test_extremes(top, most, depthwise):
    """Constant, striped and chequered extremes, which drive each of Winograd's positions as far as it goes."""
    rng, channels = np.random.default_rng(0), 3 if most > 128 else 330
    signs = np.array(
        [np.outer(a, b) * s for a, b in itertools.product([[1, 1, 1], [1, -1, 1]], repeat=2) for s in (1, -1)]
    )
    weights = np.repeat(
        np.resize(signs, (channels if depthwise else 16, 3, 3))[..., None], 1 if depthwise else channels, 3
    )
    lines = [[1, 1, 1, 1, 1, 1], [1, 1, -1, -1, 1, 1], [1, -1, 1, -1, 1, -1]]
    images = [np.outer(a, b) * s > 0 for a, b in itertools.product(lines, repeat=2) for s in (1, -1)]
    x = np.repeat(np.array([*images, rng.random((6, 6)) < 0.5], np.uint8)[..., None] * np.uint8(top), channels, 3)
    check(Layer(np.int16(weights * most), SAME, depthwise, top, top), x)


def test_the_least_byte():
    check(Layer(np.full((16, 1, 1, 20_000), -128, np.int8)), np.full((1, 1, 1, 20_000), 255, np.uint8))


@pytest.mark.parametrize("steps", [1, 2, 7, 15, 16, 255])
def test_every_sum_meets_odd_rows(steps):
    """Rows that are steep, flat, falling, clipped, out of reach, or a little uneven."""
    rng, counts = np.random.default_rng(steps), np.arange(steps)
    x = np.uint8(np.stack(np.divmod(np.arange(256 * 16), 16), -1)).reshape(1, -1, 1, 2)
    weights = np.tile(np.int8([16, 1]), (16, 1, 1, 1))
    rows = [counts * gap + start for gap, start in [(0.01, 9), (0.4, 50), (1, 0), (3.3, -7), (-5, 2000), (90, -300)]]
    rows += [counts * 0 + at for at in (-(2**40), 0, 1, 100, 4335, 4336, 2**40)]
    rows += [counts * gap + rng.uniform(0, 1) for gap in (7.77, 15.01)]
    for noise in (0, 2):
        layer = Layer(weights, thresholds=np.ceil([*rows, counts * 16 + rng.uniform(0, noise, steps)]).astype(np.int64))
        assert steps < 16 or not noise or Constants(layer).finish.last == BY_LINE
        check(layer, x)


def test_sums_past_2_to_the_24_are_exact():
    x = np.full((256, 1, 1, 1000), 255, np.uint8)
    x[:, 0, 0, 0] = np.arange(256)
    weights = np.full((16, 1, 1, 1000), 127, np.int8)
    weights[..., 0] = 1
    check(Layer(weights, thresholds=np.tile(999 * 255 * 127 + np.arange(1, 256), (16, 1))), x)


def test_what_no_kernel_takes():
    with pytest.raises(MtopError, match="evenly spaced"):
        Constants(Layer(np.ones((1, 1, 1, 99), np.int8), thresholds=np.arange(99)[None] ** 2))
    with pytest.raises(MtopError, match="32 bits"):
        Constants(Layer(np.full((1, 1, 1, 40_000), 127, np.int8)))


@pytest.mark.parametrize("seed", range(60))
def test_random_geometry(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(choice, "_BAND_BYTES", rng.choice([1, 3000, 1 << 20]))

    def draw(low, high, count=2):
        return tuple(rng.integers(low, high + 1, count).tolist())

    window = [ONE, square(3)._replace(pads=draw(0, 2, 4)), Window(draw(1, 4), draw(1, 3), draw(1, 2), draw(0, 3, 4))][
        seed % 3
    ]
    pool = Window(draw(2, 3), draw(1, 3), pads=draw(0, 1, 4)) if seed % 4 == 0 else None
    size = tuple(
        next(n for n in itertools.count(draw(1, 14)[0]) if window.steps(axis, n) >= (3 if pool else 1))
        for axis in (0, 1)
    )
    (inputs, outputs), depthwise = rng.choice([1, 3, 8, 21, 64, 70], 2), seed % 5 == 0
    shortcut = "sums" if seed % 7 == 0 else ""
    top, most = (3, 1) if seed % 2 else (15, 7)
    shape = Shape(
        "", size, inputs, inputs if depthwise else outputs, window, top, most, 3, False, depthwise, shortcut, pool, 2
    )
    check(*draw_layer(shape, rng), threads=draw(1, 4)[0])
