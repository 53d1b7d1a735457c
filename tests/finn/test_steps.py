import types

import numpy as np
import onnx
import pytest
from qonnx.core.datatype import DataType
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx

import mtop
from mtop.finn import Streamline, step_streamline, step_verify
from tests.finn.builder import Config, build, reports, step_break, step_nothing
from tests.helpers import graph, ops
from tests.transforms.exports import KINDS, outputs_of, perceptron, samples


def small(seed=0):
    return perceptron(3, 3, exact=True, seed=seed)


@pytest.mark.parametrize("kind", ["residual", "encoder and decoder", "padded signs"])
def test_a_build_is_streamlined_and_proved(kind, tmp_path):
    export = KINDS[kind](exact=True)
    result = build(export, Config(str(tmp_path), ["mtop.finn.step_streamline", "mtop.finn.step_verify"]))
    assert not {"Quant", "BipolarQuant", "Conv"} & set(ops(result))
    assert [(report["ok"], report["proved"]) for report in reports(tmp_path)] == [(True, True)]
    x = samples(export)[0]
    found = execute_onnx(result, {"global_in": x})["global_out"]
    np.testing.assert_allclose(found, outputs_of(export, [x])[0][0], atol=1e-5)


@pytest.mark.parametrize("before", [[], [step_verify], [step_nothing]])
def test_a_difference_stops_the_build_and_can_be_replayed(before, cli, tmp_path):
    steps = [*before, step_streamline, step_verify, step_break, step_verify, step_nothing]
    with pytest.raises(mtop.MtopError, match=r"(?s)no longer the same.*verify_2\.html.*MultiThreshold_2"):
        build(small(), Config("out", steps))
    assert [report["ok"] for report in reports("out")] == [True, False]
    assert "DIFFERENT" in (tmp_path / "out/mtop/verify_2.html").read_text("utf-8")
    cli("verify", "out/mtop/reference.onnx", "out/mtop/verify_2.onnx", "-i", "out/mtop/verify_2_failing.npz", status=1)


def test_the_first_checkpoint_serves_if_no_step_of_ours_came_before(tmp_path):
    steps, model = [step_nothing, step_break, step_verify], mtop.streamline(small())
    with pytest.raises(mtop.MtopError, match="no longer the same"):
        build(model, Config(str(tmp_path), steps))
    with pytest.raises(mtop.MtopError, match="no earlier model"):  # and the files of the last build do not serve
        build(model, Config(str(tmp_path), steps, save_intermediate_models=False))


def test_a_new_build_forgets_the_last_and_a_resumed_one_does_not(tmp_path):
    cfg = Config(str(tmp_path), [step_streamline, step_nothing, step_verify])
    for seed in (0, 1):
        build(small(seed), cfg)
    assert len(reports(tmp_path)) == 1
    with pytest.raises(mtop.MtopError, match="no longer the same"):
        build(small(1), Config(str(tmp_path), [step_streamline, step_break, step_verify], "step_break"))


def test_preprocessing_may_be_added_and_then_folded(tmp_path):
    def step_preprocess(model, cfg):
        model.graph.node[0].input[0] = "scaled"
        model.graph.node.insert(0, onnx.helper.make_node("Div", ["x", "range"], ["scaled"]))
        model.set_initializer("range", np.float32([256]))
        model.set_tensor_datatype("x", DataType["UINT8"])
        return model

    build(small(), Config(str(tmp_path), [step_verify, step_preprocess, step_verify, step_streamline, step_verify]))
    assert [(report["ok"], bool(report["changes"])) for report in reports(tmp_path)] == [(True, True), (True, False)]


def test_the_transformation_leaves_its_input_and_names_what_stays_in_float():
    weights = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    text = "(float[1,4] x) => (float[1,3] y) { a = q.Quant(x, one, zero, four) y = MatMul(a, w) }"
    model, streamline = ModelWrapper(graph(text, one=1, zero=0, four=4, w=weights)), Streamline()
    assert ops(model.transform(streamline))[0] == "MultiThreshold"
    assert ops(model) == ["Quant", "MatMul"]
    assert ["MatMul" in node for node, _ in streamline.left_in_float] == [True]


@pytest.mark.parametrize("step", [step_streamline, step_verify])
def test_bad_configurations(step, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(mtop.MtopError, match="output_dir"):
        step(ModelWrapper(small()), None)
    with pytest.raises(mtop.MtopError, match="cannot write in"):
        step(ModelWrapper(small()), Config(str(tmp_path / "file"), [step]))


@pytest.mark.parametrize("stated", [{}, {"inject_steps_after": {"step_streamline": [step_verify]}}])
def test_a_build_with_finns_default_steps_is_checked_against_its_first_checkpoint(stated, tmp_path):
    model = ModelWrapper(mtop.streamline(small()))
    (tmp_path / "intermediate_models").mkdir()
    model.save(str(tmp_path / "intermediate_models/step_qonnx_to_finn.onnx"))
    with pytest.raises(mtop.MtopError, match="no longer the same"):
        step_verify(step_break(model, None), types.SimpleNamespace(output_dir=tmp_path, steps=None, **stated))


def test_a_check_of_the_first_step_against_itself_says_so(tmp_path):
    build(mtop.streamline(small()), Config(str(tmp_path), [step_nothing, step_verify, step_nothing, step_verify]))
    assert ["first step was not checked" in str(report["notes"]) for report in reports(tmp_path)] == [True, False]
