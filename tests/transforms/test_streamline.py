"""Streamlined graphs against their exports. With exact sums, equal outputs mean equal levels, ties included."""

import copy
import itertools

import numpy as np
import onnx
import pytest
from qonnx.core.datatype import DataType
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx

import mtop
from bench import networks
from mtop.transforms.streamline.api import streamlined
from tests.helpers import assert_same, attributes, graph, labels, ops, set_label, weight
from tests.transforms.exports import (
    KINDS,
    Export,
    F,
    assert_proved,
    assert_runs_in_qonnx,
    assert_same_outputs,
    float_nodes,
    outputs_of,
    samples,
    silu,
)

both_forms = pytest.mark.parametrize("lower", [False, True])


def nodes(model, *op_types):
    return [node for node in model.graph.node if node.op_type in op_types]


def checked(export, lower, xs=None, **options):
    """The result, which must be all integers up to one Mul and one Add at each output."""
    xs, (result, left) = samples(export) if xs is None else xs, streamlined(export, lower=lower, **options)
    onnx.checker.check_model(result)
    assert not left
    assert_same_outputs(export, result, xs)
    assert_runs_in_qonnx(export, result, xs[0])
    floats = [op for op in float_nodes(result) if op not in ("Transpose", "Reshape", "Flatten")]
    assert set(floats) <= {"Mul", "Add"}
    assert max(map(floats.count, ("Mul", "Add"))) <= len(result.graph.output)
    known = labels(result)
    for node in nodes(result, "Conv", "ConvTranspose", "MatMul", "MultiThreshold"):
        assert node.op_type == "MultiThreshold" or DataType[known[node.input[0]]].is_integer()
        assert node.input[0] not in known or DataType[known[node.input[1]]].is_integer()
    assert not lower or not nodes(result, "Conv", "ConvTranspose", "Gemm")
    return result


def assert_thresholds_follow_products(model):
    for product in nodes(model, "Conv", "ConvTranspose", "MatMul", "XnorPopcountMatMul")[:-1]:
        assert [node.op_type for node in model.graph.node if product.output[0] in node.input] == ["MultiThreshold"]


@both_forms
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_network(kind, exact, lower):
    export = KINDS[kind](exact=exact)
    result = checked(export, lower)
    assert [value.name for value in result.graph.output] == [value.name for value in export.graph.output]
    assert result.graph.input == export.graph.input
    if not exact:
        assert_proved(export, result, samples=8)


@both_forms
@pytest.mark.parametrize("kind", ["pool before quantizer", "residual", "binary convolutions"])
def test_thresholds_are_the_only_readers_of_their_products(kind, lower):
    assert_thresholds_follow_products(mtop.streamline(KINDS[kind](), lower=lower))


@both_forms
def test_thresholds_move_in_front_of_moves(lower):
    net = Export(1, 2, 4, 4, exact=True)
    sums = net.op("DepthToSpace", net.conv(net.quant("x"), 2, 12, (3, 3), pads=[1] * 4), blocksize=2)
    export = net.model(net.head(net.relu(net.norm(sums, 3)), 192))
    result = checked(export, lower)
    assert_thresholds_follow_products(result)
    assert len(weight(result, nodes(result, "MultiThreshold")[1].input[1])) == 12


@both_forms
def test_each_part_of_a_join_gets_its_thresholds(lower):
    net = Export(1, 2, 4, 4, exact=True)
    x = net.quant("x")
    joined = net.op("Concat", net.conv(x, 2, 2, (1, 1)), x, net.conv(x, 2, 5, (3, 3), pads=[1] * 4), axis=1)
    pooled = net.op("MaxPool", net.norm(joined, 9), kernel_shape=[2, 2], strides=[2, 2])
    assert_thresholds_follow_products(checked(net.model(net.head(net.relu(pooled), 36)), lower))


