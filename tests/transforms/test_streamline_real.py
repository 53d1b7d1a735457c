"""Real exports, and FINN's stages of them, from the folder that MTOP_MODELS names."""

import numpy as np
import onnx
import pytest

import mtop
from mtop.transforms.streamline.api import streamlined
from tests.helpers import assert_same, ops
from tests.test_real_models import FOLDER, pytestmark  # noqa: F401
from tests.transforms.exports import F, assert_runs_in_qonnx

EXPORTS = sorted([*FOLDER.glob("*/0_export.onnx"), *FOLDER.glob("*/qcdq/export.onnx")])
IN_FLOAT = {
    "attention": {"Softmax", "Add"},
    "attention_2head": {"Softmax", "Add"},
    "espcn": {"Conv"},
    "floatquant": {"FloatQuant", "Gemm"},
    "jettagging": {"MatMul", "Softmax"},
    "transformer": {"LayerNormalization", "Softmax"},
}


def network_of(path):
    return path.relative_to(FOLDER).parts[0]


# Proofs on large images take seconds, so the two such networks share the forms between them.
ONLY_FORM = {"espcn": False, "espcn_resize": True}
CASES = [
    (path, lower) for path in EXPORTS for lower in (False, True) if ONLY_FORM.get(network_of(path), lower) == lower
]


@pytest.mark.parametrize(("path", "lower"), CASES, ids=lambda item: str(item).removeprefix(f"{FOLDER}/"))
def test_every_export_is_proved(path, lower):
    result, left = streamlined(path, lower=lower)
    assert {node.split()[-1].strip("()") for node, _ in left} == IN_FLOAT.get(network_of(path), set())
    report = mtop.verify(path, result, samples=2)
    assert report.proved and (report.ok or report.first.kind == "frequent"), str(report)


@pytest.mark.parametrize("network", ["attention_2head", "conv1d_pool", "floatquant", "transformer", "yolo"])
def test_stock_qonnx_runs_the_result(network):
    path = FOLDER / network / "0_export.onnx"
    x = np.load(path.with_name("inputs.npz"))["0"][:1]
    assert_runs_in_qonnx(path, mtop.streamline(path, lower=True), x)


def test_jettagging_has_identical_levels():
    """Its sums are exact and often land on ties, which round to even."""
    path = FOLDER / "jettagging/0_export.onnx"
    export, result = onnx.load(path), mtop.streamline(path)
    x = F(np.random.default_rng(0).normal(0, 1, (2000, 16)))
    activations = {node.output[0] for node in export.graph.node if node.op_type == "Relu"}
    quantizers = [node for node in export.graph.node if node.op_type == "Quant" and node.input[0] in activations]
    thresholds = [node for node in result.graph.node if node.op_type == "MultiThreshold"]
    assert len(quantizers) == len(thresholds) == 3
    scales = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in export.graph.initializer}
    wanted, found = (
        mtop.Session(model).run([node.output[0] for node in some], {result.graph.input[0].name: x})
        for model, some in ((export, quantizers), (result, thresholds))
    )
    for quantizer, values, levels in zip(quantizers, wanted, found, strict=True):
        assert_same(levels, values / scales[quantizer.input[1]])


@pytest.mark.parametrize("stage", ["2_streamlined", "4_hw"])
@pytest.mark.parametrize("network", ["cnv_w1a1", "mobilenet_v2", "resnet", "unet"])
def test_later_stages_are_proved(network, stage):
    path = FOLDER / network / f"{stage}.onnx"
    result, left = streamlined(path, lower=True)
    assert not left and "Conv" not in ops(result)
    report = mtop.verify(path, result, samples=2)
    assert report.proved and report.ok, str(report)
