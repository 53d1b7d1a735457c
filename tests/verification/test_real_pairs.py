"""Pairs with a known verdict and whole FINN builds, from `pairs` and `builds` beside the folder in MTOP_MODELS."""

import json
import os
import shutil
from pathlib import Path

import pytest

import mtop
from mtop.graph.load import parse

SHARED = Path(os.environ.get("MTOP_MODELS") or "unset/models").absolute().parent
PAIRS = sorted(truth.parent for truth in SHARED.glob("pairs/*/truth.json"))
pytestmark = pytest.mark.skipif(not os.environ.get("MTOP_MODELS"), reason="MTOP_MODELS is not set")
ACTIVATIONS = ("Quant", "BipolarQuant", "Trunc", "MultiThreshold", "QuantizeLinear", "Thresholding", "MVAU", "VVAU")


def places(path, name):
    """A node, and the activations and outputs that come next after it."""
    graph = parse(path).graph
    found, reached = set(), set()
    for node in graph.node:
        if node.name == name or reached.intersection(node.input):
            is_activation = node.op_type.startswith(ACTIVATIONS)
            found |= {node.name} if node.name == name or is_activation else set()
            reached |= set(node.output) if node.name == name or not is_activation else set()
    outputs = reached.intersection(output.name for output in graph.output)
    return found | outputs | {f"output {output}" for output in outputs}


@pytest.mark.parametrize("folder", PAIRS, ids=lambda folder: folder.name)
def test_a_pair_gets_its_verdict_place_and_cause(folder):
    truth = json.loads((folder / "truth.json").read_text())
    files = [next(folder.glob(f"{side}.onnx*")) for side in ("original", "transformed")]
    report = mtop.verify(*files)
    if truth["verdict"] == "match":
        assert report.ok and report.proved, str(report)
        return
    assert (report.verdict, report.proved) == ("different", False), str(report)
    first = report.first
    if node := truth.get("node"):
        allowed = places(files[0], node) | places(files[1], node)
        assert allowed & {first.original, first.transformed} or repr(node) in first.cause, str(report)
    if weights := truth.get("weights"):
        assert (first.kind == "weights") == (weights == "differ"), str(report)


def copied(name, tmp_path):
    """A build with all files of one age."""
    folder = shutil.copytree(SHARED / "builds" / name, tmp_path / name)
    for file in folder.rglob("*.onnx"):
        os.utime(file, (1e9, 1e9))
    report = mtop.verify(folder / "export.onnx", folder / "intermediate_models")
    steps = {Path(step.transformed).stem.removeprefix("step_"): step for step in report.steps}
    assert len(steps) == len(list(folder.glob("intermediate_models/step_*.onnx")))
    assert list(steps)[:2] == ["qonnx_to_finn", "tidy_up"]
    assert list(steps).index("convert_to_hw") < list(steps).index("hw_ipgen") < list(steps).index("make_driver")
    return report, steps


def test_every_step_of_a_correct_build_is_proved(tmp_path):
    report, steps = copied("mlp", tmp_path)
    assert report.ok and report.proved, str(report)
    assert {Path(step.original).name for step in steps.values()} == {"export.onnx"}


def test_a_build_that_breaks_at_its_first_step_and_then_changes_its_interface(tmp_path):
    report, steps = copied("gtsrb", tmp_path)
    assert (report.verdict, report.first.kind) == ("different", "tie")
    assert steps.pop("qonnx_to_finn").transformed == report.transformed
    assert all(step.proved and step.verdict in ("identical", "close", "rounding") for step in steps.values())
    assert len(steps["tidy_up"].changes) == 2


def test_a_bare_partition_takes_its_channels_last():
    folder = SHARED / "builds/gtsrb/intermediate_models"
    report = mtop.verify(folder / "step_tidy_up.onnx", folder / "supported_op_partitions/partition_0.onnx")
    assert report.ok and report.proved and "another layout" in str(report), str(report)
