"""finn-plus converts the lowered form to hardware layers. With MTOP_REQUIRE_FINN set, its absence is a failure."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from qonnx.core.datatype import DataType

import mtop
from bench import finn_plus
from tests.helpers import attributes, labels, ops
from tests.ops.finn.test_finn_plus import build_folder, pytestmark  # noqa: F401
from tests.transforms.exports import KINDS, assert_proved, outputs_of, samples

FOLDER = Path(os.environ.get("MTOP_MODELS") or "unset")
PATTERNS = "tfc_* cnv_* kws unsw conv1d_pool mobilenet_w4a4 mobilenet_v2 resnet unet vgg10 yolo"
REAL = [path for pattern in PATTERNS.split() for path in sorted(FOLDER.glob(f"{pattern}/0_export.onnx"))]


def assert_one_partition(model):
    """No node that FINN left lies on a path between two of its layers."""
    behind_layer, behind_gap = set(), set()
    for node in model.graph.node:
        is_layer = "backend" in attributes(node)
        assert not (is_layer and behind_gap.intersection(node.input)), node.name
        if is_layer or behind_layer.intersection(node.input):
            behind_layer.update(node.output)
            behind_gap.update(() if is_layer else node.output)


def assert_converts(export, x):
    hardware = finn_plus.to_hardware(mtop.streamline(export, lower=True))
    assert {node.op_type for node in hardware.graph.node if "backend" not in attributes(node)} <= {
        "Transpose",
        "Flatten",
        "Reshape",
        "Mul",
        "Add",
    }
    assert "MVAU" in ops(hardware)
    for node in hardware.graph.node:
        stated = attributes(node)
        if node.op_type in ("MVAU", "VVAU") and not stated.get("binaryXnorMode"):  # its code generator refuses these
            assert "BINARY" not in (stated["inputDataType"], stated["weightDataType"])
    found = finn_plus.execute(hardware, {hardware.graph.input[0].name: x})
    for output, wanted in zip(hardware.graph.output, outputs_of(export, [x]), strict=True):
        np.testing.assert_allclose(found[output.name], wanted[0], rtol=1e-4, atol=1e-4)
    assert_proved(export, hardware.model, samples=4)
    return hardware


@pytest.mark.parametrize("kind", KINDS)
def test_built_networks_convert(kind):
    export = KINDS[kind](exact=True)
    hardware = assert_converts(export, samples(export)[0])
    assert_one_partition(hardware)


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.parent.name)
def test_real_networks_convert(path):
    export = onnx.load(path)
    shape = mtop.Session(export).get_inputs()[0].shape
    assert_one_partition(assert_converts(export, np.load(path.parent / "inputs.npz")["0"][0].reshape(shape)))


def product_types(model):
    """The widths of what each product reads."""
    known, products = labels(model), [node for node in model.graph.node if node.op_type in ("Conv", "MatMul")]
    return np.array(
        [[DataType[known[name]].bitwidth() for name in (*node.input[:2], *node.output)] for node in products]
    )


@pytest.mark.parametrize("name", ["tfc_w1a1", "tfc_w2a2", "cnv_w1a1", "cnv_w2a2", "kws", "unsw", "vgg10"])
def test_labels_are_no_wider_than_finns(name):
    if not (FOLDER / name).exists():
        pytest.skip("MTOP_MODELS has no such network")
    ours = product_types(mtop.streamline(FOLDER / name / "0_export.onnx"))
    theirs = finn_plus.ModelWrapper(str(FOLDER / name / "2_streamlined.onnx"))
    assert (ours[:, :2] <= product_types(theirs.model)[:, :2]).all()
    assert (ours[:, 2] <= finn_plus.accumulator_bits(theirs)).all()
