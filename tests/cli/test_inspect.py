import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx

import mtop
from tests.helpers import graph, set_label, weight
from tests.transforms.exports import KINDS, samples

F = np.float32
W = np.array([[1, 0, 0, -2], [2, 0, 0, 1], [-1, 0, 0, 3]])
X = np.random.default_rng(0).integers(-8, 8, (20, 3))


def dense(batch=1):
    text = f"""(float[{batch},3] x) => (y) {{ a = q.Quant(x, s, zero, four) g = Gemm(a, w, b)
        y = q.Quant <signed = 0> (g, one, zero, two) }}"""
    return graph(text, s=0.3, zero=0, four=4, one=1, two=2, w=F(W * 0.7), b=[0.1, -5, 9, 0.2])


def inspected(cli, model, x=None):
    onnx.save(model, "m.onnx")
    if x is not None:
        np.save("x.npy", x)
    text = cli("inspect", "m.onnx", "--json", "m.json", *(["-i", "x.npy"] * (x is not None))).output
    return json.loads(Path("m.json").read_text("utf-8")), text


@pytest.mark.parametrize("batch", [1, "N"])
def test_sums_levels_and_stuck_channels(batch, cli):
    found, text = inspected(cli, dense(batch), F(X * 0.3))
    sums = X @ W
    assert found["samples"] == 20
    assert found["layers"][0]["reached"] == [sums.min(), sums.max()]
    assert f"{sums.min()} to {sums.max()}" in text
    levels, last = np.clip(np.rint(sums * 0.21 + [0.1, -5, 9, 0.2]), 0, 3), found["activations"][1]
    assert (last["levels"], last["used"]) == (4, np.unique(levels).tolist())
    assert (last["channels"], last["dead"], last["saturated"]) == (4, [1], [2])
    assert last["at_top"] == (levels == 3).mean()


def test_one_value_says_nothing_of_dead_channels(cli):
    assert inspected(cli, dense(), F(X[:1]))[0]["activations"][1]["dead"] is None


def test_json_without_inputs(cli):
    found, text = inspected(cli, graph("(float[N,3] x) => (y) { y = MatMul(x, w) }", w=F(W)))
    assert found["inputs"] == [{"name": "x", "type": "float", "shape": ["N", 3], "label": None}]
    assert (found["layers"][0]["sums"], found["layers"][0]["reached"]) == ([None, None], None)
    assert "unbounded" in text and "reached" not in text


@pytest.mark.parametrize("kind", ["residual", "encoder and decoder", "zero points"])
def test_against_qonnx(kind, cli):
    model = mtop.transform(KINDS[kind](exact=True), [])
    xs = samples(model, 2)
    found, _ = inspected(cli, model, xs)
    runs = [execute_onnx(ModelWrapper(model), {"x": x}, return_full_exec_context=True) for x in xs]
    nodes = {node.name: node for node in model.graph.node}
    assert len(found["activations"]) > 1
    for row in found["activations"]:
        values = np.concatenate([run[nodes[row["node"]].output[0]] for run in runs])
        assert (len(row["used"]), row["channels"]) == (len(np.unique(values)), values.shape[1])
        assert sorted(row["dead"] + row["saturated"]) == np.flatnonzero(np.ptp(values, axis=(0, 2, 3)) == 0).tolist()
    assert all(row["sums"][0] <= row["reached"][0] < row["reached"][1] <= row["sums"][1] for row in found["layers"])
    conv = nodes[found["layers"][0]["node"]]
    steps = [weight(model, next(n for n in nodes.values() if n.output[0] == x).input[1]) for x in conv.input[:2]]
    bias = runs[0][conv.input[2]].reshape(-1, 1, 1) if conv.input[2:] else 0
    sums = (np.concatenate([run[conv.output[0]] for run in runs]) - bias) / (steps[0] * steps[1]).reshape(-1, 1, 1)
    assert found["layers"][0]["reached"] == [sums.min(), sums.max()]


def test_channels_last_has_the_same_channels(cli):
    export = KINDS["two-bit convolutions"](exact=True)
    first, last = (inspected(cli, m, samples(export, 4))[0] for m in (export, mtop.streamline(export, lower=True)))
    for key in ("channels", "used", "dead", "saturated"):
        assert [row[key] for row in first["activations"]] == [row[key] for row in last["activations"]]


def test_bad_inputs_write_nothing(cli):
    onnx.save(dense(), "m.onnx")
    np.save("x.npy", np.ones((2, 5)))
    assert "x.npy: input 'x'" in cli("inspect", "m.onnx", "-i", "x.npy", "--json", "m.json", status=2).output
    assert not Path("m.json").exists()
    assert "overwrite" in cli("inspect", "m.onnx", "-i", "x.npy", "--json", "x.npy", status=2).output


def test_data_that_belies_the_inputs_label_is_flagged(cli):
    model = set_label(dense(), "x", "INT4")
    assert inspected(cli, model, F(X))[0]["flags"] == []
    assert "input 'x' is labelled INT4, but" in inspected(cli, model, F(X * 0.3))[0]["flags"][0]


def test_a_quantizer_that_no_input_moves_is_flagged(cli):
    """Brevitas exports a QuantReLU of one bit like this."""
    model = graph("(float[1,3] x) => (y) { r = Relu(x) y = q.BipolarQuant(r, one) }", one=1)
    (flag,) = inspected(cli, model)[0]["flags"]
    assert "(BipolarQuant): no input changes its level" in flag
