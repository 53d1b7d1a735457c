"""Each pass fires where it should, declines with a reason where it must, and keeps every value."""

import numpy as np
import onnx
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx

import mtop
from bench import networks
from mtop.transforms.pipeline import Pipeline
from tests.helpers import assert_same, attributes, graph, labels, ops, set_label, weight

F = np.float32
T = F([[0, 1, 2]])
MT = "MultiThreshold"


def hard_inputs(model, result, special):
    """Random values, and each threshold of either model with its neighbours."""
    rng, pool = np.random.default_rng(0), [np.arange(-40, 40, dtype=F) / 8, F(special)]
    for tensor in (*model.graph.initializer, *result.graph.initializer):
        values = onnx.numpy_helper.to_array(tensor).ravel()
        values = values[np.abs(values) < 1e30].astype(F)
        pool += [values, np.nextafter(values, F(-np.inf)), -values, np.nextafter(-values, F(np.inf))]
    for info in mtop.Session(model).get_inputs():
        shape = [n if isinstance(n, int) else 3 for n in info.shape]
        integer = "int" in info.type
        yield info.name, rng.integers(0, 3, shape) if integer else rng.choice(np.concatenate(pool), (200, *shape))


def apply(name, model, special=(np.inf, -np.inf), **options):
    """Run a pass, check it, and give its result and its reasons for declining."""
    pipeline = Pipeline(model, [name], **options)
    result = pipeline.run()
    for output in result.graph.output:  # the tests leave these out, and the checker wants them
        output.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(result)
    feeds = dict(hard_inputs(model, result, special))
    sessions = [mtop.Session(m) for m in (result, model)]
    for found, wanted in zip(*(session.run(None, feeds) for session in sessions), strict=True):
        assert_same(found.ravel(), wanted.ravel())  # an output that became a constant has no batch axis to join on
    one = {
        info.name: feeds[info.name][(0,) * (feeds[info.name].ndim - len(info.shape))]
        for info in sessions[1].get_inputs()
    }
    for found, wanted in zip(*(session.run(None, one) for session in sessions), strict=True):
        assert_same(found, wanted)
    assert [o.name for o in result.graph.output] == [o.name for o in model.graph.output]
    return result, " ".join(f"{node}: {why}" for node, why in pipeline.outcomes[name].declined.items())


def test_set_channel_axis():
    text = """(float[1,2,3] x, float[1,A,B] z) => (a, b, c) {
        a = q.MultiThreshold <data_layout = "NHWC"> (x, t) b = q.MultiThreshold(x, one)
        c = q.MultiThreshold <axis = -1> (z, t) }"""
    result, _ = apply("set-channel-axis", graph(text, t=np.eye(3, dtype=F), one=T))
    assert [(a["axis"], a["data_layout"]) for a in map(attributes, result.graph.node)] == [
        (2, "NWC"),
        (1, "NCW"),
        (2, "NWC"),
    ]
    pipeline = Pipeline(
        graph("(float[1,A,B] x) => (y) { y = q.MultiThreshold(x, t) }", t=np.eye(3, dtype=F)), ["set-channel-axis"]
    )
    assert attributes(pipeline.run().graph.node[0]) == {}
    assert "run time" in str(pipeline.outcomes)


@pytest.mark.parametrize(
    ("body", "b", "scale", "bias", "datatype"),
    [
        ("y = Add(m, b)", 5, 1, 5, "UINT4"),
        ("y = Add(b, m)", -2, 1, -2, "INT2"),
        ("y = Add(m, b)", [[0.5]], 1, 0.5, "FLOAT32"),
        ("y = Sub(m, b)", 2, 4, -2, "INT5"),
        ("y = Sub(b, m)", 3, 1, 3, "UINT2"),
        ("s = Add(m, b) u = Sub(s, b) y = Add(u, b)", [-3] * 4, 1, -3, "INT3"),
    ],
)
def test_absorb_bias(body, b, scale, bias, datatype):
    model = graph(
        f"(float[1,4] x) => (y) {{ m = q.MultiThreshold <out_scale = {scale}.0, axis = 1> (x, t) {body} }}", t=T, b=b
    )
    result, _ = apply("absorb-bias", model)
    stated = attributes(result.graph.node[0])
    assert ops(result) == [MT]
    assert (stated["out_bias"], stated["out_dtype"], stated["data_layout"], labels(result)["y"]) == (
        bias,
        datatype,
        "NC",
        datatype,
    )


