"""Every walk, at sizes around the vector widths, between pages that fault when touched."""

import itertools

import numpy as np
import pytest

from bench.variants import LAYOUTS, STEPS
from mtop import Thresholds, multithreshold
from mtop.kernels.product.windows import Window, patches_launch
from mtop.kernels.threshold.thresholds import SearchLaunch
from mtop.kernels.threshold.walks import WALKS
from tests.helpers import assert_same, assert_same_bits, definition, hard_numbers
from tests.kernels.guards import guarded


def check_walk(walk, steps, dtype, shapes):
    rng = np.random.default_rng(steps)
    for number, (outer, channels, inner) in enumerate(shapes):
        x, table = hard_numbers(rng, (outer, channels, inner), dtype), hard_numbers(rng, (channels, steps), dtype)
        wanted = definition(x, table, 1, -0.3, 1.7)
        launch = SearchLaunch((table.shape, table.dtype), x.dtype, wanted.dtype, outer, inner, -0.3, 1.7, walk)
        x, y, table = (guarded(array, number % 2) for array in (x, np.full_like(wanted, 99), table))
        tree = guarded(np.zeros(launch.table_bytes, np.uint8), number % 2)
        launch.prepare.call(launch.params, 0, table.ctypes.data, tree.ctypes.data, 0, 0, 0)
        cuts = sorted([0, *rng.integers(0, x.size, number % 3).tolist(), x.size])
        for begin, end in reversed(list(itertools.pairwise(cuts))):
            if begin < end:
                launch.kernel.call(launch.params, tree.ctypes.data, x.ctypes.data, y.ctypes.data, inner, begin, end)
                assert (y.ravel()[:begin] == 99).all()
        assert_same_bits(y, wanted)


AROUND = [n + d for n in (2, 4, 8, 16, 32, 64) for d in (-1, 0, 1)]
SHAPES = [(300, 5, 1), (41, 48, 1), (9, 70, 4), (1, 9, 140)] + [
    shape for n in AROUND for shape in ((2, 5, n), (3, n, 1), (n, 3, 1), (n, 17, 2), (n, n, 1), (1, 1, 2 * n))
]


@pytest.mark.parametrize("steps", [0, 1, 3, 4, 15])
@pytest.mark.parametrize("walk", WALKS)
def test_shallow_trees(walk, steps):
    check_walk(walk, steps, np.float32, SHAPES)


@pytest.mark.parametrize("steps", [16, 63, 255, 1000])
@pytest.mark.parametrize("walk", [walk for walk in WALKS if walk != "columns"])
def test_deep_trees(walk, steps):
    check_walk(walk, steps, np.float32, SHAPES[::5])


@pytest.mark.parametrize("dtype", ["float64", "int32", "uint64"])
@pytest.mark.parametrize("walk", WALKS)
def test_other_lane_types(walk, dtype):
    check_walk(walk, 14 if walk == "columns" else 100, dtype, SHAPES[::5])


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)
def test_benchmarked_variants(layout, steps):
    rng = np.random.default_rng(0)
    outer = max(1, 9000 // (layout.channels * layout.inner))
    x = hard_numbers(rng, (outer, layout.channels, layout.inner), np.float32)
    table = hard_numbers(rng, (1 if layout.shared else layout.channels, steps), np.float32)
    wanted = definition(x, table)
    assert_same_bits(multithreshold(guarded(x, True), Thresholds(table), out=guarded(wanted + 1, True)), wanted)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 16, 21, 64, 70])
def test_windows(channels, at_end):
    rng = np.random.default_rng(channels)
    x = guarded(rng.integers(0, 256, (2, 5, 6, channels), np.uint8), at_end)
    padded = np.pad(x, ((0, 0), (1, 0), (2, 1), (0, 0)), constant_values=7)
    wanted = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (1, 2))[:, :, ::2].transpose(0, 1, 2, 4, 5, 3)
    y = guarded(np.zeros_like(wanted, order="C"), at_end)
    patches_launch(Window((2, 3), (1, 2), pads=(1, 2, 0, 1)), 5, 6, channels, np.array(7, np.uint8)).run(x, x, y, 1, 1)
    assert_same(y, wanted)
