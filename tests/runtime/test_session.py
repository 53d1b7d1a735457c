import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from qonnx.core.modelwrapper import ModelWrapper

import mtop
from bench import networks
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from tests.helpers import QONNX, assert_same, assert_same_bits, definition, graph, run

F = np.float32
RNG = np.random.default_rng(0)
TABLE = F([[0, 1], [1, 2], [-1, 3]])
LAYER = "(float[1,3] x) => (float[1,3] y) { inner = q.MultiThreshold(x, t) y = Mul(inner, two) }"


def test_inputs_outputs_and_inner_tensors():
    model = graph(LAYER, t=TABLE, two=2)
    model.graph.input.append(onnx.helper.make_tensor_value_info("t", 1, (3, 2)))  # as exporters list weights
    session, x = mtop.Session(model), F([[0.5, 2, 9]])
    assert [(i.name, i.shape, i.type) for i in session.get_inputs()] == [("x", [1, 3], "tensor(float)")]
    assert [(o.name, o.shape) for o in session.get_outputs()] == [("y", [1, 3])]
    found = session.run(["y", "inner", "x", "t", "y"], {"x": x})
    for array, wanted in zip(found, [F([[2, 4, 4]]), F([[1, 2, 2]]), x, TABLE, F([[2, 4, 4]])], strict=True):
        assert_same(array, wanted)


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"z": np.zeros((1, 3), F)}, "no input is called 'z'; the inputs are 'x'"),
        (None, {"x": np.zeros((1, 3), F), "t": TABLE}, "no input is called 't'"),
        (None, {}, "no value was given for the input 'x'"),
        (None, [np.zeros((1, 3), F)], "must be a dict"),
        (["why"], {"x": np.zeros((1, 3), F)}, "no tensor is called 'why'"),
        ("inner", {"x": np.zeros((1, 3), F)}, "must be a list"),
    ],
)
def test_wrong_names(names, feeds, message):
    with pytest.raises(mtop.MtopError, match=message):
        mtop.Session(graph(LAYER, t=TABLE, two=2)).run(names, feeds)


def test_the_model_is_never_changed_and_may_be_a_path_or_a_wrapper(tmp_path):
    model, x = networks.small("export"), RNG.standard_normal((1, 3, 10, 10), F)
    onnx.save(model, tmp_path / "é net.json", format="protobuf")
    before, wanted = model.SerializeToString(), run(model, x=x)[0]
    mtop.verify(model, mtop.transform(model), samples=2)
    mtop.prepare(model)
    assert model.SerializeToString() == before
    for source in (tmp_path / "é net.json", str(tmp_path / "é net.json"), ModelWrapper(model)):
        assert_same(run(source, x=x)[0], wanted)


@pytest.mark.parametrize("form", networks.FORMS)
def test_stacked_samples_have_the_bits_of_single_ones_on_any_threads(form):
    model, x = networks.small(form), RNG.standard_normal((700, 3, 10, 10), F)
    single = mtop.Session(model, threads=1)
    wanted = np.concatenate([single.run(None, {"x": one[None]})[0] for one in x])
    for threads in (1, 3):
        assert_same_bits(mtop.Session(model, threads=threads).run(None, {"x": x})[0], wanted)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMax <axes = [0]> (x)",
        "y = Softmax <axis = 0> (x)",
        "t = Transpose(x) y = Add(t, x)",
        "y = Concat <axis = 0> (x, x)",
        "y = ReduceMin <keepdims = 0> (x)",
        "y = Add(x, column)",
    ],
)
def test_samples_never_mix(body, opset):
    session = mtop.Session(graph(f"(float[1,3] x) => (y) {{ {body} }}", opset, column=[[1], [2]]))
    x = RNG.standard_normal((5, 3), F)
    singles = [session.run(None, {"x": one[None]})[0] for one in x]
    wanted = np.concatenate(singles) if singles[0].shape[:1] == (1,) else np.stack(singles)
    assert_same(session.run(None, {"x": x})[0], wanted)


def test_an_input_that_nothing_reads():
    session = mtop.Session(
        graph("(float[2,3] x, float[2,3] z) => (y) { m = Abs(x) n = Neg(x) a = Mul(m, m) y = Add(a, n) }")
    )
    x = RNG.standard_normal((5, 2, 3), F)
    assert_same(session.run(None, {"x": x, "z": x})[0], (x * x - x).reshape(10, 3))


def test_several_inputs_of_which_one_is_shared():
    session = mtop.Session(
        graph("(float[1,3] x, float[1,3] b, float[3,2] t) => (y, s) { s = Add(x, b) y = q.MultiThreshold(s, t) }")
    )
    x, b = RNG.standard_normal((2, 6, 3), F)
    assert_same(session.run(None, {"x": x, "b": b, "t": TABLE})[0], definition(x + b, TABLE))
    with pytest.raises(mtop.MtopError, match="'b' has 1 samples, but another has 6"):
        session.run(None, {"x": x, "b": b[:1], "t": TABLE})


@pytest.mark.parametrize("count", [1, 5, 100_000])
def test_a_free_batch_axis_is_the_graphs_own(count):
    x = RNG.standard_normal((count, 3), F)
    assert_same(
        run(graph("(float[N,3] x) => (y) { y = q.MultiThreshold(x, t) }", t=TABLE), x=x)[0], definition(x, TABLE)
    )
    assert_same(
        run(graph("(float[N,3] x) => (y) { m = ReduceMax <axes = [0]> (x) y = Sub(x, m) }"), x=x)[0], x - x.max(0)
    )


