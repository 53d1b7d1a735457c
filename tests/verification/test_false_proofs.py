"""Pairs that differ in one detail, most of them only at inputs that no sample has. None may be proved."""

import onnx.parser
import pytest

import mtop

# Each has the text that the two graphs share, and what each puts in place of the #.
PAIRS = {
    "far clip": ("l = Constant<value_float=0.0>() h = Constant<value_float=#>() y = Clip(x, l, h)", "1e6", "2e6"),
    "very far clip": (
        "l = Constant<value_float=0.0>() h = Constant<value_float=#>() y = Clip(x, l, h)",
        "1e20",
        "1e30",
    ),
    "far floor": ("c = Constant<value_float=-1e15>() y = #", "Max(x, c)", "Identity(x)"),
    "leak": ("y = LeakyRelu<alpha=#>(x)", "0.01", "0.011"),
    "elu": ("y = Elu<alpha=#>(x)", "1.0", "1.01"),
    "far threshold": ("y = ThresholdedRelu<alpha=#>(x)", "100.0", "100.5"),
    "hard sigmoid": ("y = HardSigmoid<alpha=0.2, beta=#>(x)", "0.5", "0.501"),
    "narrow notch": (
        "c = Constant<value_float=#>() e = Equal(x, c) n = Neg(x) y = Where(e, n, x)",
        "123.25",
        "123.5",
    ),
    "strict comparison": (
        "q = QuantizeLinear(x, one) d = DequantizeLinear(q, one)"
        " c = Constant<value_float=77.0>() e = #(d, c) y = Cast<to=1>(e)",
        "Greater",
        "GreaterOrEqual",
    ),
    "two inputs compared": ("e = #(x, z) y = Cast<to=1>(e)", "Greater", "GreaterOrEqual"),
    "two inputs swapped": ("y = Sub(#)", "x, z", "z, x"),
    "quotient": ("y = Div(#)", "x, z", "z, x"),
    "max of two": ("y = #(x, z)", "Max", "Min"),
    "max of two, shifted": ("c = Constant<value_float=#>() s = Add(z, c) y = Max(x, s)", "-100.0", "-101.0"),
    "reduction": ("y = #<axes=[1]>(x)", "ReduceMax", "ReduceMin"),
    "softmax axis": ("s = Softmax<axis=#>(x) y = Add(s, z)", "1", "2"),
    "temperature": ("c = Constant<value_float=#>() s = Mul(x, c) y = Softmax(s)", "1.0", "1.01"),
    "last index": ("y = ArgMax<axis=1, select_last_index=#>(x)", "0", "1"),
    "least": ("k = Constant<value_ints=[1]>() v, y = TopK<axis=1, largest=#>(x, k)", "1", "0"),
    "ranked axis": ("y = ArgMax<axis=#, keepdims=0>(x)", "2", "3"),
    "epsilon": (
        "g = Constant<value_floats=[1.0,1.0,1.0,1.0]>() y = LayerNormalization<epsilon=#>(x, g)",
        "1e-9",
        "1e-10",
    ),
    "half precision": ("h = Cast<to=#>(x) y = Cast<to=1>(h)", "1", "10"),
    "wrapping cast": ("i = Cast<to=6>(x) n = Cast<to=#>(i) y = Cast<to=1>(n)", "6", "5"),
    "wrapping sum": (
        "q = QuantizeLinear(x, one) i = Cast<to=#>(q) m = Mul(i, i) n = Mul(m, m) y = Cast<to=1>(n)",
        "7",
        "6",
    ),
    "rounding": ("h = Constant<value_float=0.5>() s = Add(x, h) y = #", "Round(x)", "Floor(s)"),
    "padding mode": ("p = Constant<value_ints=[0,0,0,1,0,0,0,0]>() y = Pad<mode=#>(x, p)", '"edge"', '"reflect"'),
    "padding under a pool": (
        "p = Constant<value_ints=[0,0,1,1,0,0,1,1]>() c = Constant<value_float=#>() s = Pad(x, p, c)"
        " y = MaxPool<kernel_shape=[3,3]>(s)",
        "-100.0",
        "-200.0",
    ),
    "pool's own padding": (
        "p = Constant<value_ints=[0,0,1,1,0,0,1,1]>() c = Constant<value_float=-100.0>() s = Pad(x, p, c) y = #",
        "MaxPool<kernel_shape=[3,3]>(s)",
        "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
    ),
    "pool of a falling function": (
        "a = Abs(x) p = MaxPool<kernel_shape=[2,2]>(x) y = #",
        "MaxPool<kernel_shape=[2,2]>(a)",
        "Abs(p)",
    ),
    "square": ("r = Relu(x) s = Mul(r, #) y = Add(s, z)", "r", "z"),
    "domain": ("a = Abs(x) s = Sqrt(#) y = Mul(s, s)", "a", "x"),
    "far branch": (
        "s = ReduceSum<keepdims=0>(x) c = Constant<value_float=1e4>() b = Greater(s, c) y = If(b)"
        " <then_branch = t() => (float[1,2,4,4] u) { u = #(x) },"
        " else_branch = e() => (float[1,2,4,4] v) { v = Abs(x) }>",
        "Neg",
        "Relu",
    ),
    "what a branch reads": (
        "s = ReduceSum<keepdims=0>(x) c = Constant<value_float=1e4>() b = Greater(s, c) w = #(z) y = If(b)"
        " <then_branch = t() => (float[1,2,4,4] u) { u = Neg(w) },"
        " else_branch = e() => (float[1,2,4,4] v) { v = Abs(x) }>",
        "Neg",
        "Relu",
    ),
    "tiny weight on a large term": (
        "c = Constant<value_float=#>() e = Exp(z) s = Mul(e, c) y = Add(x, s)",
        "1e-12",
        "0.0",
    ),
    "tiny weight on a cube": (
        "c = Constant<value_float=#>() q = Mul(x, x) e = Mul(q, x) s = Mul(e, c) y = Add(z, s)",
        "1e-9",
        "2e-9",
    ),
}


def typed(body):
    header = '<ir_version: 8, opset_import: ["" : 17]> g (float[1,2,4,4] x, float[1,2,4,4] z) => (float[] y)'
    model = onnx.parser.parse_model(f"{header} {{ one = Constant<value_float=1.0>() {body} }}")
    model.graph.output[0].ClearField("type")
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize("name", PAIRS)
def test_one_detail_stops_the_proof(name):
    text, *details = PAIRS[name]
    first, second = (typed(text.replace("#", detail)) for detail in details)
    assert mtop.verify(first, first, samples=2).proved
    assert not mtop.verify(first, second, samples=2).proved
    assert not mtop.verify(second, first, samples=2).proved
