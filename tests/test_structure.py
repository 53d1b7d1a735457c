import ast

import pytest

import mtop
from tests.helpers import ROOT

LAYERS = ["cli", "testing", "verification", "transforms", "runtime", "native", "analysis", "ops", "graph", "kernels"]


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
