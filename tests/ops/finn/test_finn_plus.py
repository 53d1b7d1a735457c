"""FINN's layers against finn-plus's own execution. With MTOP_REQUIRE_FINN set, its absence is a failure."""

import importlib
import importlib.util
import os

import numpy as np
import pytest
from onnx import numpy_helper
from qonnx.custom_op.registry import getCustomOp

import mtop
from tests.helpers import QONNX, assert_same, one_node, run
from tests.ops.finn.cases import CASES, FINN, F, X
from tests.ops.finn.test_hardware import behind, generator

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("finn") is None and not os.environ.get("MTOP_REQUIRE_FINN"),
    reason="finn-plus is not installed",
)
DOMAINS = (FINN, f"{FINN}.hls", f"{FINN}.rtl")
REFUSED = {"NodeContainer": "switches between networks", "RemoveDataPath": "discards its data"}
WITHOUT_PYTHON_EXECUTION = {"IODMA", "CheckSum"}


@pytest.fixture(autouse=True)
def build_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FINN_BUILD_DIR", str(tmp_path))


def registered():
    modules = {domain: importlib.import_module(domain) for domain in DOMAINS}  # all first: they add to each other
    return [(domain, op) for domain, module in modules.items() for op in module.custom_op]


def base_name(op):
    return op.removesuffix("_hls").removesuffix("_rtl")


def execute(model, feeds, **shapes):
    """Run each node in finn-plus. It reads the shapes of outputs from the context."""
    context = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    context |= feeds | {name: np.zeros(shape, F) for name, shape in shapes.items()}
    for node in model.graph.node:
        getCustomOp(node).execute_node(context, model.graph)
    return [np.asarray(context[output.name]) for output in model.graph.output]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.finn])
def test_finn_computes_the_same(name):
    case = CASES[name]
    model, feeds = case.model(case.forms[0])
    node = model.graph.node[0]
    node.domain = next(domain for domain, op in registered() if op == node.op_type)
    results = execute(model, feeds, **{f"y{k}": wanted.shape for k, wanted in enumerate(case.wanted)})
    case.check(results)
    case._replace(wanted=results, tolerance=min(case.tolerance, 1e-5)).check(run(model, **feeds))


def test_every_layer_of_finns_is_covered():
    compared = {case.op for case in CASES.values() if case.finn}
    layers = [(domain, op) for domain, op in registered() if op != "StreamingDataflowPartition"]  # inlined at load
    assert {base_name(op) for _, op in layers} == compared | WITHOUT_PYTHON_EXECUTION | set(REFUSED)
    for domain, op in layers:
        if base_name(op) in REFUSED:
            with pytest.raises(mtop.MtopError, match=REFUSED[base_name(op)]):
                mtop.prepare(one_node(op, X, domain=domain)[0])
        else:
            model, _ = next(case for case in CASES.values() if case.op == base_name(op)).model()
            model.graph.node[0].op_type, model.graph.node[0].domain = op, domain
            mtop.prepare(model)


@pytest.mark.parametrize(("simd", "pe"), [(2, 2), (6, 6), (2, 3), (6, 2), (1, 6)])
def test_a_generator_and_a_vvau_interleave_as_in_finn(simd, pe):
    model = behind(generator(simd), "VVAU", pe)
    (wanted,) = execute(model, {"x": X}, s0=(1, 3, 4, 24))
    assert_same(run(model, x=X)[0], wanted.astype(F))


@pytest.mark.parametrize(("op", "domain"), [("PWPolyF", FINN), ("PWPolyFunction", QONNX)])
@pytest.mark.parametrize("func", ["gelu", "silu", "sigmoid", "tanh"])
@pytest.mark.parametrize(("bits", "degree"), [(0, 1), (3, 2), (2, 3)])
def test_polynomials_have_finns_segments_and_coefficients(op, domain, func, bits, degree):
    registered()
    on_edges, between = np.arange(-288, 289) / 32, np.random.default_rng(0).uniform(-9, 9, 2000)
    model, feeds = one_node(op, F([[*on_edges, *between]]), domain=domain, func=func, K=bits, degree=degree)
    np.testing.assert_allclose(run(model, **feeds)[0], execute(model, feeds)[0], rtol=1e-6, atol=1e-6)
