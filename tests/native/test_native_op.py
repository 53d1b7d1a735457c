"""MultiThreshold inside onnxruntime."""

import sys

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import mtop
from tests.helpers import assert_same, assert_same_bits, definition, graph, hard_numbers, one_node, run_node


def own_session(model, threads=1, **options):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    mtop.register(settings)
    mtop.register(settings)
    return onnxruntime.InferenceSession(mtop.prepare(model, **options).SerializeToString(), settings)


@given(
    st.integers(0, 2**32),
    array_shapes(min_dims=1, max_dims=5, max_side=6),
    st.sampled_from([1, 15, 255]),
    st.booleans(),
    st.sampled_from(["static", "symbolic", "unranked"]),
)
def test_matches_the_definition(seed, shape, steps, fed, known):
    rng = np.random.default_rng(seed)
    axis, (scale, bias) = int(rng.integers(-len(shape), len(shape))), rng.standard_normal(2, np.float32).tolist()
    x, table = hard_numbers(rng, shape, np.float32), hard_numbers(rng, (shape[axis], steps), np.float32)
    stated = {"static": shape, "symbolic": [f"d{k}" for k in range(len(shape))], "unranked": None}[known]
    model, feeds = one_node(
        "MultiThreshold", x, table, fed=fed, shape=stated, axis=axis, out_scale=scale, out_bias=bias
    )
    assert_same_bits(own_session(model).run(None, feeds)[0], definition(x, table, axis, scale, bias))


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [("f8", "f4"), ("f4", "f8"), ("f2", "f2"), ("u1", "i1"), ("i8", "i8"), ("i4", "f4"), ("?", "f4")],
)
def test_dtypes(dtype, stored, fed):
    rng = np.random.default_rng(0)
    x = rng.random((3, 6, 130)) < 0.5 if dtype == "?" else hard_numbers(rng, (3, 6, 130), dtype)
    table = hard_numbers(rng, (6, 63), stored)
    assert_same_bits(run_node("MultiThreshold", x, table, fed=fed, axis=1), definition(x, table))


