"""The 8-bit products fire where they are exact, and nowhere else, and change no bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtop
from bench import networks
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from tests.helpers import assert_same_bits, graph, set_label

F = np.float32
RNG = np.random.default_rng(0)
INTEGER_OPS = ("MatMulIntegerToFloat", "DepthwiseSum")


def check(model, x):
    """Compare every tensor with the graph as written, and count the integer products."""
    network, session = Network.of(model), mtop.Session(model)
    outputs = [value.name for value in network.outputs]
    for names in (outputs, [name for node in model.graph.node for name in node.output]):
        plain = Program(network, ["x"], names)
        for found, wanted in zip(session.run(names, {"x": x}), plain.run({"x": x}), strict=True):
            assert_same_bits(found, wanted)
    fast = Program(network, ["x"], outputs, accelerate=True)
    fast.engine()
    return sum(node.op_type in INTEGER_OPS for node in fast.part.nodes)


@pytest.mark.parametrize(("form", "count"), [("export", 0), ("streamlined", 5), ("lowered", 5), ("hardware", 5)])
def test_whole_networks(form, count):
    assert check(networks.small(form), RNG.standard_normal((1, 3, 10, 10), F)) == count


def test_nan_stays_nan_in_an_export():
    model, x = networks.mlp("export", inputs=20), RNG.standard_normal((3, 20), F)
    assert check(model, x[:1]) == 4
    x[1, 3] = np.nan
    check(model, x[1:2])
    assert np.isnan(mtop.Session(model).run(None, {"x": x})[0]).all(axis=1).tolist() == [False, True, False]


@given(
    st.integers(0, 2**32),
    st.sampled_from([1.0, 2.0, -1.0, 0.25]),
    st.sampled_from([0.0, -1.0, 3.0, -0.5]),
    st.sampled_from([1, 6]),
    st.integers(0, 1),
)
def test_scales_biases_padding_and_groups(seed, scale, bias, groups, pad):
    rng = np.random.default_rng(seed)
    text = f"""(float[1,6,7,5] x) => (y) {{
        m = q.MultiThreshold <out_scale = {scale}, out_bias = {bias}> (x, t)
        a = Sub(k, m)
        c = Conv <group = {groups}, pads = [{pad}, 0, 1, {pad}], strides = [2, 1]> (a, w, b)
        d = Mul(c, k)
        n = q.MultiThreshold(d, t)
        p = MaxPool <kernel_shape = [2, 2], pads = [{pad}, 0, 0, 0]> (n)
        y = Conv(p, v)
    }}"""
    w, b, v = (rng.integers(-8, 8, shape).astype(F) / 2 for shape in ((6, 6 // groups, 3, 2), (6,), (4, 6, 1, 1)))
    model = graph(text, t=rng.standard_normal((6, 3), F), k=rng.choice([-2, 1, 4]).item(), w=w, b=b, v=v)
    assert check(model, rng.standard_normal((1, 6, 7, 5), F)) >= 1


def product(weights, steps=255, scale=1.0):
    text = (
        f"(float[1,{len(weights)}] x) => (y) {{ m = q.MultiThreshold <out_scale = {scale}> (x, t) y = MatMul(m, w) }}"
    )
    return graph(text, t=np.arange(steps, dtype=F)[None], w=weights), np.full((1, len(weights)), 1e4, F)


@pytest.mark.parametrize(
    "arguments",
    [
        (np.full((8, 4), 0.1, F),),  # weights on no grid
        (F([[1, 300]] * 8),),  # wider than 8 bits
        (np.ones((8, 4), F), 256),  # more levels than 8 bits hold
        (np.ones((8, 4), F), 3, 0.1),  # levels on no grid
        (np.full((1001, 4), 127, F),),  # sums past 2^24
    ],
)
def test_does_not_fire(arguments):
    assert check(*product(*arguments)) == 0


def test_labels_prove_nothing():
    model = set_label(graph("(float[1,8] x) => (y) { y = MatMul(x, w) }", w=np.ones((8, 4), F)), "x", "UINT4")
    assert check(model, RNG.standard_normal((1, 8), F)) == 0


@pytest.mark.parametrize(("steps", "dtype"), [(129, np.int8), (130, np.uint8)])
def test_products_that_could_saturate_without_vnni_use_unsigned_weights(steps, dtype):
    model, x = product(np.full((64, 32), 127, F), steps)  # 2 * 129 * 127 = 32766
    assert check(model, x) == 1
    node = Program(Network.of(model), ["x"], ["y"], accelerate=True).part.nodes[-1]
    assert node.inputs[1].dtype.numpy() == dtype
