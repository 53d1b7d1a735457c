import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from qonnx.custom_op.general.multithreshold import multithreshold as qonnx_multithreshold

from bench.variants import DTYPES
from mtop import MtopError, Thresholds, multithreshold
from tests.helpers import assert_same, assert_same_bits, definition, hard_numbers

SEEDS = st.integers(0, 2**32)
NUMBERS = st.floats(-1e4, 1e4, width=32)


@given(
    SEEDS,
    array_shapes(min_dims=1, max_dims=5, min_side=0, max_side=7),
    st.sampled_from([1, 3, 12, 200]),
    NUMBERS,
    NUMBERS,
    st.booleans(),
)
def test_matches_the_definition(seed, shape, steps, scale, bias, prepared):
    rng = np.random.default_rng(seed)
    axis = int(rng.integers(-len(shape), len(shape)))
    x, table = hard_numbers(rng, shape, np.float32), hard_numbers(rng, (shape[axis] or 1, steps), np.float32)
    found = multithreshold(x, Thresholds(table) if prepared else table, axis=axis, out_scale=scale, out_bias=bias)
    assert_same_bits(found, definition(x, table, axis, scale, bias))


@given(
    SEEDS,
    array_shapes(min_dims=2, max_dims=4, max_side=9),
    st.sampled_from([3, 15, 255]),
    NUMBERS,
    NUMBERS,
    st.booleans(),
)
def test_matches_qonnx(seed, shape, steps, scale, bias, last):
    rng, axis = np.random.default_rng(seed), -1 if last else 1
    x, table = hard_numbers(rng, shape, np.float32), hard_numbers(rng, (shape[axis], steps), np.float32)
    wanted = qonnx_multithreshold(x, table, scale, bias, channels_last=last).astype(np.float32)
    assert_same_bits(multithreshold(x, table, axis=axis, out_scale=scale, out_bias=bias), wanted)