@pytest.mark.parametrize(
    ("shape", "stated", "axis"),
    [
        ((3, 3, 3, 3), {"axis": -2}, 2),
        ((3, 3, 3, 3), {"axis": -1, "data_layout": "NHWC"}, 3),
        ((3, 3, 3), {"axis": 1, "data_layout": "NHWC"}, 1),  # only a full-rank layout casts doubt
        ((1, 2, 2, 3), {"axis": 1, "data_layout": "NHWC"}, 3),
        ((1, 3, 2, 2), {"axis": 1, "data_layout": "NHWC"}, 1),
        ((1, 2, 3), {"axis": 3, "data_layout": "NWC"}, 2),
        ((3, 3, 3, 3), {"data_layout": "NHCW"}, 2),
        ((3, 3, 3), {"data_layout": "NHWC"}, 2),
        ((3, 3, 3), {"data_layout": "NCHW"}, 1),
        ((3, 3, 3, 3), {"data_layout": "NC"}, 3),  # "ends in C" comes first
        ((3, 3, 3, 3), {"data_layout": ""}, 1),
        ((3, 3), {}, 1),
        ((2, 3, 4), {}, 1),
        ((2, 4, 3), {}, 2),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_axis_rules(shape, stated, axis, symbolic):
    x = np.random.default_rng(0).uniform(0, 9, shape).astype(np.float32)
    table = np.arange(9, dtype=np.float32).reshape(3, 3)
    found = run_node("MultiThreshold", x, table, shape=[None] * len(shape) if symbolic else shape, **stated)
    assert_same(found, definition(x, table, axis))


@pytest.mark.parametrize(
    ("shape", "stated", "message"),
    [
        ((1, 3, 3), {}, "ambiguous.*--default-axis"),
        ((1, 3, 3, 3), {"axis": 1, "data_layout": "NHWC"}, "ambiguous.*stale"),
        ((1, 3, 4), {"data_layout": "NWC"}, r"\(3, 2\).*\(1, 3, 4\), axis 2 \(from data_layout 'NWC'\) has length 4"),
        ((1, 3), {"axis": 2}, r"axis 2 \(from the attribute axis\) is out of range"),
        ((3,), {}, "out of range"),
        ((1, 3, 4), {"data_layout": "CNHW"}, "names no channel axis"),
    ],
)
@pytest.mark.parametrize("known", [True, False])
def test_axis_errors_name_the_node(shape, stated, message, known):
    x, table = np.zeros(shape, np.float32), np.arange(6, dtype=np.float32).reshape(3, 2)
    with pytest.raises(mtop.MtopError, match=rf"node 'n' \(MultiThreshold\): .*{message}"):
        run_node("MultiThreshold", x, table, shape=shape if known else None, **stated)


def test_doubt_is_settled_by_the_user_by_equal_rows_or_by_one_row():
    x, table = np.arange(9, dtype=np.float32).reshape(1, 3, 3), np.float32([[0], [4], [8]])
    model, feeds = one_node("MultiThreshold", x, table)
    for axis in (1, -1):
        assert_same(own_session(model, default_axis=axis).run(None, feeds)[0], definition(x, table, axis))
    assert_same(run_node("MultiThreshold", x, table * 0 + 4), definition(x, [4]))
    assert_same(run_node("MultiThreshold", x[0, 2, 1, ...], table[1:2], data_layout="?"), np.ones((), np.float32))


def test_a_plan_for_one_shape_does_not_hide_doubt_about_another():
    table = np.float32([[0], [4], [8]])
    session = mtop.Session(graph("(float[1,A,B] x) => (y) { y = q.MultiThreshold(x, t) }", t=table))
    for shape, axis in (((1, 3, 5), 1), ((1, 5, 3), 2)):
        x = np.arange(15, dtype=np.float32).reshape(shape)
        assert_same(session.run(None, {"x": x})[0], definition(x, table, axis))
    with pytest.raises(mtop.MtopError, match="ambiguous"):
        session.run(None, {"x": np.zeros((1, 3, 3), np.float32)})


def test_a_wrong_shape_raises_in_the_users_own_session_which_lives_on():
    x, table = np.ones((2, 3), np.float32), np.zeros((3, 2), np.float32)
    session = own_session(one_node("MultiThreshold", x, table, shape=["N", "C"])[0])
    with pytest.raises(Exception, match=r"node 'n'.*has length 4"):
        session.run(None, {"x": np.ones((2, 4), np.float32)})
    assert_same(session.run(None, {"x": x})[0], 2 * x)
    assert session.run(None, {"x": x[:0]})[0].shape == (0, 3)


@pytest.mark.parametrize("fed", [False, True])
def test_no_python_runs_even_when_lengths_change(fed):
    table = np.random.default_rng(0).standard_normal((4, 15), np.float32)
    model, feeds = one_node(
        "MultiThreshold", np.zeros((1, 4, 1, 1), np.float32), table, fed=fed, shape=["N", "C", "H", "W"]
    )
    session, called = own_session(model), []
    x = np.random.default_rng(1).standard_normal((3, 4, 5, 6), np.float32)
    sys.setprofile(lambda frame, event, _: called.append(frame.f_globals["__name__"]))
    found = session.run(None, feeds | {"x": x})
    sys.setprofile(None)
    assert not [name for name in called if name.startswith("mtop")]
    assert_same(found[0], definition(x, table))


@pytest.mark.parametrize("shape", [(3, 50, 1001), (3001, 50, 1)])
def test_onnxruntimes_threads(shape):
    rng = np.random.default_rng(0)
    x, table = rng.standard_normal(shape, np.float32), rng.standard_normal((50, 255), np.float32)
    model, feeds = one_node("MultiThreshold", x, table, axis=1)
    assert_same(own_session(model, threads=3).run(None, feeds)[0], definition(x, table))


def test_thresholds_of_any_size_at_run_time():
    session = mtop.Session(graph("(float[2,3] x, float[C,T] t) => (y) { y = q.MultiThreshold(x, t) }"))
    rng = np.random.default_rng(0)
    for shape in ((3, 1), (1, 15), (3, 15), (3, 15), (3, 0)):
        x, t = rng.standard_normal((2, 3), np.float32), rng.standard_normal(shape, np.float32)
        assert_same(session.run(None, {"x": x, "t": t})[0], definition(x, t))
