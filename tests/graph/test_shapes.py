"""Every length that mtop infers is the one that onnxruntime computes."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

import mtop
from mtop.graph.values import dims
from mtop.runtime.network import Network
from tests.helpers import assert_same, graph, one_node, run

F, I = np.float32, np.int64  # noqa: E741
SCALES = [0.1, 0.3, 0.5, 0.6, 0.7, 0.9, 1, 1.1, 1.2, 1.3, 1.4, 1.7, 1.9, 2, 2.3, 3]


def window(rng, dilates=True):
    kernel = int(rng.integers(1, 5))
    attributes = {"kernel_shape": [kernel], "strides": [int(rng.integers(1, 5))]}
    if dilates:
        attributes["dilations"] = [int(rng.integers(1, 4))]
    if rng.random() < 0.5:
        return attributes | {"pads": rng.integers(0, kernel, 2).tolist()}
    return attributes | {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}


def pool(rng):
    op, opset = str(rng.choice(["MaxPool", "AveragePool", "LpPool"])), int(rng.choice([10, 13, 19, 22]))
    attributes = window(rng, dilates=op == "MaxPool" or opset >= 19)
    if op != "LpPool" or opset >= 19:
        attributes["ceil_mode"] = int(rng.integers(2))
    return op, [], attributes | {"opset": opset, "outputs": 1 + (op == "MaxPool" and rng.random() < 0.3)}


def convolution(rng):
    attributes = window(rng)
    return "Conv", [np.ones((1, 1, *attributes["kernel_shape"]), F)], attributes


def transposed_convolution(rng):
    _, weights, attributes = convolution(rng)
    if rng.random() < 0.4:
        attributes["output_padding"] = [int(rng.integers(attributes["strides"][0]))]
    if rng.random() < 0.2:
        attributes["output_shape"] = [int(rng.integers(1, 20))]
    return "ConvTranspose", weights, attributes | {"opset": int(rng.choice([10, 13]))}


def resize(rng):
    scales, nothing = F([1, 1, rng.choice(SCALES)]), F([])
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize"}
    policy = {"keep_aspect_ratio_policy": str(rng.choice(["stretch", "not_larger", "not_smaller"])), "opset": 18}
    forms = [
        ("Upsample", [], {"scales": scales.tolist(), "opset": 7}),
        ("Upsample", [scales], {"opset": 9}),
        ("Resize", [scales], {"opset": 10}),
        ("Resize", [nothing, scales], {"opset": 11}),
        ("Resize", [nothing, scales], {"opset": 13}),
        ("Resize", [F([0, 0, 0.2, 1, 1, 0.7]), scales], crop),
        ("Resize", [nothing, scales[2:]], {"axes": [int(rng.choice([2, -1]))], "opset": 18}),
        ("Resize", [nothing, nothing, rng.integers(1, 12, 3)], policy),
        ("Resize", [nothing, nothing, rng.integers(1, 12, 2)], policy | {"axes": [1, 2]}),
    ]
    return forms[rng.integers(len(forms))]


def sliced(rng):
    start, end = (I([rng.choice([*range(-14, 15), *[2**63 - 1, -(2**63), 2**31 - 1, -(2**31)] * 2])]) for _ in "se")
    if rng.random() < 0.2:
        return "Slice", [], {"starts": start.tolist(), "ends": end.tolist(), "axes": [2], "opset": 9}
    return "Slice", [start, end, I([2]), I([rng.choice([-3, -2, -1, 1, 2, 3])])], {"opset": int(rng.choice([10, 13]))}


def counted(rng):
    kind = [F, np.float64, I][rng.integers(3)]
    start, limit, delta = (kind(n if kind is I else n / 10) for n in rng.integers(-30, 30, 3))
    return "Range", [limit, delta or kind(1)], {"x": np.array(start)}


def rearranged(rng):
    parts = int(rng.integers(1, 5))
    forms = [
        ("Split", [], {"axis": 2, "num_outputs": parts, "outputs": parts, "opset": 18}),
        ("Split", [], {"axis": 2, "outputs": parts}),
        ("Pad", [I([0, 0, rng.integers(-2, 3), 0, 0, rng.integers(-2, 3)])], {}),
        ("Tile", [rng.integers(0, 3, 3)], {}),
        ("Expand", [rng.integers(0, 3, rng.integers(5))], {}),
        ("Reshape", [rng.integers(-1, 3, parts)], {"allowzero": int(rng.integers(2)), "opset": 14}),
        ("Squeeze", [I([0, 1][: parts % 3])], {}),
        ("ReduceSum", [I([0, 2][: parts % 3])], {"keepdims": parts // 3, "noop_with_empty_axes": int(rng.integers(2))}),
        ("Flatten", [], {"axis": int(rng.integers(-3, 4))}),
        ("TopK", [I([parts - 1])], {"outputs": 2}),
        ("OneHot", [F(parts + rng.choice([0, 0.6])), F([0, 1])], {}),
    ]
    return forms[rng.integers(len(forms))]


def unpooled(rng):
    attributes, length = window(rng, dilates=False), int(rng.integers(1, 6))
    attributes = {name: attributes[name] for name in ("kernel_shape", "strides")}
    return "MaxUnpool", [np.zeros((1, 1, length), I)], attributes | {"x": np.ones((1, 1, length), F)}


def in_onnxruntime(model, feeds):
    """The results with every length left free, so that nothing is inferred; None if the node is refused."""
    free = onnx.ModelProto()
    free.CopyFrom(model)
    free.graph.input[0].type.tensor_type.ClearField("shape")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(free.SerializeToString(), options).run(None, feeds)
    except Exception:
        return None


def cases(family, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        op, operands, attributes = family(rng)
        x = attributes.pop("x", np.ones((1, 1, rng.integers(1, 13)), F))
        model, feeds = one_node(op, x, *operands, domain="", **attributes)
        if op == "Range":
            model.graph.initializer.append(onnx.numpy_helper.from_array(x, "x"))
        if (results := in_onnxruntime(model, feeds)) is not None and all(y.size for y in results):
            yield f"{op} {x.shape or x} {operands} {attributes}", model, results


FAMILIES = [pool, convolution, transposed_convolution, resize, sliced, counted, rearranged, unpooled]


@pytest.mark.parametrize("family", FAMILIES)
def test_inferred_shapes_are_onnxruntimes(family):
    found = list(cases(family, 250))
    assert len(found) > 50
    for description, model, results in found:
        assert [dims(y) for y in Network.of(model).outputs] == [y.shape for y in results], description


DISPUTED = [
    ("MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x)", {}),
    ('MaxPool <kernel_shape = [2, 2], dilations = [2, 2], auto_pad = "SAME_UPPER"> (x)', {}),
    ("Resize(x, , k)", {"k": [1, 1, 1.4, 1.4]}),
    (
        'ConvTranspose <strides = [2, 2], output_padding = [1, 1], auto_pad = "SAME_UPPER"> (x, k)',
        {"k": np.ones((1, 1, 3, 3), F)},
    ),
    ("Slice(x, a, b, a, a)", {"a": I([-1]), "b": I([2**63 - 1])}),
]


@pytest.mark.parametrize(("node", "weights"), DISPUTED)
def test_values_that_rest_on_a_disputed_shape(node, weights):
    x = np.random.default_rng(0).integers(-9, 9, (16, 1, 1, 5, 5)).astype(F)
    alone = graph(f"(float[1,1,5,5] x) => (y) {{ y = {node} }}", **weights)
    wanted = np.concatenate([in_onnxruntime(alone, {"x": one})[0] for one in x])
    flat, shape = wanted.reshape(16, -1), (1, *wanted.shape[1:])

    def model(outputs, rest):
        text = f"(float[1,1,5,5] x) => ({outputs}) {{ p = {node} f = Flatten(p) {rest} }}"
        return graph(text, w=np.ones((flat.shape[1], 2), F), t=[[0]], **weights)

    assert_same(run(model("f", ""), x=x)[0], flat)
    product = model("y", "m = q.MultiThreshold(f, t) y = MatMul(m, w)")
    sums = (flat >= 0).sum(axis=1, dtype=F)[:, None].repeat(2, axis=1)
    measured = model("s, n, p", "s = Shape(p) n = Size(p)")
    for form in (lambda model: model, mtop.transform):
        assert_same(run(form(product), x=x)[0], sums)
        assert [y.tolist() for y in run(form(measured), x=x[0])[:2]] == [list(shape), flat.shape[1]]
    written = mtop.transform(measured).graph.output[2]
    assert tuple(n.dim_value for n in written.type.tensor_type.shape.dim) == shape
    assert mtop.verify(product, mtop.transform(product), samples=4).ok


@pytest.mark.parametrize("length", [9, 16])
def test_a_wrong_inference_is_an_error_and_no_result(monkeypatch, length):
    def wrong(node, opset):
        if node.op_type == "MaxPool":
            node.outputs[0].shape = type(node.outputs[0].shape)([1, 1, length])

    monkeypatch.setattr("mtop.graph.shapes.settle", wrong)
    model = graph("(float[1,1,12] x) => (y) { p = MaxPool <kernel_shape = [1]> (x) y = Flatten(p) }")
    with pytest.raises(mtop.MtopError, match="Reshape"):
        mtop.Session(model, threads=1).run(None, {"x": np.ones((48, 1, 12), F)})


def test_missing_rows_are_an_error(monkeypatch):
    monkeypatch.setattr("mtop.runtime.program.Program._run_stack", lambda self, stacks: [stacks[0][1:]])
    with pytest.raises(mtop.MtopError, match="'y' has 4 results for 5 samples"):
        mtop.Session(graph("(float[1,2] x) => (y) { y = Neg(x) }"), threads=1).run(None, {"x": np.ones((5, 2), F)})


def test_no_pass_takes_a_window_of_padding_for_an_input():
    empty = 0
    for length, dilation, pads, ceil in itertools.product((1, 2, 4), (1, 3), ([0, 0], [1, 1], [0, 1]), (0, 1)):
        pooling = (
            f"MaxPool <kernel_shape = [2], strides = [2], dilations = [{dilation}], pads = {pads}, ceil_mode = {ceil}>"
        )
        x = np.arange(length, dtype=F).reshape(1, 1, -1)
        head = f"(float[1,1,{length}] x) => (y)"
        pooled = in_onnxruntime(graph(f"{head} {{ y = {pooling} (x) }}"), {"x": x})
        if pooled is None or not pooled[0].size:
            continue
        missed = bool((pooled[0] < 0).any())
        empty += missed
        absorbing = graph(f"{head} {{ r = Relu(x) p = {pooling} (r) y = q.MultiThreshold(p, t) }}", t=[[-1, 1]])
        assert ("Relu" in [node.op_type for node in mtop.transform(absorbing).graph.node]) == missed
        zeros = graph(f"{head} {{ m = q.MultiThreshold(x, t) z = Sub(m, m) p = {pooling} (z) y = Add(p, p) }}", t=[[0]])
        for model in (absorbing, zeros):
            assert_same(run(mtop.transform(model), x=x)[0], run(model, x=x)[0])
    assert empty
