"""The graph decides what an array means, whatever lengths happen to be equal."""

import numpy as np
import onnx
import pytest

import mtop
from mtop.runtime.network import Network
from mtop.runtime.samples import Samples
from tests.helpers import assert_same, definition, graph, run

F = np.float32


def whole(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-9, 9, shape).astype(F)


SHARED = {
    "vector": ("K", "y = Mul(x, w)", (4,), lambda x, w: x * w),
    "vector, after other ops": ("K", "a = Abs(x) b = Neg(w) y = Mul(a, b)", (4,), lambda x, w: abs(x) * -w),
    "weights": ("K,M", "y = MatMul(x, w)", (4, 2), lambda x, w: x @ w),
    "transposed weights": ("M,K", "t = Transpose(w) y = MatMul(x, t)", (3, 4), lambda x, w: x @ w.T),
    "Gemm's weights": ("M,K", "y = Gemm <transB = 1> (x, w)", (3, 4), lambda x, w: x @ w.T),
    "Einsum's weights": ("K,M", 'y = Einsum <equation = "nk, km -> nm"> (x, w)', (4, 2), lambda x, w: x @ w),
    "an implicit Einsum's": ("K,M", 'y = Einsum <equation = "...k,km"> (x, w)', (4, 2), lambda x, w: x @ w),
    "thresholds": ("C,T", "y = q.MultiThreshold(x, w)", (4, 2), definition),
    "reduced": ("K,4", "m = ReduceMax <axes = [0]> (w) y = Add(x, m)", (3, 4), lambda x, w: x + w.max(0)),
}


@pytest.mark.parametrize("count", [3, 4, 5])
@pytest.mark.parametrize("name", SHARED)
def test_an_input_without_a_batch_axis_is_shared_by_any_number_of_samples(name, count):
    stated, body, shape, wanted = SHARED[name]
    x, w = whole(count, 4), whole(*shape, seed=1)
    assert_same(run(graph(f"(float[{stated}] w, float[1,4] x) => (y) {{ {body} }}"), x=x, w=w)[0], wanted(x, w))


@pytest.mark.parametrize("batch", [3, 4])
def test_weights_with_as_many_rows_as_the_batch(batch):
    x, w = whole(2 * batch, 4), whole(4, 2)
    assert_same(run(graph(f"(float[{batch},4] x, float[4,2] w) => (y) {{ y = MatMul(x, w) }}"), x=x, w=w)[0], x @ w)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_free_batch_axis_beside_a_fixed_one_is_split_or_refused(batch):
    model = graph(f"(float[N,3] x, float[{batch},3] b) => (y) {{ a = Abs(x) y = Add(a, b) }}")
    x, b = whole(6, 3), whole(6, 3, seed=1)
    assert_same(run(model, x=x, b=b)[0], abs(x) + b)
    with pytest.raises(mtop.MtopError, match=f"'x' has . samples, but another has {6 // batch}"):
        run(model, x=x[:4], b=b)


def test_a_vector_of_indices_has_a_batch_axis():
    table, x, ids = whole(7, 3), whole(4, 3), np.int64([6, 0, 2, 2])
    model = graph("(float[1,3] x, int64[N] ids) => (y) { e = Gather(table, ids) y = Add(x, e) }", table=table)
    assert_same(run(model, x=x, ids=ids)[0], x + table[ids])


@pytest.mark.parametrize(("stated", "shape", "rows"), [("K", (70,), 0), ("M,70", (70, 70), 70)])
def test_free_axes_are_split_only_if_they_are_one_axis(stated, shape, rows):
    network = Network.of(graph(f"(float[N,70] x, float[{stated}] w) => (y) {{ y = Mul(x, w) }}"))
    samples = Samples(network.inputs, [whole(70, 70), whole(*shape)], "test")
    assert samples.free_rows == rows
    samples.split_free_batch()
    assert samples.count == (rows or 1)


