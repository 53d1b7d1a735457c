"""Each QONNX op against qonnx's own."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qonnx.custom_op.general import bipolar_quant, floatquant, intquant, trunc, xnorpopcount
from qonnx.custom_op.registry import getCustomOp

import mtop
from tests.helpers import QONNX, assert_same, graph, one_node, run, run_node, set_label

SEEDS = st.integers(0, 2**32)
MODES = ["ROUND", "half_even", "CEIL", "Floor", "UP", "DOWN", "HALF_UP", "HALF_DOWN"]
OPERAND_SHAPES = st.sampled_from(
    [(), (1,), (1, 3, 1, 1), (3, 1, 1), (17,), (2, 1, 1, 17), (2, 3, 5, 17), (4, 1, 1, 1, 1)]
)
F = np.float32


def inputs_near_ties(rng, scale):
    x = (rng.integers(-40, 40, (2, 3, 5, 17)) / 2 * scale.flat[0]).astype(F)
    x = np.nextafter(x, x + rng.integers(-1, 2, x.shape).astype(F))
    x.flat[:4] = [np.nan, np.inf, -np.inf, -0.0]
    return x


def scales(rng, shape):
    return np.asarray(rng.choice(F([0.5, 0.037, 1, -0.25]), shape))


def in_qonnx(model, x, out_shape):
    node = onnx.NodeProto()
    node.CopyFrom(model.graph.node[0])
    context = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    context |= {"x": x, "y0": np.zeros(out_shape, F)}
    getCustomOp(node).execute_node(context, set_label(onnx.ModelProto(), "x", "INT8").graph)
    return context["y0"]


@pytest.mark.parametrize("mode", ["ROUND_TO_ZERO", "round_to_zero"])
def test_brevitas_name_for_rounding_down(mode):
    assert_same(run_node("Quant", F([-1.75, -0.5, 0.75, 2.5]), 1, 0, 4, rounding_mode=mode), F([-1, 0, 0, 2]))


@pytest.mark.parametrize("mode", ["ROUND", "HALF_DOWN"])
def test_quant_matches_at_ties(mode):
    x = inputs_near_ties(np.random.default_rng(0), F([0.5]))
    wanted = intquant.int_quant(x, F(0.5), F(1), np.array(4, F), 1, 0, mode)
    assert_same(run_node("Quant", x, 0.5, 1, 4, rounding_mode=mode), wanted)


@given(
    SEEDS,
    OPERAND_SHAPES,
    st.sampled_from(MODES),
    st.sampled_from([1, 2, 4, 32]),
    st.integers(0, 1),
    st.integers(0, 1),
    st.booleans(),
)
def test_quant(seed, shape, mode, bits, signed, narrow, fed):
    rng = np.random.default_rng(seed)
    scale, zero = scales(rng, shape), np.asarray(rng.choice(F([0, 3, -0.5]), shape))
    x = inputs_near_ties(rng, scale)
    wanted = intquant.int_quant(x, scale, zero, np.array(bits, F), signed, narrow, mode)
    op = ("Quant", "IntQuant")[seed % 2]
    assert_same(
        run_node(op, x, scale, zero, bits, fed=fed, signed=signed, narrow=narrow, rounding_mode=mode), wanted.astype(F)
    )


@given(SEEDS, OPERAND_SHAPES, st.booleans())
def test_bipolar_quant(seed, shape, fed):
    rng = np.random.default_rng(seed)
    scale = scales(rng, shape)
    x = inputs_near_ties(rng, scale)
    assert_same(run_node("BipolarQuant", x, scale, fed=fed), bipolar_quant.binary_quant(x, scale))


@given(SEEDS, OPERAND_SHAPES, st.sampled_from(["FLOOR", "ROUND", "CEIL"]), st.integers(1, 5), st.integers(0, 1))
def test_trunc(seed, shape, mode, bits, signed):
    rng = np.random.default_rng(seed)
    scale, zero, wide, narrow = np.abs(scales(rng, shape)), F(rng.integers(3)), np.array([6], F), np.array([bits], F)
    x, out_scale = inputs_near_ties(rng, scale), scale * F(rng.choice([0.5, 1, 2.7, 3, 4]))
    assert_same(
        run_node("Trunc", x, scale, zero, wide, narrow, rounding_mode=mode),
        trunc.trunc_v1(x, scale, zero, wide, narrow, mode),
    )
    wanted = trunc.trunc_v2(x, scale, zero, wide, 0, signed, out_scale, narrow, mode)
    assert_same(
        run_node("Trunc", x, scale, zero, wide, out_scale, narrow, rounding_mode=mode, signed=signed), wanted.astype(F)
    )


@given(
    SEEDS,
    st.sampled_from([(4, 3, 7), (5, 2, 15), (2, 1, 1), (3, 0, 3)]),
    st.sampled_from(["ROUND", "FLOOR"]),
    st.sampled_from([(1, 0, 0), (0, 1, 0), (0, 0, 1)]),
)
def test_float_quant(seed, form, mode, flags):
    rng, (saturation, has_inf, has_nan) = np.random.default_rng(seed), flags
    x = (rng.integers(-999, 999, (5, 70)) * 2.0 ** rng.integers(-20, 10, (5, 70))).astype(F)
    scale, most = rng.choice(F([0.5, 1, 4]), (5, 1)), F(rng.choice([5, 448, 1e9]))
    wanted = floatquant.float_quant(x, scale, *F(form), True, most, has_inf, has_nan, True, mode, saturation)
    found = run_node(
        "FloatQuant", x, scale, *form, most, rounding_mode=mode, saturation=saturation, has_inf=has_inf, has_nan=has_nan
    )
    assert_same(found, wanted.astype(F))


def test_where_quantizers_differ_from_qonnx():
    x = F([[np.inf, -np.inf, 9]])
    assert_same(run_node("FloatQuant", x, 1, 4, 3, 7, 448), F([[448, -448, 9]]))
    assert_same(run_node("FloatQuant", x * 99, 1, 4, 3, 7, 448, saturation=0, has_infinity=1), x * F([1, 1, np.inf]))
    assert_same(run_node("Quant", x, 1, 0, F([2, 3, 4])), F([[1, -4, 7]]))
    assert_same(run_node("Quant", x[:, 2:], 1, 0, np.int32(32)), F([[9]]))
    assert_same(run_node("Quant", np.float64([0.5 + 1e-12]), 1, 0, 4), np.float64([1]))
    assert_same(run_node("Quant", np.float16([1.3]), 0.5, 0, 4), np.float16([1.5]))
    assert_same(run_node("Quant", np.uint8([200]), 3, 0, 8), F([201]))


def test_per_channel_operands_with_free_lengths():
    x, scale = np.random.default_rng(0).standard_normal((2, 3, 4, 5), F), F([0.1, 0.2, 0.3]).reshape(3, 1, 1)
    for operand in (scale, scale * np.ones(5, F)):
        wanted = intquant.int_quant(x, operand, F(0), np.array(4, F), 1, 0, "ROUND")
        for shape in (["N", "C", "H", "W"], None):
            assert_same(run_node("Quant", x, operand, 0, 4, shape=shape), wanted)


PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(SEEDS, PAIRS, PAIRS, PAIRS, st.tuples(*[st.integers(0, 2)] * 4), st.integers(1, 20))
def test_im2col_also_in_batches(seed, kernel, stride, dilations, pads, channels):
    x = np.random.default_rng(seed).integers(-9, 9, (3, 7, 8, channels)).astype(F)
    model, feeds = one_node(
        "Im2Col", x, kernel_size=kernel, stride=stride, dilations=dilations, pad_amount=pads, pad_value=-2
    )
    assert_same(run(model, **feeds)[0], np.concatenate([in_qonnx(model, one[None], ()) for one in x]))


@pytest.mark.parametrize("stride", [1, 2])
def test_im2col_that_only_pads_on_several_threads(stride):
    x = np.random.default_rng(0).standard_normal((2, 90, 101, 19), F)
    model, feeds = one_node("Im2Col", x, kernel_size=[1, 1], stride=[1, stride], pad_amount=[1, 2, 0, 3])
    assert_same(
        mtop.Session(model, threads=3).run(None, feeds)[0], np.pad(x, ((0, 0), (1, 0), (2, 3), (0, 0)))[:, :, ::stride]
    )


@given(
    SEEDS, st.integers(1, 3), st.integers(1, 3), st.integers(1, 8), st.integers(1, 8), st.sampled_from(["NCHW", "NHWC"])
)
def test_quant_avg_pool(seed, kernel, stride, ibits, obits, layout):
    x = np.random.default_rng(seed).integers(-(2 ** (ibits - 1)), 2 ** (ibits - 1), (1, 6, 7, 6)).astype(F)
    model, feeds = one_node(
        "QuantAvgPool2d", x, kernel=kernel, stride=stride, ibits=ibits, obits=obits, signed=1, data_layout=layout
    )
    found = run(model, **feeds)[0]
    assert_same(found, in_qonnx(model, x, found.shape))


@given(SEEDS, st.integers(2, 3), st.integers(1, 2), st.integers(0, 1), st.integers(0, 1))
def test_max_pool_nhwc(seed, kernel, stride, pad, ceil_mode):
    x = np.random.default_rng(seed).standard_normal((1, 8, 8, 3), F)
    model, feeds = one_node(
        "MaxPoolNHWC", x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[pad] * 4, ceil_mode=ceil_mode
    )
    found = run(model, **feeds)[0]
    assert_same(found, in_qonnx(model, x, found.shape))


@given(SEEDS, st.sampled_from(["Conv", "MaxPool", "BatchNormalization"]), st.integers(1, 2))
def test_channels_last(seed, op, spatial):
    rng = np.random.default_rng(seed)
    x = rng.integers(-9, 9, (1, *[6] * spatial, 4)).astype(F)
    geometry = {"kernel_shape": [3] * spatial, "strides": [2] * spatial, "pads": [1] * 2 * spatial}
    operands, stated = {
        "Conv": (
            [rng.integers(-9, 9, (6, *[3] * spatial, 2)).astype(F), np.arange(6, dtype=F)],
            {**geometry, "group": 2},
        ),
        "MaxPool": ([], geometry),
        "BatchNormalization": (list(rng.uniform(0.5, 2, (4, 4)).astype(F)), {"epsilon": 1e-3, "momentum": 0.9}),
    }[op]
    model, feeds = one_node(op, x, *operands, domain="qonnx.custom_op.channels_last", **stated)
    found = run(model, **feeds)[0]
    assert_same(found, in_qonnx(model, x, found.shape))


@given(SEEDS, st.integers(1, 70))
def test_xnor_popcount(seed, length):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(0, 2, (2, 3, length)).astype(F), rng.integers(0, 2, (length, 5)).astype(F)
    assert_same(run_node("XnorPopcountMatMul", a, b), xnorpopcount.xnorpopcountmatmul(a, b).astype(F))


@pytest.mark.parametrize("domain", [QONNX, "finn.custom_op.general", "onnx.brevitas"])
def test_every_domain_without_its_import(domain):
    assert_same(run_node("Quant", F([1.3]), 0.5, 0, 4, domain=domain), F([1.5]))
    assert_same(run_node("DebugMarker", F([1.3]), domain=domain, export_debug_name="here"), F([1.3]))


def test_unsupported_ops_are_all_named_at_once():
    model = graph("(float[2] x) => (y) { a = q.Mystery(x) b = Sorcery(a) y = q.Mystery(b) }")
    with pytest.raises(mtop.MtopError, match=rf"unsupported ops: Sorcery \(node .*\), {QONNX}.Mystery \(node"):
        mtop.Session(model)
