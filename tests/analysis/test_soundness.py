"""What the analysis claims of each tensor holds in onnxruntime, on random and on extreme inputs."""

import numpy as np
import pytest

from mtop.analysis.layers import Form, whole_graph
from mtop.analysis.terms import Cut, Layer, evaluate, is_cut, upstream
from mtop.graph.values import name_of
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from tests.helpers import graph, run
from tests.random_graphs import RandomGraph
from tests.random_networks import RandomNetwork


def inputs(shape, seed, count=48):
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 1.5, (count, *shape))
    x[: count // 3] = np.sign(x[: count // 3]) * 1e4
    x[0], x[1], x[2] = 1e30, -1e30, 0
    return x.astype(np.float32)


def run_all(network, x):
    values = [value for node in network.model.graph for value in node.outputs if value.const_value is None]
    found = Program(network, ["x"], [name_of(value) for value in values]).run_stack([x])
    return {network.inputs[0]: x, **dict(zip(values, found, strict=True))}


def assert_described(held, data):
    assert held.nan or not np.isnan(data).any()
    with np.errstate(all="ignore"):
        data = data.astype(np.float64)
        n = np.where(held.scale == 0, held.low.clip(-1, 1), (data - held.bias) / held.scale)
        n = np.clip(np.rint(n) if held.whole else n, held.low, held.high)
        ideal = np.where(held.scale == 0, 0, held.scale * n) + held.bias
        slack = 0 if held.whole else 1e-15 * (np.abs(data) + np.abs(held.bias))
        assert not (np.abs(ideal - data) > held.error + slack).any()
        assert not held.exact or not ((data % held.grains != 0) & np.isfinite(data)).any()


def assert_sound(model, x):
    network = Network.of(model)
    terms, found = whole_graph(network.model), run_all(network, x)
    for value, data in found.items():
        assert_described(terms.facts[value], data)
    return network, terms, found


@pytest.mark.parametrize("seed", range(120))
def test_networks_hold_their_scaled_integers(seed):
    built = RandomNetwork(seed, spelling=seed % 3)
    assert_sound(built.model, inputs(built.shape, seed))


@pytest.mark.parametrize("seed", range(150))
def test_arithmetic_holds_its_scaled_integers(seed):
    graph = RandomGraph(seed)
    assert_sound(graph.model, np.concatenate([graph.x, inputs(graph.x.shape[1:], seed, 9)]))


@pytest.mark.parametrize("form", Form)
@pytest.mark.parametrize("seed", range(60))
def test_terms_compute_their_tensors(seed, form):
    built = RandomNetwork(seed, spelling=seed % 3)
    network = Network.of(built.model)
    terms = whole_graph(network.model, form=form)
    found = run_all(network, np.random.default_rng(seed).normal(0, 1.5, (12, *built.shape)).astype(np.float32))

    def numbers(term):
        n = (found[term.value] - term.held.bias) / term.held.scale
        n = np.rint(n) if term.held.whole else n
        return n * (term.rows >= 0) if isinstance(term, Layer) else n

    def computed(term):
        return evaluate(term, lambda earlier: numbers(earlier) if is_cut(earlier) else None)

    ends = [terms[value] for value in network.outputs]
    for end in ends:
        np.testing.assert_allclose(computed(end), numbers(end), atol=1e-4)
    cuts = [term for term in upstream(ends) if isinstance(term, Cut) and term.operands]
    for layer in cuts if form is not Form.UNFUSED else ():  # a bend on its own need not have levels
        here = np.broadcast_to(layer.rows, layer.shape).ravel() >= 0
        rows = np.broadcast_to(layer.rows, layer.shape).ravel()[here]
        roots, wanted = (array.reshape(12, -1).T[here] for array in (computed(layer.root), numbers(layer)))
        levels, doubt = layer.curve.at(rows, roots), layer.curve.doubt(rows, roots, 1e-5 * np.abs(roots).max())
        assert (levels == layer.curve.stairs.at(rows, roots)).mean() >= (1 if layer.curve.whole else 0.999)
        assert (levels == wanted).mean() >= (1 if layer.curve.exact else 0.99)
        assert ((doubt.low <= wanted) & (wanted <= doubt.high)).all()


def test_most_sums_are_whole_and_some_exact():
    held = []
    for seed in range(30):
        network = Network.of(RandomNetwork(seed).model)
        facts = whole_graph(network.model).facts
        held += [facts[node.outputs[0]] for node in network.model.graph if node.op_type in ("Conv", "Gemm")]
    assert np.mean([x.whole for x in held]) > 0.7
    assert 0.15 < np.mean([x.exact for x in held]) < 0.6


def test_channels_that_a_move_spreads_over_an_image_keep_their_few_rows():
    model = graph(
        """(float[1,8,6,6] x) => (float[1,2,12,12] y) {
            scaled = Mul(x, gains)
            moved = DepthToSpace<blocksize=2>(scaled)
            shifted = Add(moved, offsets)
            y = Round(shifted)
        }""",
        gains=np.arange(1, 9, dtype=np.float32).reshape(8, 1, 1),
        offsets=[[[0.25]], [[0.5]]],
    )
    network, x = Network.of(model), inputs((8, 6, 6), 0)[-1:]
    layer = whole_graph(network.model)[network.outputs[0]]
    rows, roots = (
        np.broadcast_to(layer.rows, layer.shape).ravel(),
        evaluate(layer.root, lambda t: None if t.operands else x),
    )
    assert len(layer.curve.rows) == 8
    np.testing.assert_array_equal(layer.curve.at(rows, roots.reshape(-1, 1)).ravel(), run(model, x=x)[0].ravel())


def test_a_quotient_that_is_no_number_at_one_point_is_tabulated_there():
    model = graph(
        """(float[7] x) => (float[7] y) {
            whole = q.Quant(x, one, zero, bits)
            copy = Identity(whole)
            ratio = Div(whole, copy)
            y = q.BipolarQuant(ratio, one)
        }""",
        one=1,
        zero=0,
        bits=8,
    )
    network, x = Network.of(model), np.float32([-200, -3, -0.6, 0, 0.4, 0.6, 200])
    layer = whole_graph(network.model)[network.outputs[0]]
    levels = layer.curve.stairs.at(layer.curve.rows, x[None])[0]
    np.testing.assert_array_equal(2 * levels - 1, run(model, x=x)[0])


def test_a_difference_of_thresholds_on_one_tensor_has_the_range_that_it_reaches():
    model = graph(
        """(float[1,2] x) => (float[1,2] y) {
            rises = q.MultiThreshold<out_bias=-1.0>(x, up)
            copy = Identity(x)
            falls = q.MultiThreshold(copy, down)
            y = Sub(rises, falls)
        }""",
        up=[[0, 1, 2, 3], [-2, -1, 2, 2]],
        down=[[-1, 0.5]],
    )
    network, terms, found = assert_sound(model, inputs((1, 2), 0, 400))
    held, data = terms.facts[network.outputs[0]], found[network.outputs[0]]
    np.testing.assert_array_equal(held.ideal, [data.min(axis=0).ravel(), data.max(axis=0).ravel()])