OUTPUTS = {
    "y = Neg(x)": lambda x: -x.reshape(-1, 3),
    "y = ReduceMax <axes = [1], keepdims = 0> (x)": lambda x: x.max(2).ravel(),
    "y = ReduceMax <axes = [0], keepdims = 0> (x)": lambda x: x.max(1),
    "t = Transpose(x) y = Neg(t)": lambda x: -x.transpose(0, 2, 1),
    "t = Transpose(x) u = Neg(t) y = Transpose(u)": lambda x: -x.reshape(-1, 3),
    'y = Einsum <equation = "nk->kn"> (x)': lambda x: x.transpose(0, 2, 1),
    'y = Einsum <equation = "...k->..."> (x)': lambda x: x.sum(2).ravel(),
    "y = Neg(c)": lambda x: -np.ones((len(x), 3), F),
}


@pytest.mark.parametrize("batch", [2, 3])
@pytest.mark.parametrize("body", OUTPUTS)
def test_outputs_are_joined_only_on_their_batch_axis(cli, body, batch):
    x = whole(4, batch, 3)
    onnx.save(graph(f"(float[{batch},3] x) => (y) {{ {body} }}", c=[1, 1, 1]), "m.onnx")
    np.save("x.npy", x)
    cli("run", "m.onnx", "-i", "x.npy", "-o", "y.npz")
    assert_same(np.load("y.npz")["y"], OUTPUTS[body](x))
    assert_same(run("m.onnx", x=x)[0], OUTPUTS[body](x))


@pytest.mark.parametrize("length", [1, 2])
def test_a_free_length_of_one_is_no_batch_axis(cli, length):
    onnx.save(graph("(float[1,2] x, float[K] w) => (y, z) { y = Mul(x, w) z = Neg(w) }"), "m.onnx")
    np.savez("x.npz", x=whole(3, 2), w=np.ones(length))
    cli("run", "m.onnx", "-i", "x.npz", "-o", "y.npz")
    assert_same(np.load("y.npz")["z"], -np.ones((3, length), F))


@pytest.mark.parametrize(
    ("stated", "given", "result"),
    [
        ("1,1,1,6", (1, 6), (1, 1, 1, 6)),
        ("1,1,1,6", (6,), (1, 1, 1, 6)),
        ("1,1,1,6", (6, 6), (6, 1, 1, 6)),
        ("1,6", (1, 1, 1, 6), (1, 6)),
        ("1,6", (5, 1, 6, 1), (5, 6)),
        ("1,1,2,3", (5, 2, 3, 1), (5, 1, 2, 3)),
        ("1,1", (5,), (5, 1)),
        ("1,1", (), (1, 1)),
        ("2,3", (4, 1, 3), (4, 3)),
        ("2,3", (5, 2, 1, 3), (10, 3)),
        ("N,1,6", (5, 6), (5, 1, 6)),
    ],
)
def test_axes_of_length_one_do_not_matter(cli, stated, given, result):
    model, x = graph(f"(float[{stated}] x) => (y) {{ y = Neg(x) }}"), whole(*given)
    assert_same(run(model, x=x)[0], -x.reshape(result))
    onnx.save(model, "m.onnx")
    np.save("x.npy", x)
    cli("run", "m.onnx", "-i", "x.npy", "-o", "y.npz")
    assert_same(np.load("y.npz")["y"], -x.reshape(result))


def test_verify_takes_inputs_without_their_axes_of_length_one():
    model = graph("(float[1,1,1,6] x) => (y) { y = Neg(x) }")
    report = mtop.verify(model, model, whole(5, 6))
    assert (report.verdict, report.samples) == ("identical", 5)


@pytest.mark.parametrize(
    ("stated", "given"),
    [("1,3,2,2", (3, 1, 2, 2)), ("1,1,2,2", (1, 3, 2, 2)), ("1,1,H,W", (5, 7)), ("2,3", (3, 1, 3)), ("1,2,3", (3, 2))],
)
def test_axes_of_length_one_never_turn_samples_into_channels(stated, given):
    with pytest.raises(mtop.MtopError, match="expected the shape"):
        run(graph(f"(float[{stated}] x) => (y) {{ y = Neg(x) }}"), x=whole(*given))
