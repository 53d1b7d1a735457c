"""Layers are fused where that is exact, and nowhere else, and change no bit."""

import collections
import functools

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mtop
from bench import networks
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from tests.helpers import assert_same_bits, graph, set_label
from tests.random_networks import RandomNetwork

F = np.float32


def normal(*shape, spread=1):
    return F(spread) * np.random.default_rng(shape).standard_normal(shape, F)


def whole(*shape, most=3):
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype(F)


def check(model, x, inner=True):
    """Compare the outputs, and all tensors, with the graph as written. Returns the ops that give the outputs."""
    network = Network.of(model)
    outputs = [value.name for value in network.outputs]
    for names in [[name for node in model.graph.node for name in node.output]] * inner + [outputs]:
        fast = Program(network, ["x"], names, accelerate=True)
        wanted = Program(network, ["x"], names).run({"x": x})
        for found, array in zip(fast.engine().run({"x": x}), wanted, strict=True):  # the engine does not fall back
            assert_same_bits(found, array)
    return collections.Counter(node.op_type.partition("_")[0] for node in fast.part.nodes)


RESNET = functools.partial(networks.resnet, size=40, width=5, scale=0.5)


@pytest.mark.parametrize("form", networks.FORMS)
@pytest.mark.parametrize(("build", "layers"), [(networks.small, 5), (RESNET, 21)])
def test_whole_networks(build, layers, form):
    """Each product is one layer, with its thresholds, shortcut and pool, and nothing else is left in between."""
    model = build(form)
    ops = check(model, normal(*(n.dim_value for n in model.graph.input[0].type.tensor_type.shape.dim), spread=2))
    if form == "export" and build is networks.small:  # its scales are no powers of two
        assert (ops["Layer"], ops["Conv"]) == (0, 3)
    else:
        assert ops - collections.Counter(["MultiThreshold", "Quantize", "Transpose", "Reshape", "Mul", "Add"]) == {
            "Layer": layers
        }


@pytest.mark.parametrize("form", ["export", "streamlined", "hardware"])
def test_eight_bits(form):
    assert check(RESNET(form, bits=8), normal(1, 3, 40, 40, spread=2), inner=False)["Layer"] == 21


def test_threads_and_stacks_change_nothing():
    model, x = networks.resnet("streamlined", size=96, width=24), normal(20, 3, 96, 96, spread=2)
    plain = Program(Network.of(model), ["x"], [model.graph.output[0].name])
    wanted = np.concatenate([plain.run({"x": sample[None]})[0] for sample in x])
    for threads in (1, 3):
        session = mtop.Session(model, threads=threads)
        assert_same_bits(session.run(None, {"x": x})[0], wanted)
        assert_same_bits(session.run(None, {"x": x[:1]})[0], wanted[:1])


@pytest.mark.parametrize("seed", range(60))
def test_random_networks(seed):
    network = RandomNetwork(seed, spelling=seed % 3, exact=True)
    assert check(network.model, normal(*network.shape, spread=1 + seed % 2))["Layer"]


def test_nan_stays_nan_in_an_export():
    model, x = networks.mlp("export", inputs=20), normal(3, 20)
    assert check(model, x[:1])["Layer"] == 4
    x[1, 3] = np.nan
    session = mtop.Session(model)
    assert np.isnan(session.run(None, {"x": x})[0]).all(axis=1).tolist() == [False, True, False]
    assert np.isnan(session.run(None, {"x": x[1:2]})[0]).all()