def test_rows_of_a_free_batch_have_the_bits_of_single_ones():
    model = graph("(float[N,784] x) => (y) { y = MatMul(x, w) }", w=RNG.standard_normal((784, 10), F))
    session, x = mtop.Session(model), RNG.standard_normal((9, 784), F)
    wanted = np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])
    for _ in range(2):
        assert_same_bits(session.run(None, {"x": x})[0], wanted)


def test_free_and_fixed_batch_axes_and_a_shared_row():
    text = "(float[N,3] x, float[1,3] b, float[1,2] t) => (y) { s = Add(x, b) y = q.MultiThreshold(s, t) }"
    x, b = RNG.standard_normal((2, 5, 3), F)
    assert_same(run(graph(text), x=x, b=b, t=TABLE[:1])[0], definition(x + b, TABLE[:1]))


def test_a_loop_whose_carried_value_grows():
    text = """(float[1,4] x, int64 n, bool c) => (z, sizes) {
        z, sizes = Loop (n, c, x) <body = l (int64 i, bool go, float[1,4] v) => (bool on, float[A,4] u, int64 size) {
            on = Identity(go) u = Concat <axis = 0> (v, v) size = Size(v) }> }"""
    assert run(graph(text), x=np.ones((1, 4), F), n=np.array(3), c=np.array(True))[1].tolist() == [4, 8, 16]


def test_thresholds_after_one_of_onnxruntimes_own_ops():
    model = graph("(float[1,3] x) => (y) { g = com.microsoft.Gelu(x) y = q.MultiThreshold(g, t) }", t=TABLE)
    assert_same(run(model, x=F([[0.5, 9, -9]]))[0], F([[1, 2, 1]]))


def test_stale_shapes_and_an_opset_from_the_future():
    model = graph(LAYER, onnx.defs.onnx_opset_version(), t=TABLE, two=2)
    model.ir_version = onnx.IR_VERSION
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("inner", onnx.TensorProto.INT8, (7, 7, 7)))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 9
    model.graph.node.reverse()
    assert_same(run(model, x=F([[0.5, 2, 9]]))[0], F([[2, 4, 4]]))


def test_custom_ops_inside_if_and_loop():
    text = """(float[1,3] x, bool c, int64 n) => (y, z) {
        y = If (c) <
            then_branch = a () => (float[1,3] r) { w = q.Quant(t, one, zero, four) r = q.MultiThreshold(x, w) },
            else_branch = b () => (float[1,3] r) { r = q.Quant(x, one, zero, four) }>
        z = Loop (n, c, x) <body = l (int64 i, bool go, float[1,3] v) => (bool on, float[1,3] u) {
            on = Identity(go) m = q.MultiThreshold(v, t) u = Add(v, m) }>
    }"""
    model, x = graph(text, t=TABLE, one=1, zero=0, four=4), F([[0.6, 1.2, 9]])
    for variant in (model, mtop.transform(model)):
        y, z = run(variant, x=x, c=np.array(True), n=np.array(2))
        assert_same(y, F([[1, 1, 2]]))
        assert_same(z, x + F([[3, 3, 4]]))
        assert_same(run(variant, x=x, c=np.array(False), n=np.array(2))[0], F([[1, 1, 7]]))


def test_custom_ops_inside_functions():
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 13, "local" : 1]>
        g (float[1,3] x) => (y) <float[3,2] t = {{0, 1, 1, 2, -1, 3}}> {{
            m = local.Act <bias = -1.0> (x, t) y = local.Act <bias = 5.0> (m, t) }}
        <domain: "local", opset_import: ["" : 13, "{QONNX}" : 1]>
        Act <bias> (v, table) => (r) {{ r = {QONNX}.MultiThreshold <out_bias: float = @bias> (v, table) }}
    """)
    assert_same(run(model, x=F([[0.5, 2, 9]]))[0], F([[6, 6, 6]]))


def test_external_data(tmp_path):
    x, wanted = RNG.standard_normal((1, 3, 10, 10), F), networks.small("export")
    onnx.save(networks.small("export"), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_same(run(tmp_path / "m.onnx", x=x)[0], run(wanted, x=x)[0])


def test_float_sums_have_the_bits_of_onnxruntime_without_its_optimiser():
    w, b, x = RNG.standard_normal((600, 70), F), RNG.standard_normal(70, F), RNG.standard_normal((1, 600), F)
    body = "=> (float[1,70] y) { p = MatMul(x, w) y = Add(p, b) }"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    plain = onnxruntime.InferenceSession(
        graph(f"(float[1,600] x, float[600,70] w) {body}", b=b).SerializeToString(), options
    )
    wanted = plain.run(None, {"x": x, "w": w})[0]
    model = graph(f"(float[1,600] x) {body}", w=w, b=b)
    assert_same_bits(run(model, x=x)[0], wanted)
    assert_same_bits(run(model, x=np.repeat(x, 9, 0))[0], np.repeat(wanted, 9, 0))


def test_weights_are_quantized_once_at_load():
    network = Network.of(networks.small("export"))
    nodes = Program(network, ["x"], [network.outputs[0].name]).part.nodes
    assert sum(node.op_type == "Quantize" for node in nodes) == 5  # the activations


def test_pickling():
    session = mtop.Session(graph("(float[1,3,3] x) => (y) { y = q.MultiThreshold(x, t) }", t=TABLE), default_axis=-1)
    x = RNG.standard_normal((1, 3, 3), F)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, {"x": x})[0], definition(x, TABLE, -1))
