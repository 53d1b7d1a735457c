"""Evenly spaced rows count exactly at every threshold and its neighbours."""

import numpy as np
import pytest

from bench.variants import EVEN_STEPS, LAYOUTS, quantizer_rows
from mtop import Thresholds, multithreshold
from mtop.kernels.threshold.thresholds import SearchLaunch
from mtop.kernels.threshold.walks import WALKS
from tests.helpers import assert_same_bits, hard_numbers, run_node
from tests.kernels.guards import guarded

F = np.dtype(np.float32)


def counts(x, table):
    """For x of shape (outer, channels, inner)."""
    rows = np.broadcast_to(np.sort(table), (x.shape[1], table.shape[1]))
    found = np.stack([np.searchsorted(row, x[:, c], "right") for c, row in enumerate(rows)], 1)
    return np.where(x == x, found, 0).astype(F)


def around(rng, table, inner, most=None):
    """Each channel's thresholds, their neighbours, and the type's extremes, as (outer, channels, inner)."""
    table = table if most is None else table[:, rng.integers(0, table.shape[1], most)]
    if table.dtype.kind == "f":
        near = [np.nextafter(table, table.dtype.type(end)) for end in (-np.inf, np.inf)]
    else:
        near = [table - 1, table + 1]
    values = rng.permuted(np.hstack([table, *near, hard_numbers(rng, (len(table), 200), table.dtype)]), axis=1)
    values = np.pad(values, ((0, 0), (0, -values.shape[1] % inner)))
    return np.ascontiguousarray(values.reshape(len(table), -1, inner).swapaxes(0, 1))


@pytest.mark.parametrize("steps", [16, *EVEN_STEPS])
@pytest.mark.parametrize("walk", [walk for walk in WALKS if walk != "tiles"])
def test_every_walk(walk, steps):
    rng = np.random.default_rng(steps)
    table, inner = quantizer_rows(rng, 5, steps), {"planes": 150, "short planes": 19, "columns": 1}[walk]
    x = guarded(around(rng, table, inner), True)
    launch = SearchLaunch((table.shape, F), F, F, len(x), inner, 1.0, 0.0, walk, even=True)
    y = guarded(np.zeros_like(x), True)
    launch.run(guarded(Thresholds(table).laid_out(launch), True), x, y, inner, 2)
    assert_same_bits(y, counts(x, table))


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)
def test_benchmarked_variants(layout):
    rng = np.random.default_rng(0)
    for steps in EVEN_STEPS[: 3 if layout.channels < 50 else 2]:
        table = quantizer_rows(rng, 1 if layout.shared else layout.channels, steps)
        x, prepared = around(rng, table, layout.inner, 300), Thresholds(table)
        assert prepared.lines(F)
        assert_same_bits(multithreshold(x, prepared), counts(x, table))


@pytest.mark.parametrize(
    ("change", "even"),
    [
        (lambda t: t[:, ::-1], True),
        (lambda t: np.float32(t * 1e-30), True),
        (lambda t: np.float32(t * 1e37), True),
        (lambda t: t + np.float32(300), True),  # float32 spaces these unevenly
        (lambda t: np.float64(t) + 1e-9, True),
        (lambda t: np.int32(t * 1e4), True),
        (lambda t: np.int32(t * 1e8), True),  # past 2^24
        (lambda t: np.float32(t * 1e-42), False),
        (lambda t: t + np.float32(1e6), False),
        (lambda t: t**3, False),
        (lambda t: np.where(t > 2, np.float32(np.inf), t), False),
        (lambda t: np.where(t > 2, np.float32(np.nan), t), False),
        (np.zeros_like, False),
    ],
)
def test_odd_rows(change, even):
    rng = np.random.default_rng(1)
    table = change(quantizer_rows(rng, 3, 255))
    x, prepared = around(rng, table.astype(F) if table.dtype.kind == "f" else table, 7), Thresholds(table)
    assert bool(prepared.lines(x.dtype)) == even
    assert_same_bits(multithreshold(x, prepared), counts(x, table))


def test_rows_that_are_barely_even_enough():
    rng = np.random.default_rng(2)
    table = np.float32(np.arange(2000) + rng.uniform(-0.2, 0.2, (4, 2000)))
    x, prepared = around(rng, table, 1), Thresholds(table)
    assert prepared.lines(F).doubtful > 0.3
    assert_same_bits(multithreshold(x, prepared), counts(x, table))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int16"])
def test_in_place_and_in_other_types(dtype):
    rng = np.random.default_rng(4)
    table = np.float32(np.arange(-999, 999) * 9.7 + rng.uniform(-1, 1, (3, 1998)))
    x, prepared = rng.uniform(-9900, 9900, (9, 3, 131)).astype(dtype), Thresholds(table)
    wanted = counts(x, table).astype(dtype if dtype != "int16" else F)
    assert prepared.lines(x.dtype).doubtful > 0.1
    assert_same_bits(multithreshold(x, prepared, out=x if dtype != "int16" else None), wanted)


def test_a_node_and_a_large_raw_call():
    rng = np.random.default_rng(3)
    table = quantizer_rows(rng, 6, 255)
    x = around(rng, table, 9)
    assert_same_bits(run_node("MultiThreshold", x, table, axis=1, out_bias=-128.0), counts(x, table) - 128)
    copies = 1 + (1 << 22) // x.size, 1, 1
    assert_same_bits(multithreshold(np.tile(x, copies), table), np.tile(counts(x, table), copies))
