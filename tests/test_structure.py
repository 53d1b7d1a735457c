import ast

import numpy as np
import onnx
import pytest

import mtop
from mtop.analysis.layers import whole_graph
from mtop.analysis.terms import Opaque, upstream
from mtop.ops import kinds
from mtop.ops.kinds.elementwise import Function, plain
from mtop.runtime.network import Network
from tests.helpers import ROOT, graph, ops

LAYERS = [
    "cli",
    "finn",
    "testing",
    "verification",
    "transforms",
    "runtime",
    "native",
    "analysis",
    "ops",
    "graph",
    "kernels",
]


def test_public_names():
    wanted = "MtopError Report Session Thresholds execute_onnx multithreshold patch_qonnx prepare register"
    wanted += " streamline transform verify"
    assert mtop.__all__ == wanted.split()
    assert all(callable(getattr(mtop, name)) for name in mtop.__all__)


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "testing"])
def test_imports_point_one_way(layer):
    files = list((ROOT / "mtop" / layer).rglob("*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.split(".")[1] for name in modules if name.startswith("mtop.")} <= set(LAYERS[LAYERS.index(layer) :])
    assert files
    assert layer != "kernels" or not any(name.startswith("onnx") for name in modules)


def names_by_file():
    """The string literals of each source file, but for the names under which it defines ops of other domains."""
    for file in (ROOT / "mtop").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
        calls = [
            node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("Op", "layer")
        ]
        own_names = {part for call in calls for part in ast.walk(call.args[0])}
        literals = {node.value for node in nodes if isinstance(node, ast.Constant) and node not in own_names}
        yield file.relative_to(ROOT / "mtop").as_posix(), literals


def test_few_files_name_a_standard_op():
    files = dict(names_by_file())
    most = {schema.name: 3 for schema in onnx.defs.get_all_schemas() if not schema.domain} | {"transB": 1}
    naming = {name: sorted(file for file, literals in files.items() if name in literals) for name in most}
    assert {name: found for name, found in naming.items() if len(found) > most[name]} == {}
    assert naming["transB"] == ["ops/kinds/products.py"]


def test_one_entry_teaches_an_op(monkeypatch):
    text = """(float[1,2,3] x) => (y) {
        m = q.MultiThreshold(x, t) a = Transpose <perm = [0, 2, 1]> (m) s = Asinh(a)
        b = Transpose <perm = [0, 2, 1]> (s) r = q.Quant(b, half, zero, four) y = MatMul(r, w) }"""
    model = graph(text, t=[[0, 1, 2]], half=0.5, zero=0, four=4, w=np.ones((3, 1), np.float32))

    def known():
        network = Network.of(model)
        terms = whole_graph(network.model)
        opaque = any(isinstance(term, Opaque) for term in upstream([terms[network.outputs[0]]]))
        transposes = ops(mtop.transform(model, ["move-transposes"])).count("Transpose")
        return terms.facts[network.outputs[0]].span, opaque, transposes

    assert known() == ((-12, 10.5), True, 2)
    monkeypatch.setitem(kinds.STANDARD, "Asinh", plain(Function("asinh", np.arcsinh, as_numpy=False)))
    assert known() == ((0, 3 * np.rint(2 * np.arcsinh(3)) / 2), False, 0)