@pytest.mark.parametrize("stored", ["float32", "float64", "int32", "int64", "uint64", "float16"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_two_dtypes_compare_exactly(dtype, stored):
    rng = np.random.default_rng(1)
    x, table = hard_numbers(rng, (3, 6, 130), dtype), hard_numbers(rng, (6, 63), stored)
    assert_same_bits(multithreshold(x, table), definition(x, table))
    x, table = hard_numbers(rng, (2, 200), dtype), hard_numbers(rng, (200, 63), stored)  # too few to prepare for
    assert_same_bits(multithreshold(x, table), definition(x, table))


def test_a_float64_threshold_rounds_up():
    below = np.float32(0.7)
    assert float(below) < 0.7
    assert multithreshold(np.full(100, below), np.array([0.7])).sum() == 0


@pytest.mark.parametrize(("scale", "bias"), [(1, 0), (0.013, -1.7), (-30.0, 100), (1e-7, 0), (-1.0, -0.0)])
def test_float16_rounds_at_each_step(scale, bias):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    table = x[::13]
    assert_same_bits(multithreshold(x, table, out_scale=scale, out_bias=bias), definition(x, table, 0, scale, bias))


def test_65535_thresholds_and_counts_that_would_wrap():
    table = np.random.default_rng(0).permutation(65535).astype(np.float32)
    assert_same(
        multithreshold(np.arange(-1, 65536, dtype=np.float32), table),
        np.minimum(np.arange(65537), 65535).astype(np.float32),
    )
    assert_same(multithreshold(np.full(99, 127, np.int8), np.arange(-200, 100)), np.full(99, 300, np.float32))


VIEWS = {
    "transposed": lambda a: np.ascontiguousarray(a.transpose(2, 0, 1)).transpose(1, 2, 0),
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=2)[:, :, ::2],
    "reversed": lambda a: a[:, ::-1].copy()[:, ::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "unaligned": lambda a: np.frombuffer(bytearray(b"?" + a.tobytes()), a.dtype, offset=1).reshape(a.shape),
    "plain": np.copy,
}


@pytest.mark.parametrize("out", [None, "itself", *VIEWS])
@pytest.mark.parametrize("view", VIEWS)
def test_views_and_out(view, out):
    rng = np.random.default_rng(2)
    x, table = hard_numbers(rng, (30, 11, 70), np.float32), hard_numbers(rng, (11, 15), np.float32)
    given = VIEWS[view](x)
    target = given if out == "itself" else VIEWS[out](np.zeros_like(x)) if out else None
    found = multithreshold(given, table, out=target)
    assert target is None or found is target
    assert_same(found.astype(np.float32), definition(x, table))


def test_out_may_overlap_x_or_the_table():
    memory, table = np.arange(1000, dtype=np.float32), np.arange(0, 1000, 70)
    wanted = definition(memory[:-3], table)
    assert_same(multithreshold(memory[:-3], table, out=memory[3:]), wanted)
    x, table = np.ones((4, 3), np.float32), np.arange(12, dtype=np.float32).reshape(4, 3)[::-1].copy()
    wanted = definition(x * 5, table, 0)
    assert_same(multithreshold(x * 5, table, axis=0, out=table), wanted)


def test_scalars_lists_booleans_and_broadcast_views():
    assert_same(multithreshold(np.float32(2), [1, 2, 3]), np.array(2, np.float32))
    assert_same(multithreshold([[True, False]], [[0.5, 1], [0, 0.5]]), np.array([[2, 1]], np.float32))
    x, table = np.broadcast_to(np.arange(5.0), (40, 3, 5)), np.arange(6).reshape(3, 2)
    assert_same(multithreshold(x, table, out_scale=np.float32(2), out_bias=1), definition(x, table, 1, 2, 1))


def test_prepared_thresholds_are_a_snapshot_and_pickle():
    table = np.array([[0.0, 1.0]])
    prepared = Thresholds(table)
    table[:] = 9
    assert multithreshold(np.array([5.0]), pickle.loads(pickle.dumps(prepared))) == 2


@pytest.mark.parametrize("shape", [(3, 50, 9001), (30001, 50, 1)])
def test_threads_and_concurrent_callers(shape):
    rng = np.random.default_rng(3)
    x, table = rng.standard_normal(shape, np.float32), np.sort(rng.standard_normal((50, 255), np.float32))
    wanted = np.stack([np.searchsorted(row, x[:, c], "right") for c, row in enumerate(table)], 1).astype(np.float32)
    prepared, strided = Thresholds(table), VIEWS["strided"](x)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda n: multithreshold(strided if n % 2 else x, prepared, threads=n), range(1, 7)):
            assert_same(found, wanted)


@pytest.mark.parametrize("view", ["plain", "strided", "transposed", "big-endian"])
def test_memory_beyond_the_output_is_small(view):
    x, table = VIEWS[view](np.zeros((200, 64, 100), np.float32)), np.zeros((64, 15), np.float32)
    out = multithreshold(x, table)
    tracemalloc.start()
    multithreshold(x, table, out=out, threads=1)  # each thread has a buffer of its own
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"axis": 0}, r"3 rows, but axis 0 of x, of shape \(2, 3\), has length 2"),
        ({"axis": 2}, "axis 2 is out of range"),
        ({"axis": 1.0}, "axis must be an integer"),
        ({"thresholds": np.zeros((3, 1, 1))}, r"shape \(C, T\)"),
        ({"thresholds": np.zeros((0, 1))}, r"shape \(C, T\)"),
        ({"thresholds": [[1], [1, 2]]}, "thresholds"),
        ({"x": np.zeros((2, 3), complex)}, "not complex128"),
        ({"out": np.zeros((2, 3), np.float32)}, "out must be float64"),
        ({"out": np.broadcast_to(0.0, (2, 3))}, "writable"),
        ({"out_scale": [1, 2]}, "one number"),
        ({"out_bias": None}, "out_bias"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(MtopError, match=message):
        multithreshold(**{"x": np.zeros((2, 3)), "thresholds": np.zeros((3, 1)), **changes})
