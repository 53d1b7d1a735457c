"""Files as FINN's flow wrote them, from the folder that MTOP_MODELS names. See docs/architecture.md for its layout."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import mtop
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from tests.helpers import assert_same, assert_same_bits, ops

FOLDER = Path(os.environ.get("MTOP_MODELS") or "unset")
FILES = sorted(FOLDER.glob("*/*.onnx"))
MALFORMED = {"conv1d_pool/2_streamlined": "MultiThreshold_1", "conv1d_pool/3_lowered": "MaxPoolNHWC_0"}
pytestmark = pytest.mark.skipif(not os.environ.get("MTOP_MODELS"), reason="MTOP_MODELS is not set")


def name(path):
    return f"{path.parent.name}/{path.stem}"


WELL_FORMED = [path for path in FILES if name(path) not in MALFORMED]


def run(model, path):
    session = mtop.Session(model)
    (info,) = session.get_inputs()
    x = np.load(path.parent / "inputs.npz")["0"].reshape(-1, *info.shape[1:])
    return session.run(None, {info.name: x})[0], info.name, x


def check_outputs(model, folder, stage):
    """All outputs on all samples, against the stage's own expected ones or else the export's."""
    session, inputs = mtop.Session(model), np.load(folder / "inputs.npz")
    feeds = {info.name: inputs[str(k)].reshape(-1, *info.shape[1:]) for k, info in enumerate(session.get_inputs())}
    own = folder / f"{stage}.expected.npz"
    expected, results = np.load(own if own.exists() else folder / "0_export.expected.npz"), session.run(None, feeds)
    assert len(results) == len(expected)
    # Float sums differ between processors, and in a million activations that flips a few levels.
    allowed = 0.002 if folder.name.startswith("espcn") else 0
    network = Network.of(model)
    program = Program(network, list(feeds), [output.name for output in network.outputs])
    first_sample = program.run({key: x[:1] for key, x in feeds.items()})
    for k, (found, alone) in enumerate(zip(results, first_sample, strict=True)):
        wanted = expected[str(k)]
        assert found.shape == wanted.shape
        assert (~(np.abs(found - wanted) <= 1e-5 * np.abs(wanted).max())).mean() <= allowed
        assert_same_bits(found[:1], alone)


@pytest.mark.parametrize("path", WELL_FORMED, ids=name)
def test_expected_outputs(path):
    check_outputs(path, path.parent, path.stem)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/partitioned/parent.onnx")), ids=lambda path: path.parts[-3])
def test_expected_outputs_of_partitioned_models(path):
    check_outputs(path, path.parent.parent, "4_hw")


@pytest.mark.parametrize("file", MALFORMED)
def test_malformed_files_name_the_node(file):
    with pytest.raises(mtop.MtopError, match=f"node '{MALFORMED[file]}'"):
        mtop.Session(FOLDER / f"{file}.onnx")


def test_finns_own_expected_output():
    folder = FOLDER / "finn_build_dataflow"
    report = mtop.verify(folder, inputs=folder / "input.npy", expected=folder / "expected_output.npy")
    assert [step.verdict for step in report.steps] == ["identical"] * 5


@pytest.mark.parametrize("path", [path for path in FILES if path.stem == "0_export"], ids=name)
def test_exports_convert_with_identical_outputs(path):
    result = mtop.transform(path)
    onnx.checker.check_model(result)
    assert not {"Quant", "BipolarQuant"} & set(ops(result))
    for left in (node for node in result.graph.node if node.op_type == "BatchNormalization"):
        readers = {node.op_type for node in result.graph.node if left.output[0] in node.input}
        assert readers & {"LeakyRelu", "HardSwish", "Sigmoid"}  # which only streamlining absorbs
    assert_same(run(result, path)[0], run(path, path)[0])
    assert mtop.verify(path, result, samples=8).verdict == "identical"


@pytest.mark.parametrize("path", [path for path in WELL_FORMED if path.stem != "0_export"], ids=name)
def test_each_stage_against_its_export(path):
    export = path.parent / "0_export.onnx"
    report = mtop.verify(export, path, samples=4 if path.parent.name.startswith("espcn") else None)
    cause = {"jettagging": "tie", "embedding": "frequent"}.get(path.parent.name)
    assert (report.verdict, report.first.kind) == ("different", cause) if cause else report.ok, str(report)
    assert report.proved == (cause != "tie")
    assert not any(report.unpaired.values())


def test_another_network_is_different():
    assert mtop.verify(FOLDER / "tfc_w2a2/0_export.onnx", FOLDER / "tfc_w1a2/2_streamlined.onnx").verdict == "different"