GEOMETRIES = [
    ((7, 6), {"kernel": (3, 2), "strides": [2, 1], "dilations": [1, 2], "pads": [2, 0, 1, 1]}),
    ((5, 5), {"kernel": (3, 3), "group": 2, "pads": [1] * 4}),
    ((5, 5), {"kernel": (2, 2), "group": 4, "auto_pad": "SAME_UPPER"}),
    ((4, 4), {"kernel": (1, 1), "strides": [2, 2]}),
    ((1, 6), {"kernel": (3, 3), "pads": [1] * 4}),
    ((1, 1), {"kernel": (2, 2), "pads": [1] * 4}),
    ((9,), {"kernel": (3,), "strides": [2], "pads": [2, 1]}),
    ((3, 4), {"op_type": "ConvTranspose", "kernel": (2, 2), "strides": [2, 2]}),
    ((3, 4), {"op_type": "ConvTranspose", "kernel": (4, 3), "strides": [2, 3], "pads": [1, 0, 1, 2], "group": 2}),
    ((3, 3), {"op_type": "ConvTranspose", "kernel": (3, 3), "strides": [2, 2], "dilations": [2, 1], "group": 4}),
    ((3, 4), {"op_type": "ConvTranspose", "kernel": (3, 4), "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ((3, 4), {"op_type": "ConvTranspose", "kernel": (3, 3), "strides": [2, 2], "output_shape": [6, 8]}),
    ((1, 1), {"op_type": "ConvTranspose", "kernel": (3, 3)}),
    ((5, 5), {"op_type": "ConvTranspose", "kernel": (2, 2), "pads": [2, 0, 0, 2]}),
    ((5,), {"op_type": "ConvTranspose", "kernel": (3,), "strides": [2], "pads": [1, 1], "output_padding": [1]}),
]


@both_forms
@pytest.mark.parametrize(("lengths", "geometry"), GEOMETRIES, ids=str)
def test_convolutions(lengths, geometry, lower):
    net = Export(1, 4, *lengths, exact=True)
    sums = net.conv(net.quant("x", 3, zero=1), 4, 4, **geometry)
    export = net.model(net.relu(net.norm(sums, 4, len(lengths) + 2)))
    assert_proved(export, checked(export, lower), samples=4)


POOLS = [
    ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
    ("MaxPool", {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    ("MaxPool", {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [0, 1, 1, 0]}),
    ("AveragePool", {"kernel_shape": [2, 2]}),
    ("AveragePool", {"kernel_shape": [2, 2], "pads": [1] * 4}),
    ("AveragePool", {"kernel_shape": [4, 2], "pads": [1, 0, 1, 1], "count_include_pad": 1}),
    ("AveragePool", {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    ("GlobalMaxPool", {}),
    ("ReduceMin", {"axes": [2, 3], "keepdims": 0}),
    ("ReduceMax", {"axes": [2]}),
    ("ReduceMean", {"axes": [3], "keepdims": 0}),
]


@both_forms
@pytest.mark.parametrize(("op", "stated"), POOLS, ids=str)
def test_pools_of_levels_with_gains_of_both_signs(op, stated, lower):
    net = Export(1, 3, 5, 4, exact=True)
    pooled = net.op(op, net.op("Mul", net.quant("x", 3), F([1, -2, 0.5]).reshape(3, 1, 1)), **stated)
    export = net.model(net.quant(pooled, 4, scale=0.5))
    xs, (result, left) = samples(export), streamlined(export, lower=lower)
    assert_same_outputs(export, result, xs)
    assert_runs_in_qonnx(export, result, xs[0])
    assert not left


ACTIVATIONS = {
    "SiLU": silu,
    "GELU": lambda net, x: net.op("Mul", x, net.op("Add", net.op("Erf", net.op("Mul", x, 0.7071)), 1)),
    "square": lambda net, x: net.op("Mul", net.op("Mul", x, x), 0.3),
    **{op: lambda net, x, op=op: net.op(op, x) for op in ("Abs", "HardSwish", "Tanh", "Selu", "Neg", "Sign")},
}


@both_forms
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_on_every_sum(name, lower):
    net = Export(1, 2)
    sums = net.norm(net.dense(net.quant("x", 3, scale=1), 2, 5), 5, rank=2)
    export = net.model(net.quant(ACTIVATIONS[name](net, sums), 5))
    result = checked(export, lower, F(list(itertools.product(range(-4, 4), repeat=2)))[:, None])
    assert ("Sub" in ops(result)) == (name in ("SiLU", "GELU", "square", "Abs", "HardSwish"))


@both_forms
def test_attention_is_integer_but_for_its_softmax(lower):
    net = Export(1, 6, 8, exact=True)
    x = net.quant("x")
    heads = [net.op("Reshape", net.dense(x, 8, 8), np.int64([1, 6, 2, 4])) for _ in "qkv"]
    q, k, v = (net.quant(net.op("Transpose", y, perm=[0, 2, 3, 1] if y is heads[1] else [0, 2, 1, 3])) for y in heads)
    scores = net.quant(net.op("Softmax", net.op("Div", net.op("MatMul", q, k), 2)), signed=False, scale=1 / 16)
    export = net.model(net.quant(net.op("MatMul", scores, v)))
    result, left = streamlined(export, lower=lower)
    assert [(node.split()[-1], reason) for node, reason in left] == [("(Softmax)", "this op has no integer form")]
    assert float_nodes(result)[:2] == ["Mul", "Softmax"] and "MatMul" not in float_nodes(result)
    assert_same_outputs(export, result, samples(export))
    assert_proved(export, result, samples=4)


@both_forms
@pytest.mark.parametrize("table_is_quantized", [True, False])
def test_embeddings(table_is_quantized, lower):
    net = Export(1, 5, exact=True, dtype=np.int64)
    table = F(net.rng.normal(0, 1, (11, 4)))
    x = net.op("Gather", net.quant(table) if table_is_quantized else table, "x")
    x = net.quant(net.op("Add", x, F(net.rng.integers(-8, 8, (5, 4)) / 8)) if table_is_quantized else x)
    export = net.model(net.head(net.relu(net.dense(x, 4, 3)), 15))
    result = checked(export, lower, np.random.default_rng(0).integers(-11, 11, (32, 1, 5)))
    assert_proved(export, result, samples=4)


@both_forms
def test_quantize_clip_dequantize(lower):
    net = Export(1, 2, 4, 4, exact=True)

    def quantized(x, zero, most):
        whole = net.op("QuantizeLinear", x, F(0.25), np.uint8(zero))
        return net.op("DequantizeLinear", net.op("Clip", whole, np.uint8(0), np.uint8(most)), F(0.25), np.uint8(zero))

    whole = net.rng.integers(-7, 8, (3, 2, 3, 3)).astype(np.int8)
    weights = net.op("DequantizeLinear", whole, net.scale(0.05, 3), np.zeros(3, np.int8), axis=0)
    export = net.model(net.head(quantized(net.op("Conv", quantized("x", 8, 15), weights, pads=[1] * 4), 3, 7), 48))
    assert ops(checked(export, lower)).count("MultiThreshold") == 2


@both_forms
def test_sums_and_joins_of_scales_with_a_common_unit(lower):
    net = Export(1, 3, 4, 4, exact=True)
    a, b = net.quant("x", scale=0.5), net.block(net.quant("x"), 3, 3, scale=0.125)
    x = net.op("Concat", net.relu(net.op("Sub", a, b), scale=0.25), b, net.op("Mul", a, -3), axis=1)
    checked(net.model(net.head(net.block(x, 9, 2), 32)), lower)


@both_forms
def test_a_resize_by_sizes_and_a_sum_of_three(lower):
    text = """(float[1,2,3,3] x) => (float[1,2,6,6] y) { a = q.Quant <signed = 1, narrow = 0> (x, half, zero, four)
        b = Relu(a) c = Sum(a, b, a) d = Resize <mode = "nearest"> (c, , , sizes) y = Conv(d, w) }"""
    export = graph(text, half=0.5, zero=0, four=4, sizes=np.int64([1, 2, 6, 6]), w=F([1, -2, 3, 1]).reshape(2, 2, 1, 1))
    assert_proved(export, checked(export, lower), samples=4)


def test_a_quantizer_that_changes_nothing_needs_no_node():
    net = Export(1, 4, exact=True)
    a = net.quant("x", 2, scale=0.5)
    b = net.quant(net.dense(a, 4, 4), 2, scale=1)
    export = net.model(net.head(net.quant(net.op("Add", a, b), 8, scale=0.25), 4))
    assert ops(checked(export, lower=False)).count("MultiThreshold") == 2


def test_labels_are_reached_at_the_extremes():
    """Every input is tried, so each label must be the narrowest that holds what was seen."""
    net = Export(1, 3, exact=True, seed=3)
    export = net.model(net.relu(net.dense(net.quant("x", 2, scale=1), 3, 4), 8))
    result = mtop.streamline(export)
    xs = F(list(itertools.product(range(-2, 2), repeat=3)))[:, None]
    runs = [execute_onnx(ModelWrapper(result), {"x": x}, True) for x in xs]
    assert len(labels(result)) >= 5
    for name, label in labels(result).items():
        seen = np.array([tensors[name] for tensors in runs])
        if label != "FLOAT32":
            reach = max(int(seen.max()), -int(seen.min()) - 1)
            assert label == (f"INT{reach.bit_length() + 1}" if seen.min() < 0 else f"UINT{reach.bit_length()}"), name


def test_negative_gains_do_not_widen_full_range_weights():
    net = Export(1, 4, exact=True)
    weights = net.quant(F([[-8, -8, 7], [3, -8, 1], [1, 2, 3], [-8, 5, 0]]) / 8, 4, scale=0.125)
    x = net.relu(net.norm(net.op("MatMul", net.quant("x"), weights), 3, rank=2))
    result = checked(net.model(net.op("MatMul", x, net.quant(F([[1, 2], [-8, 3], [7, 1]]), 4, scale=1))), lower=False)
    assert [labels(result)[node.input[1]] for node in nodes(result, "MatMul")] == ["INT4", "INT4"]


@both_forms
@pytest.mark.parametrize("datatype", ["UINT8", "INT3", "BIPOLAR"])
def test_input_type(datatype, lower):
    net = Export(1, 2, 4, 4, exact=True)
    x = net.op("Mul", "x", 2.0 ** -(DataType[datatype].bitwidth() - 1))
    export = net.model(net.head(net.block(x, 2, 3, bits=1), 48), net.head(x, 32, bits=1))
    values = [n for n in range(-4, 256) if DataType[datatype].allowed(n)]
    result = checked(export, lower, F(np.random.default_rng(0).choice(values, (32, 1, 2, 4, 4))), input_type=datatype)
    assert labels(result)["x"] == datatype
    assert streamlined(export).left_in_float[0].reason == "its input is not quantized"
    assert_proved(set_label(export, "x", datatype), result, samples=4)


@pytest.mark.parametrize("datatype", ["FLOAT32", "uint8", "INT0", 8])
def test_an_input_type_that_is_no_integer_is_refused(datatype):
    with pytest.raises(mtop.MtopError, match="must be an integer datatype"):
        mtop.streamline(KINDS["residual"](), input_type=datatype)


def without_a_unit(net, x):
    return net.op("Add", net.quant(x, scale=np.pi / 10), net.quant("x", scale=np.e / 10))


WITHOUT_INTEGER_FORM = {
    "its input is not quantized": lambda net: net.dense("x", 8, 8),
    "its weights are not quantized": lambda net: net.op("MatMul", net.quant("x"), F(net.rng.normal(0, 0.3, (8, 8)))),
    "the scales of its input's channels share no unit": lambda net: net.dense(
        net.quant("x", scale=F(net.rng.uniform(0.2, 0.4, 8))), 8, 8
    ),
    "the scales of its inputs share no unit": lambda net: without_a_unit(net, net.dense(net.quant("x"), 8, 8)),
    "this op has no integer form": lambda net: net.op("Sin", net.quant("x")),
}


@both_forms
@pytest.mark.parametrize("reason", WITHOUT_INTEGER_FORM)
def test_a_layer_without_an_integer_form_keeps_its_bits_and_the_rest_is_done(reason, lower):
    net = Export(1, 8, exact=True)
    x = net.relu(net.op("Add", WITHOUT_INTEGER_FORM[reason](net), F(net.rng.normal(0, 1, 8))))
    export = net.model(net.relu(net.dense(x, 8, 6)))
    result, left = streamlined(export, lower=lower)
    assert [found.reason for found in left] == [reason]
    assert "Quant" not in ops(result) and labels(result)[nodes(result, "MatMul")[-1].output[0]].startswith("INT")
    assert_same(*(outputs_of(model, samples(export, 200))[0] for model in (result, export)))
    assert_proved(export, result, samples=4)


def test_a_float_add_stays_channels_last():
    net = Export(1, 3, 4, 4)
    x = net.quant("x")
    export = net.model(net.head(net.relu(net.op("Add", x, net.block(x, 3, 3))), 48))
    result, left = streamlined(export, lower=True)
    assert [node for node, _ in left] == [f"node {node.name!r} (Add)" for node in nodes(result, "Add")[:1]]
    assert ops(result).count("Transpose") == 1
    assert_same_outputs(export, result, samples(export))


@both_forms
def test_a_quantizer_too_wide_for_thresholds_stays(lower):
    net = Export(1, 4, exact=True)
    export = net.model(net.relu(net.dense(net.quant("x", 26, scale=2.0**-6), 4, 3, bits=2)))
    result, left = streamlined(export, lower=lower)
    assert [reason for _, reason in left] == ["it would take too many thresholds"]
    assert "MatMul" not in float_nodes(result)
    assert_same_outputs(export, result, samples(export))
    assert_runs_in_qonnx(export, result, samples(export)[0])


def test_a_float_input_breaks_ties_as_its_quantizer_does():
    net = Export(1, 3)
    scale, gain = F(0.3), F([1.7, -0.9, 1])
    export = net.model(net.quant(net.op("Mul", "x", gain), scale=scale))
    ties = F((np.arange(-9, 9) + 0.5) * scale)[:, None, None] / gain
    xs = np.concatenate([(ties.view(np.int32) + ulps).view(F) for ulps in range(-3, 4)])
    assert_same(outputs_of(mtop.streamline(export), xs)[0], np.clip(np.rint(xs * gain / scale), -8, 7) * scale)


def test_negative_gains_on_a_float_input_need_no_float_node():
    net = Export(1, 6, exact=True)
    checked(net.model(net.head(net.quant(net.norm("x", 6, rank=2)), 6)), lower=False)


def test_reshapes_that_cancel_only_at_equal_lengths_stay():
    net = Export(1, "H", "W", exact=True)
    swapped = net.op("Gather", net.op("Shape", "x"), np.int64([0, 2, 1]))
    export = net.model(net.op("Reshape", net.op("Flatten", net.quant("x")), swapped))
    assert_same_outputs(export, mtop.streamline(export), *feeds((1, 2, 5)))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_float_types_stay_those_of_the_interface(dtype):
    net = Export(1, 4, exact=True, dtype=dtype)
    x = net.op("MatMul", net.quant("x", scale=0.25), net.rng.integers(-3, 4, (4, 3)).astype(dtype))
    export = net.model(net.relu(x, scale=0.5))
    assert_same_outputs(export, mtop.streamline(export), samples(export).astype(dtype))


def test_a_ranking_reads_the_integers():
    net = Export(1, 6, exact=True)
    scores = net.op("MatMul", net.quant("x"), net.quant(F(net.rng.normal(0, 1, (6, 5)))))
    export = net.model(net.op("TopK", net.op("Add", scores, 0.5), np.int64([1]), outputs=2)[1])
    result = mtop.streamline(export)
    assert ops(result) == ["MultiThreshold", "MatMul", "TopK"]
    assert_same_outputs(export, result, samples(export))


@both_forms
@pytest.mark.parametrize("form", networks.FORMS)
def test_any_stage_of_the_flow(form, lower):
    model = networks.small(form)
    result = checked(model, lower)
    assert not any(node.domain.startswith("finn") for node in result.graph.node)
    if lower:
        assert [attributes(node)["depthwise"] for node in nodes(result, "Im2Col")][-1] == 1
        assert ops(result).count("Transpose") == 1


@both_forms
def test_streamlining_twice_changes_no_op(lower):
    once = mtop.streamline(KINDS["encoder and decoder"](), lower=lower)
    assert sorted(ops(checked(once, lower))) == sorted(ops(once))


def test_split_takes_its_sizes_as_an_input_whatever_the_opset():
    net = Export(1, 4, 3, 3, exact=True, opset=11)
    left, right = net.op("Split", net.block(net.quant("x"), 4, 5), axis=1, split=[2, 3], outputs=2)
    export = net.model(net.head(left, 18), net.op("Unsqueeze", net.head(right, 27), axes=[1]))
    (split,) = nodes(result := mtop.streamline(export, lower=True), "Split")
    assert weight(result, split.input[1]).tolist() == [2, 3]
    assert_same_outputs(export, result, samples(export))


def feeds(*shapes):
    return [F(np.rint(np.random.default_rng(0).normal(0, 16, (3, *shape))) / 16) for shape in shapes]


@both_forms
def test_a_free_batch_stays_free(lower):
    net = Export("N", 2, 6, exact=True)
    x = net.op("Relu", net.norm(net.conv(net.block(net.quant("x"), 2, 3, (3,)), 3, 4, (3,)), 4, rank=3))
    batch = net.op("Slice", net.op("Shape", x), np.int64([0]), np.int64([1]))
    flat = net.op("Reshape", net.quant(x, signed=False), net.op("Concat", batch, np.int64([-1]), axis=0))
    export = net.model(net.dense(flat, 16, 3))
    result, left = streamlined(export, lower=lower)
    assert not left and "Relu" not in ops(result) and result.graph.input == export.graph.input
    for xs in feeds((1, 2, 6), (5, 2, 6)):
        assert_same_outputs(export, result, xs)


def test_free_lengths_stay_free_and_what_depends_on_them_stays_float():
    net = Export(1, 2, "H", "W", exact=True)
    x = net.op("MaxPool", net.block(net.quant("x"), 2, 3), kernel_shape=[2, 2], strides=[2, 2])
    height = net.op("Cast", net.op("Gather", net.op("Shape", x), np.int64(2)), to=1)
    mean, scaled = net.quant(net.op("GlobalAveragePool", x)), net.quant(net.op("Div", x, height))
    export = net.model(net.head(mean, 3), net.conv(scaled, 3, 2, (1, 1)), net.op("Flatten", net.conv(x, 3, 2, (1, 1))))
    result, left = streamlined(export)
    assert [node.split()[-1] for node, _ in left] == ["(GlobalAveragePool)", "(Div)", "(Flatten)"]
    assert all("free axis" in reason for _, reason in left)
    assert all(labels(result)[node.input[1]].startswith("INT") for node in nodes(result, "Conv", "MatMul"))
    for xs in feeds((1, 2, 4, 8), (1, 2, 9, 5)):
        assert_same_outputs(export, result, xs)
    with pytest.raises(mtop.MtopError, match=r"input 'x' has the shape \(1, 2, H, W\)"):
        mtop.streamline(export, lower=True)


@both_forms
def test_outputs_that_are_inputs_constants_or_the_same_integers(lower):
    export = graph(
        """(float[1,2] x) => (float[1,2] x, float[1,2] a, float[1,2] b, float[2] c) {
            a = q.Quant(x, one, zero, bits)
            b = Identity(a)
            c = q.Quant(w, one, zero, bits)
        }""",
        one=1,
        zero=0,
        bits=3,
        w=[0.4, 1.7],
    )
    result = mtop.streamline(export, lower=lower)
    onnx.checker.check_model(result)
    assert [value.name for value in result.graph.output] == ["x", "a", "b", "c"]
    for found, wanted in zip(*(outputs_of(model, samples(export)) for model in (result, export)), strict=True):
        assert_same(found, wanted)


def test_a_branch_reads_the_values_that_it_read():
    export = graph(
        """(float[1,2] x) => (float[1,2] y) {
            a = q.Quant(x, half, zero, bits)
            total = ReduceSum<keepdims=0>(a)
            flag = Greater(total, zero)
            y = If(flag) <then_branch = t () => (float[1,2] u) { u = q.Quant(a, bits, zero, bits) },
                          else_branch = e () => (float[1,2] v) { v = Neg(a) }>
        }""",
        half=0.5,
        zero=0,
        bits=3,
    )
    result = mtop.streamline(export)
    assert "contrib" not in str(result)
    assert_same_outputs(export, result, samples(export))


def test_a_deep_graph_needs_no_deep_stack():
    """A writer that called itself for each term would need several frames for each of these 300."""
    net = Export(1, 2, exact=True)
    x = net.quant("x", scale=0.25)
    for _ in range(150):
        x = net.quant(net.op("MatMul", x, F([[0, -1], [1, 0]])), scale=0.25, narrow=1)
    assert_same_outputs(export := net.model(x), mtop.streamline(export), samples(export, 4))


def test_the_callers_model_and_its_false_labels_are_left_alone():
    export = KINDS["residual"]()
    for node in export.graph.node:
        set_label(export, node.output[0], "BINARY")
    before = copy.deepcopy(export)
    checked(export, lower=False)
    assert export == before


@pytest.mark.parametrize("height", [1, 2])
@pytest.mark.parametrize("pads", [(0, 1), (1, 0), (1, 1)])
def test_signs_as_weights_on_padded_bits(height, pads):
    # Taps that meet only padding are left out of the matrix, and so out of a count of equal bits.
    body = """bits = q.Quant <signed = 0> (x, one, zero, one) wide = Pad(bits, pads) sums = Conv(wide, w)
        y = q.Quant(sums, one, zero, two)"""
    weights = F([[1, -1, -1, 1], [-1, -1, 1, 1], [1, 1, -1, -1]]).reshape(3, 2, 2, 1)
    constants = {"one": 1, "zero": 0, "two": 2, "w": weights, "pads": np.int64([0, 0, pads[0], 0, 0, 0, pads[1], 0])}
    export = graph(f"(float[1,2,{height},3] x) => (y) {{ {body} }}", **constants)
    xs = F(np.random.default_rng(0).integers(0, 2, (32, 1, 2, height, 3)))
    assert_same_outputs(export, mtop.streamline(export, lower=True), xs)