@pytest.mark.parametrize(
    ("outputs", "b", "stated", "options", "reason"),
    [
        ("y, m", 1, "", {}, "graph output"),
        ("y, r", 1, "", {}, "forks"),
        ("y", [1, 2, 3, 4], "", {}, "per channel"),
        ("y", [[[1]]], "", {}, "change the shape"),
        ("y", [[1], [1]], "", {}, "change the shape"),
        ("y", -1e7, "<out_scale = 0.3, out_bias = 1e7>", {}, "round differently"),
        ("y", 100, "", {"max_bit_growth": 4}, "from 2 bits to UINT7"),
    ],
)
def test_absorb_bias_declines(outputs, b, stated, options, reason):
    model = graph(
        f"(float[1,4] x) => ({outputs}) {{ m = q.MultiThreshold {stated} (x, t) y = Add(m, b) r = Relu(m) }}", t=T, b=b
    )
    result, declined = apply("absorb-bias", model, **options)
    assert "Add" in ops(result)
    assert "'MultiThreshold_0'" in declined
    assert reason in declined


def arithmetic(body, shape="2,3"):
    text = f"""(float[{shape}] x, float[{shape}] z) => (y) {{
        nx = Neg(x) nz = Neg(z) m = q.MultiThreshold(x, t)
        s = q.MultiThreshold <out_scale = 2.0, out_bias = -3.0> (x, t) {body} }}"""
    return graph(text, t=T, zero=0, one=1, minus_zero=-0.0, nearly=1 + 2**-23, tiny=1e-45, ones=np.ones((4, 1, 3), F))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("y = Add(x, nz)", ["Sub"]),
        ("y = Add(nx, z)", ["Sub"]),
        ("y = Sub(x, nz)", ["Add"]),
        ("y = Mul(nx, nz)", ["Mul"]),
        ("y = Div(nx, nz)", ["Div"]),
        ("a = Mul(one, x) b = Div(a, one) c = Sub(b, zero) d = Add(c, minus_zero) y = Relu(d)", ["Relu"]),
        ("y = Mul(x, ones)", ["Expand"]),
        ("y = Add(zero, m)", [MT]),
        ("a = Add(x, zero) y = q.MultiThreshold(a, t)", [MT]),
        ("y = Sub(zero, m)", [MT, "Neg"]),
        ("y = Mul(m, zero)", ["Expand"]),
        ("y = Sub(m, m)", ["Expand"]),
        ("y = Div(zero, s)", ["Expand"]),
        ("a = Div(s, s) b = Transpose(a) c = Transpose(b) y = Mul(z, c)", ["Identity"]),
        ("a = Mul(m, zero) b = Relu(a) y = Add(b, s)", [MT]),
    ],
)
def test_simplify_arithmetic(body, left):
    assert ops(apply("simplify-arithmetic", arithmetic(body), special=[np.nan, np.inf, -0.0])[0]) == left


def test_simplify_arithmetic_keeps_dynamic_shapes():
    result, _ = apply("simplify-arithmetic", arithmetic("a = Mul(m, zero) y = Mul(a, s)", "N,3"))
    assert "Mul" not in ops(result)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Mul(x, zero)", "NaN"),
        ("y = Sub(x, x)", "NaN"),
        ("y = Div(x, x)", "may be zero"),
        ("y = Div(m, m)", "may be zero"),
        ("y = Div(zero, m)", "may be zero"),
        ("y = Add(x, zero)", "sign of a zero"),
        ("a = Sub(zero, m) y = Div(one, a)", "sign of a zero"),
        ("y = Mul(x, nearly)", ""),
        ("y = Add(m, tiny)", ""),
    ],
)
def test_simplify_arithmetic_declines(body, reason):
    model, op = arithmetic(body), body.split()[2][:3]
    result, declined = apply("simplify-arithmetic", model, special=[np.nan, np.inf, -0.0])
    assert op in ops(result)
    assert reason in declined
    assert (op in ops(mtop.transform(model, ["simplify-arithmetic"], assume_finite=True))) == (not reason)


def transposed(body, opset=13, inputs="", outputs="y"):
    text = f"(float[2,3,4] x {inputs}) => ({outputs}) {{ a = Transpose <perm = [1, 2, 0]> (x) {body} }}"
    whole = {"pads": np.int64([1, 0, 2, 0, 3, 1]), "some": np.int64([1, 0, 2, 3]), "axes": np.int64([-1, 0])}
    return graph(
        text.replace("Back(", "Transpose <perm = [2, 0, 1]> ("),
        opset,
        t=np.eye(4, dtype=F),
        row=[1, 2],
        v=7,
        four=4,
        **whole,
    )


