"""The layers that `mtop inspect` lists."""

import importlib.util
import itertools
import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from bench import networks
from mtop.analysis.facts import Facts
from mtop.analysis.summary import labelled_inputs, layer_summaries
from mtop.runtime.network import Network
from tests.helpers import attributes, graph, set_label
from tests.ops.finn.test_finn_plus import registered

F = np.float32
W = F([[1, -2], [3, 1], [-4, 1]])
SIGNS = np.sign(W)
HARDWARE = sorted(Path(os.environ.get("MTOP_MODELS") or "unset").glob("*/4_hw.onnx"))


def summaries(model):
    lowered = Network.of(model).model
    return layer_summaries(lowered, Facts(labelled_inputs(lowered)))


def dense(body, label=None, shape="N,3"):
    model = graph(f"(float[{shape}] x) => (y) {{ {body} }}", w=W, signs=SIGNS, s=0.3, zero=0, one=1, two=2, b=[7, 0.1])
    return set_label(model, "x", label) if label else model


def every_sum(levels, weights):
    return np.array(list(itertools.product(levels, repeat=3))) @ weights


@pytest.mark.parametrize(
    ("model", "bits", "sums", "needed"),
    [
        (dense("y = MatMul(x, w)", "UINT2"), 3, every_sum(range(4), W), "INT5"),
        (dense("a = Mul(x, two) y = MatMul(a, w)", "UINT2"), 3, every_sum(range(0, 8, 2), W), "INT6"),
        (dense("a = q.Quant(x, s, one, two) v = Mul(w, s) y = Gemm(a, v, b)"), 3, every_sum(range(-3, 1), W), "INT5"),
        (dense("a = q.BipolarQuant(x, s) y = MatMul(a, signs)"), 1, every_sum((-1, 1), SIGNS), "INT3"),
        (dense("v = Relu(signs) y = q.XnorPopcountMatMul(x, v)", "BINARY"), 1, np.arange(4), "UINT2"),
        (dense("a = Transpose(x) y = MatMul(x, a)", "UINT1"), None, np.arange(4), "UINT2"),
    ],
)
def test_the_sums_are_those_that_can_occur(model, bits, sums, needed):
    (layer,) = summaries(model)
    assert layer[2:-1] == (bits, sums.min(), sums.max(), True, needed, None)


def test_a_real_layer_needs_no_width():
    first, second = summaries(dense("a = MatMul(x, w) b2 = Clip(a, zero, s) v = Exp(w) y = Gemm <transB = 1> (b2, v)"))
    assert first[2:-1] == (3, -np.inf, np.inf, False, None, None)
    assert second[2:-1] == (None, 0, pytest.approx(0.3 * np.exp(W).sum(axis=1).max()), False, None, None)


def test_every_form_of_a_network_has_the_same_sums():
    found = [[layer[2:7] for layer in summaries(networks.small(form))] for form in networks.FORMS]
    assert len(found[0]) == 5
    assert found[1:] == found[:1] * 3


def test_inspect_lists_layers_beside_faults(cli):
    body = """a = finn.MVAU <accDataType = "INT9"> (x, w, t) b = finn.MVAU <noActivation = 1, outputDataType = "INT32">
        (a, v) c = q.Quant <rounding_mode = "SOMEHOW"> (b, s, s, s) y = MatMul(c, v)"""
    text = f"(float[N,3] x, float[1] spare) => (y) {{ {body} }}"
    onnx.save(set_label(graph(text, w=W, t=[[0, 1, 2]], v=W[:2], s=1), "x", "UINT2"), "m.onnx")
    found = cli("inspect", "m.onnx", status=2).stdout
    for wanted in (
        r"MVAU_0 +MVAU +3 +-12 to 12 +5 bits \(INT5\) +9 bits \(INT9\)",
        r"MVAU_1 +MVAU +3 +-6 to 12 +5 bits \(INT5\) +32 bits \(INT32\)",
        "! input 'spare': nothing reads it",
        "! node 'Quant_0'.*SOMEHOW",
    ):
        assert re.search(wanted, found), found
    assert "input 'x'" not in found
    assert "accDataType" not in found


def test_inspect_flags_an_accumulator_that_is_too_narrow(cli):
    text = '(float[N,3] x) => (y) { y = finn.MVAU <accDataType = "INT4"> (x, w, t) }'
    onnx.save(set_label(graph(text, w=W, t=[[0, 1, 2]]), "x", "UINT2"), "m.onnx")
    assert re.search(r"! node 'MVAU_0'.*INT4.*-12 to 12", cli("inspect", "m.onnx").stdout)


@pytest.mark.skipif(
    importlib.util.find_spec("finn") is None and not os.environ.get("MTOP_REQUIRE_FINN"),
    reason="finn-plus is not installed",
)
@pytest.mark.parametrize("path", HARDWARE, ids=lambda path: path.parent.name)
def test_no_accumulator_is_wider_than_finns(path, tmp_path, monkeypatch):
    monkeypatch.setenv("FINN_BUILD_DIR", str(tmp_path))
    registered()
    from finn.custom_op.fpgadataflow import matrixvectoractivation, vectorvectoractivation
    from finn.transformation.fpgadataflow.minimize_accumulator_width import MinimizeAccumulatorWidth
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.util.basic import calculate_matvec_accumulator_range

    theirs = {}

    def spy(weights, datatype):
        found = calculate_matvec_accumulator_range(weights, datatype)
        theirs.setdefault(sys._getframe(1).f_locals["self"].onnx_node.name, []).extend(found)
        return found

    for module in (matrixvectoractivation, vectorvectoractivation):
        monkeypatch.setattr(module, "calculate_matvec_accumulator_range", spy)
    model = ModelWrapper(str(path))
    MinimizeAccumulatorWidth().apply(model)
    ours = {layer.node: layer for layer in summaries(path)}
    assert set(theirs) == {node.name for node in model.graph.node if node.op_type.startswith(("MVAU", "VVAU"))}
    for node in (node for node in model.graph.node if node.name in theirs):
        layer, low, high, stated = ours[node.name], min(theirs[node.name]), max(theirs[node.name]), attributes(node)
        assert layer.whole, layer
        if stated.get("binaryXnorMode") or stated["inputDataType"] == stated["weightDataType"] == "BIPOLAR":
            assert layer.high - layer.low <= high - low, layer  # the hardware counts matches, but FINN sums signs
        else:
            assert low <= layer.low <= layer.high <= high, layer
