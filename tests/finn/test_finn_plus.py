"""Builds that go on through finn-plus's own passes. With MTOP_REQUIRE_FINN set, its absence is a failure."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp
from qonnx.transformation.general import GiveReadableTensorNames, GiveUniqueNodeNames

import mtop
from bench import finn_plus
from mtop.finn import step_streamline, step_verify
from tests.finn.builder import Config, build, reports, step_break
from tests.ops.finn.test_finn_plus import build_folder, pytestmark  # noqa: F401
from tests.transforms.exports import KINDS, Export, samples


def step_convert_to_hw(model, cfg):
    return finn_plus.to_hardware(model.model).transform(GiveUniqueNodeNames()).transform(GiveReadableTensorNames())


def step_create_dataflow_partition(model, cfg):
    folder = Path(cfg.output_dir, "intermediate_models")
    module = importlib.import_module("finn.transformation.fpgadataflow.create_dataflow_partition")
    parent = model.transform(module.CreateDataflowPartition(str(folder / "supported_op_partitions")))
    if cfg.save_intermediate_models:
        parent.save(str(folder / "dataflow_parent.onnx"))
    (node,) = parent.get_nodes_by_op_type("StreamingDataflowPartition")
    return ModelWrapper(getCustomOp(node).get_nodeattr("model"))


TO_PARTITION = [step_streamline, step_convert_to_hw, step_create_dataflow_partition]


def test_a_partition_is_checked_inside_its_parent(tmp_path):
    with pytest.raises(mtop.MtopError, match=r"(?s)no longer the same.*Thresholding"):
        build(
            KINDS["residual"](exact=True), Config(str(tmp_path), [*TO_PARTITION, step_verify, step_break, step_verify])
        )
    assert [report["proved"] for report in reports(tmp_path)] == [True, False]


def test_a_partition_without_its_parent_says_what_to_set(tmp_path):
    net = Export(1, 8, exact=True)
    export = net.model(net.op("Softsign", net.dense(net.quant("x"), 8, 4)))
    cfg = Config(str(tmp_path), [*TO_PARTITION, step_verify], save_intermediate_models=False)
    with pytest.raises(mtop.MtopError, match="set save_intermediate_models"):
        build(export, cfg)


def test_a_context_of_the_parent_names_a_tensor_in_the_partition(cli):
    export = KINDS["residual"](exact=True)
    part = build(export, Config("out", TO_PARTITION))
    parent = ModelWrapper("out/intermediate_models/dataflow_parent.onnx")
    (node,) = parent.get_nodes_by_op_type("StreamingDataflowPartition")
    getCustomOp(node).set_nodeattr("return_full_exec_context", 1)
    execute = importlib.import_module("finn.core.onnx_exec").execute_onnx
    run = execute(parent, {parent.graph.input[0].name: samples(export)[0]}, True)
    np.savez("run.npz", **run)
    command = ["verify", "out/intermediate_models/step_create_dataflow_partition.onnx", "--expected", "run.npz"]
    assert "not in the saved run" not in cli(*command).output
    name = next(key for key in run if key.endswith("_" + part.get_nodes_by_op_type("MVAU")[0].output[0]))
    np.savez("run.npz", **run | {name: run[name] + 1})
    assert f"first at   tensor {name}," in cli(*command, status=1).output