@pytest.mark.parametrize(
    ("model", "left"),
    [
        (transposed("p = Pad(a, pads, v) y = Back(p)"), ["Pad"]),
        (transposed('y = Pad <mode = "edge"> (a, pads)'), ["Pad", "Transpose"]),
        (transposed("p = Pad <pads = [1, 0, 2, 0, 3, 1], value = 2.0> (a) y = Back(p)", 9), ["Pad"]),
        (transposed("p = Pad(a, given) y = Back(p)", 11, ", int64[6] given"), ["Split", "Concat", "Pad"]),
        (transposed("p = Pad(a, given) y = Back(p)", 18, ", int64[6] given"), ["Split", "Concat", "Pad"]),
        (transposed("p = Pad(a, some, v, axes) y = Back(p)", 18), ["Pad"]),
        (transposed("m = q.MultiThreshold <axis = 1> (a, t) y = Back(m)"), [MT]),
        (
            transposed("b = Mul(a, row) c = q.Quant(b, row, v, four) d = Relu(c) e = Add(d, a) y = Back(e)"),
            ["Mul", "Quant", "Relu", "Add"],
        ),
        (transposed("b = Transpose <perm = [1, 2, 0]> (z) c = Add(a, b) y = Back(c)", 13, ", float[2,3,4] z"), ["Add"]),
        (transposed("y = Transpose(a)"), ["Transpose"]),
        (transposed("y = Back(a)"), ["Identity"]),
    ],
)
def test_move_transposes(model, left):
    result, _ = apply("move-transposes", model)
    assert ops(result) == left
    if left == [MT]:
        assert attributes(result.graph.node[0]).items() >= {"axis": 2, "data_layout": "NWC"}.items()


def test_move_transposes_with_axes_at_run_time():
    model = transposed("p = Pad(a, some, v, given) y = Back(p)", 18, ", int64[2] given")
    result = mtop.transform(model, ["move-transposes"])
    feeds = {"x": np.arange(24, dtype=F).reshape(2, 3, 4), "given": np.int64([-1, 0])}
    assert ops(result) == ["Gather", "Pad"]
    assert_same(*(mtop.Session(m).run(None, feeds)[0] for m in (result, model)))


@pytest.mark.parametrize(
    "model",
    [
        transposed("y = Relu(a)", outputs="y, a"),
        transposed("y = Relu(a) w = Neg(a)", outputs="y, w"),
        transposed("y = Add(a, z)", inputs=", float[3,4,2] z"),
    ],
)
def test_move_transposes_never_adds_one(model):
    result, declined = apply("move-transposes", model)
    assert ops(result) == ops(model)
    assert "more transposes" in declined


def test_fold_constants():
    text = """(float[N,4] x) => (y, c) {
        a, b = Split(w) r = q.Quant(a, one, zero, four) u = Transpose(r) c = Add(b, b)
        s = Shape(x) n = Gather(s, index) to = Concat <axis = 0> (free, n)
        flat = Reshape(x, to) y = MatMul(flat, u) }"""
    model = graph(
        text,
        w=np.arange(16, dtype=F).reshape(4, 4) - 1.7,
        one=1,
        zero=0,
        four=4,
        index=np.int64([1]),
        free=np.int64([-1]),
    )
    result, _ = apply("fold-constants", model, special=[])
    assert ops(result) == ["Identity", "Reshape", "MatMul"]
    assert_same(weight(result, "u"), np.arange(8, dtype=F).reshape(2, 4).T - 2)
    assert labels(result)["u"] == "INT4"


def test_fold_constants_leaves_random_and_huge_results():
    text = (
        "(float[1] x) => (y, z) { r = RandomNormal <shape = [1]> () y = Add(x, r) e = Expand(one, huge) z = Add(x, e) }"
    )
    pipeline = Pipeline(graph(text, one=1, huge=np.int64([1 << 20, 1 << 20])), ["fold-constants"])
    assert ops(pipeline.run()) == ["RandomNormal", "Add", "Expand", "Add"]
    assert len(pipeline.outcomes["fold-constants"].declined) == 2


@pytest.mark.parametrize("mode", ["ROUND", "CEIL", "FLOOR", "UP", "DOWN", "HALF_UP", "HALF_DOWN"])
@pytest.mark.parametrize(
    ("scale", "zero", "bits", "stated"),
    [
        (0.037, 0, 8, "signed = 1"),
        ([[0.5], [-0.3], [2]], [[3], [0], [0.3]], 3, "signed = 0, narrow = 1"),
        ([0.1, 0.2], 1, 2, "signed = 1, narrow = 1"),
        ([[0.5], [-0.3], [2]], 0.25, 1, "signed = 1"),
    ],
)
def test_quant_to_thresholds(mode, scale, zero, bits, stated):
    text = f'(float[1,3,2] x) => (y) {{ y = q.Quant <{stated}, rounding_mode = "{mode}"> (x, s, z, n) }}'
    assert ops(apply("quant-to-thresholds", graph(text, s=scale, z=zero, n=bits))[0])[0] == MT


@pytest.mark.parametrize("shape", ["1,3", "3", "N,2,3"])
def test_bipolar_quant_to_thresholds(shape):
    result, _ = apply(
        "quant-to-thresholds", graph(f"(float[{shape}] x) => (y) {{ y = q.BipolarQuant(x, s) }}", s=[1, -2, 3])
    )
    assert [attributes(node)["out_dtype"] for node in result.graph.node if node.op_type == MT] == ["BIPOLAR"]