@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.sampled_from([1.0, 2.0, -1.0, 0.25, 3.0]),
    st.sampled_from([0.0, -1.0, 3.0, -0.5]),
    st.sampled_from([1, 2, 3, 6]),
    st.integers(0, 1),
)
def test_scales_biases_padding_and_groups(seed, scale, bias, groups, pad):
    rng = np.random.default_rng(seed)
    text = f"""(float[1,6,7,5] x) => (y) {{
        m = q.MultiThreshold <out_scale = {scale}, out_bias = {bias}> (x, t)
        a = Sub(k, m)
        c = Conv <group = {groups}, pads = [{pad}, 0, 1, {pad}], strides = [2, 1]> (a, w, b)
        d = Mul(c, k)
        n = q.MultiThreshold <out_scale = {scale}, out_bias = {bias}> (d, u)
        p = MaxPool <kernel_shape = [2, 2], pads = [{pad}, 0, 0, 0]> (n)
        y = Conv <pads = [0, {pad}, 0, 0]> (p, v)
    }}"""
    w, b, v = (rng.integers(-8, 8, shape).astype(F) / 2 for shape in ((6, 6 // groups, 3, 2), (6,), (4, 6, 1, 1)))
    t, u = rng.standard_normal((6, 3), F), F(rng.integers(-99, 99, (6, 3)) / 4)
    model = graph(text, t=t, u=u, k=rng.choice([-2, 1, 4]).item(), w=w, b=b, v=v)
    assert not check(model, rng.standard_normal((1, 6, 7, 5), F))["Conv"]


@pytest.mark.parametrize("length", [40, "n"])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_sequences(groups, length):
    text = f"""(float[1,6,{length}] x) => (y) {{
        m = q.MultiThreshold <axis = 1, out_bias = -1.0> (x, t)
        c = Conv <group = {groups}, pads = [3, 1], dilations = [2]> (m, w) s = Add(c, m)
        n = q.MultiThreshold <axis = 1> (s, t) p = MaxPool <kernel_shape = [3], strides = [2], pads = [1, 0]> (n)
        y = Conv <strides = [3]> (p, v)
    }}"""
    model = graph(text, t=normal(6, 3), w=whole(6, 6 // groups, 3), v=whole(4, 6, 2))
    ops = check(model, normal(1, 6, 40))
    assert (ops["Layer"], ops["Conv"], ops["MaxPool"], ops["Add"]) == (2, 0, 0, 0)
    stacked = normal(20, 6, 40)
    alone = [Program(Network.of(model), ["x"], ["y"]).run({"x": x[None]})[0] for x in stacked]
    assert_same_bits(mtop.Session(model).run(None, {"x": stacked})[0], np.concatenate(alone))


# Each follows `m`, the levels of x, and `c`, their convolution; and ends in `n`, which is convolved again.
# With each, how many layers it all takes.
BETWEEN = {
    "shortcut to sums": (2, "s = Sub(m, c) n = q.MultiThreshold(s, t)"),
    "shortcut to levels": (2, "a = q.MultiThreshold(c, t) b = Mul(a, signs) s = Add(b, m) n = q.MultiThreshold(s, t)"),
    "shortcut before a fall": (2, "s = Add(c, m) f = Mul(s, signs) n = q.MultiThreshold(f, t)"),
    "shortcut alone": (2, "a = q.MultiThreshold(c, t) n = Add(a, m)"),
    "shortcut to a fork": (4, "a = q.MultiThreshold(c, t) s = Add(a, m) n = Sub(s, a)"),
    "two shortcuts": (2, "s = Add(c, m) r = Add(s, m) n = q.MultiThreshold(r, t)"),
    "a shortcut that broadcasts": (2, "g = GlobalMaxPool(m) s = Add(c, g) n = q.MultiThreshold(s, t)"),
    "pool before thresholds": (2, "p = MaxPool <kernel_shape = [2, 3]> (c) n = q.MultiThreshold(p, t)"),
    "pool before a fall": (2, "p = MaxPool <kernel_shape = [2, 2]> (c) f = Mul(p, signs) n = q.MultiThreshold(f, t)"),
    "pool after a fall": (2, "f = Mul(c, signs) a = q.MultiThreshold(f, t) n = MaxPool <kernel_shape = [2, 2]> (a)"),
    "pool that overhangs": (
        2,
        "a = q.MultiThreshold(c, t) n = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (a)",
    ),
    "two pools": (
        3,
        "a = q.MultiThreshold(c, t) p = MaxPool <kernel_shape = [2, 2]> (a) n = MaxPool <kernel_shape = [1, 2]> (p)",
    ),
    "many uneven thresholds": (3, "a = q.MultiThreshold(c, uneven) n = MaxPool <kernel_shape = [2, 2]> (a)"),
    "odd thresholds": (2, "n = q.MultiThreshold(c, odd)"),
    "thresholds twice": (2, "a = q.MultiThreshold(c, t) f = Mul(a, signs) n = q.MultiThreshold(f, t)"),
    "rounded arithmetic": (2, "a = Mul(c, real) b = Add(a, real) r = Relu(b) n = q.Quant(r, half, zero, four)"),
    "normalization": (2, "a = BatchNormalization(c, gamma, gamma, gamma, variance) n = q.Quant(a, half, zero, four)"),
    "a curve that turns": (2, "a = Abs(c) n = q.MultiThreshold(a, t)"),
    "a factor for each pixel": (2, "a = Mul(c, pixels) n = q.MultiThreshold(a, t)"),
    "bipolar": (2, "a = Mul(c, signs) n = q.BipolarQuant(a, half)"),
    "concat": (2, "a = q.MultiThreshold <out_scale = 2.0, out_bias = -3.0> (c, t) n = Concat <axis = 2> (a, m)"),
    "upsampling": (2, 'a = q.MultiThreshold(c, t) n = Resize <mode = "nearest"> (a, , double)'),
    "channels reversed": (2, "a = q.MultiThreshold(c, t) n = Gather <axis = 1> (a, backwards)"),
    "pixels transposed": (2, "a = q.MultiThreshold(c, t) n = Transpose <perm = [0, 1, 3, 2]> (a)"),
}


def between(text, shape="1,4,7,6"):
    text = f"""(float[{shape}] x) => (y) {{
        m = q.MultiThreshold <out_bias = -2.0> (x, first)
        c = Conv <pads = [1, 1, 1, 1]> (m, w)
        {text}
        y = Conv <pads = [1, 1, 0, 1]> (n, w)
    }}"""
    tables = {"first": normal(1, 7), "t": whole(4, 7, most=25) / 2, "uneven": normal(4, 99, spread=3) ** 3}
    tables["odd"] = F([[np.nan, 3, -np.inf], [1e-30, -1e-30, np.inf], [3e38, -3e38, 0], [2, 2, -0.5]])
    factors = {"signs": F([1, -1, 2, -2]), "real": F([0.1, -0.07, 0, 0.3])}
    others = {"half": 0.5, "zero": 0, "four": 4, "double": [1, 1, 2, 2], "backwards": np.arange(4)[::-1].copy()}
    others |= {"gamma": factors["real"], "variance": [4] * 4}
    columns = {name: factor.reshape(4, 1, 1) for name, factor in factors.items()}
    return graph(text, w=whole(4, 4, 3, 3), pixels=whole(7, 6), **tables, **columns, **others)


@pytest.mark.parametrize("name", BETWEEN)
def test_between_two_products(name):
    layers, text = BETWEEN[name]
    ops = check(between(text), normal(1, 4, 7, 6))
    assert (ops["Conv"], ops["Layer"]) == (0, layers)


@pytest.mark.parametrize(
    ("pads", "absorbed"),
    [([0, 0, 1, 0, 0, 0, 2, 1], True), ([0, 0, 1, -1, 0, 0, 0, 1], False), ([0, 1, 1, 0, 0, -1, 0, 0], False)],
)
def test_a_border_becomes_padding(pads, absorbed):
    text = "(float[1,4,5,6] x) => (y) { m = q.MultiThreshold(x, t) p = Pad(m, pads, fill) y = Conv(p, w) }"
    ops = check(graph(text, t=normal(4, 3), pads=np.int64(pads), fill=-0.5, w=whole(4, 4, 3, 3)), normal(1, 4, 5, 6))
    assert (ops["Layer"], ops["Pad"]) == (1, not absorbed)


def test_free_lengths():
    model = between(BETWEEN["shortcut to levels"][1], "n,4,h,w")
    for shape in ((1, 4, 3, 3), (3, 4, 2, 9)):
        assert check(model, normal(*shape))["Layer"] == 2


def product(weights, steps=255, scale=1.0, tail="y = Identity(s)", **tables):
    text = f"""(float[1,{len(weights)}] x) => (y) {{
        m = q.MultiThreshold <out_scale = {scale}> (x, t) s = MatMul(m, w) {tail}
    }}"""
    return graph(text, t=np.arange(steps, dtype=F)[None], w=weights, **tables), np.full((1, len(weights)), 1e4, F)


@pytest.mark.parametrize(
    "arguments",
    [
        (np.full((8, 4), 0.1, F),),  # weights on no grid
        (F([[1, 1], [1, 40_000]]), 3),  # wider than 16 bits
        (np.ones((8, 4), F), 256),  # more levels than 8 bits hold
        (np.ones((8, 4), F), 3, 0.1),  # levels on no grid
        (np.full((40_000, 4), 127, F),),  # sums past 32 bits
    ],
)
def test_does_not_fire(arguments):
    assert not check(*product(*arguments))["Layer"]


def test_weights_of_more_than_eight_bits():
    assert check(*product(whole(8, 4, most=3000)))["Layer"] == 1


def test_labels_prove_nothing():
    model = set_label(graph("(float[1,8] x) => (y) { y = MatMul(x, w) }", w=np.ones((8, 4), F)), "x", "UINT4")
    assert not check(model, normal(1, 8))["Layer"]


@pytest.mark.parametrize("steps", [3, 40])
def test_sums_past_2_to_the_24_are_exact(steps):
    """Float32 holds only every fourth number here, and the thresholds still tell each sum from its neighbours."""
    weights = np.random.default_rng(0).integers(100, 128, (2000, 8))
    weights[0] = 1
    x = np.full((4, 2000), 1e4, F)
    x[:, 0] = np.arange(4)
    sums = np.minimum(x + 1, 255).astype(np.int64) @ weights
    table = F(sums[2, :, None] + 4 * (np.arange(steps) - 1) ** 3)
    model = product(F(weights), tail="y = q.MultiThreshold(s, u)", u=table)[0]
    found = mtop.Session(model).run(["s", "y"], {"x": x})
    assert_same_bits(found[0], F(sums))
    assert_same_bits(found[1], F((sums[..., None] >= np.int64(table)).sum(-1)))
    assert (found[1] != (found[0][..., None] >= table).sum(-1)).any()


def change_attribute(name, value):
    def change(model, node):
        next(a for a in node.attribute if a.name == name).CopyFrom(onnx.helper.make_attribute(name, value))

    return change


def change_input(index, data):
    def change(model, node):
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, "changed"))
        node.input[index] = "changed"

    return change


@pytest.mark.parametrize(
    "change",
    [
        change_attribute("kernel", [3, 4]),
        change_attribute("strides", [0, 1]),
        change_attribute("pads", [1, 1, 2, 1]),
        change_attribute("depthwise", 1),
        change_attribute("top", 256),
        change_attribute("pool_pads", [2, 0, 0, 0]),
        change_attribute("pool_kernel", [9, 9]),
        change_input(0, np.zeros((1, 7, 6, 4), F)),
        change_input(1, np.zeros((2, 7, 6, 4), np.uint8)),
        change_input(2, np.zeros((4, 3, 3, 5), np.int8)),
        change_input(3, np.zeros((3, 7), np.int32)),
        change_input(3, np.zeros((4, 7), F)),
        change_input(5, np.zeros((1, 4), np.int32)),
    ],
)
def test_a_file_cannot_state_a_layer_that_leaves_its_memory(change):
    model = between("s = Add(c, m) a = q.MultiThreshold(s, t) n = MaxPool <kernel_shape = [2, 2]> (a)")
    stated, feeds = Program(Network.of(model), ["x"], ["y"], accelerate=True).part.proto(), {"x": normal(1, 4, 7, 6)}
    mtop.Session(stated).run(None, feeds)
    change(stated, next(node for node in stated.graph.node if node.op_type == "Layer_uint8"))
    with pytest.raises(mtop.MtopError, match=r"Conv|MaxPool|MultiThreshold"):
        mtop.Session(stated).run(None, feeds)


@pytest.mark.parametrize("pad_value", [-1, 1, 5])
def test_padding_that_is_none_of_the_levels(pad_value):
    text = f"""(float[1,3,3,1] x) => (y) {{ a = q.Quant <signed = 0> (x, one, zero, two)
        p = q.Im2Col <stride = [1, 1], kernel_size = [3, 3], pad_amount = [1, 1, 1, 1], pad_value = {pad_value}> (a)
        y = MatMul(p, w) }}"""
    model, x = graph(text, one=1, zero=0, two=2, w=np.ones((9, 1), F)), np.full((1, 3, 3, 1), 2, F)
    assert check(model, x)["Layer"] == 1
    assert mtop.Session(model).run(None, {"x": x})[0][0, 0, 0, 0] == 4 * 2 + 5 * pad_value