@pytest.mark.parametrize(
    ("body", "scale", "bits", "reason"),
    [
        ("y = q.Quant(x, s, z, n)", 1, 17, "limit of 16 bits"),
        ("y = q.Quant(x, s, z, n)", [[1, 2], [3, 4]], 4, "more than one axis"),
        ("y = q.Quant(x, s, z, n)", 1, [3, 4], "bit width differs"),
        ("y = q.Quant(x, x, z, n)", 1, 4, "run time"),
        ("r = q.Quant(x, s, z, n) y = Div(s, r)", 1, 4, "-0"),
    ],
)
def test_quant_to_thresholds_declines(body, scale, bits, reason):
    result, declined = apply("quant-to-thresholds", graph(f"(float[2,2] x) => (y) {{ {body} }}", s=scale, z=0, n=bits))
    assert MT not in ops(result)
    assert reason in declined


def chained(body, outputs="y"):
    text = f'(float[1,3,2,2] x) => ({outputs}) {{ {body} y = q.MultiThreshold <data_layout = "NCHW"> (v, t) }}'
    weights = {"c": F([0.3, -7, 2]).reshape(3, 1, 1), "g": [1.3, -0.4, 0], "p": [0.1, 2, 3], "low": -1, "high": 1.5}
    filters = np.arange(9, dtype=F).reshape(3, 3, 1, 1) / 7 - 0.5
    return graph(text, t=F([[-2, 0, 0.7, 1.5, 2]]), along=[1, 2], huge=1e30, zero=0, w=filters, **weights)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Add(x, c) b = Sub(a, high) v = Div(b, high)", []),
        ("a = Sub(c, x) b = Mul(c, a) v = Relu(b)", ["Mul"]),
        ("a = BatchNormalization(x, g, p, g, p) v = Clip(a, low, high)", ["Mul"]),
        ("a = Mul(x, c) b = Relu(a) v = MaxPool <kernel_shape = [2, 1]> (b)", ["Mul", "MaxPool"]),
        ("a = Transpose <perm = [0, 2, 1, 3]> (x) b = Mul(a, along) v = Transpose <perm = [0, 2, 1, 3]> (b)", []),
        ("a = Relu(x) b = MaxPool <kernel_shape = [2, 1]> (a) v = Mul(b, c)", ["Relu", "MaxPool", "Mul"]),
        ("a = Sigmoid(x) v = Add(a, c)", ["Sigmoid"]),
        ("s = Conv(x, w, p) v = Mul(s, c)", ["Conv"]),
        ("a = Add(x, along) v = Add(a, c)", ["Add"]),
    ],
)
def test_absorb_into_thresholds(body, left):
    result, _ = apply("absorb-into-thresholds", chained(body), special=[np.inf, -np.inf, np.nan, 3e38])
    assert ops(result) == [*left, MT]
    assert mtop.transform(result, ["absorb-into-thresholds"]) == mtop.transform(result, [])


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("v = Relu(x)", "y, v"),
        ("v = Relu(x) r = Neg(v)", "y, r"),
        ("v = Div(c, x)", "y"),
        ("a = Mul(x, huge) v = Mul(a, zero)", "y"),
    ],
)
def test_absorb_into_thresholds_declines(body, outputs):
    model = chained(body, outputs)
    assert ops(apply("absorb-into-thresholds", model, special=[np.inf, 3e38])[0]) == ops(model)


def test_absorbing_leaves_a_shared_table_alone():
    text = "(float[1,2] x) => (y, z) { a = Add(x, b) y = q.MultiThreshold(a, t) z = q.MultiThreshold(x, t) }"
    assert_same(weight(apply("absorb-into-thresholds", graph(text, t=T, b=1))[0], "t"), T)


def test_the_pipeline_gives_a_file_that_stock_qonnx_runs_alike():
    model = set_label(networks.small("export"), "x", "FLOAT32")
    result = mtop.transform(model)
    onnx.checker.check_model(result, full_check=True)
    assert not {"Quant", "BatchNormalization", "Relu"} & set(ops(result))
    assert labels(result)["x"] == "FLOAT32"
    assert not any("axis" in attributes(node) for node in result.graph.node if node.op_type == MT)
    x = np.random.default_rng(0).standard_normal((1, 3, 10, 10), F)
    assert_same(*execute_onnx(ModelWrapper(result), {"x": x}).values(), mtop.Session(model).run(None, {"x": x})[0])


def test_an_unknown_pass():
    with pytest.raises(mtop.MtopError, match="no pass is called 'tidy'; the passes are fold-constants"):
        mtop.transform(networks.small("export"), ["tidy"])
