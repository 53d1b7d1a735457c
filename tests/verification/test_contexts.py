"""Saved runs come from stock qonnx, and are written as FINN writes them."""

import json

import numpy as np
import onnx
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx

import mtop
from tests.helpers import graph, weight, with_weight
from tests.transforms.exports import KINDS, samples

F = np.float32
TEXT = """(float[1,3] x) => (float[1,3] y) {
    a = MatMul(x, w) b = Relu(a) c = Add(b, x) y = Mul(c, two) }"""
W = F([[1, 2, 0], [0, 1, 3], [50000, 0, 1]])
CHAIN = graph(TEXT, w=W, two=2)


def chain_run(x=((1, 2, 3),), **forced):
    run = {"x": F(x), "w": W}
    for name, rule in {
        "a": lambda: run["x"] @ W,
        "b": lambda: np.maximum(run["a"], 0),
        "c": lambda: run["b"] + run["x"],
        "y": lambda: run["c"] * 2,
    }.items():
        run[name] = forced.get(name, lambda same: same)(rule())
    return run


def qonnx_run(model):
    return execute_onnx(ModelWrapper(model), {"x": samples(model)[0]}, return_full_exec_context=True)


def failing(report):
    return [tensor.name for tensor in report.tensors if not tensor.ok]


@pytest.mark.parametrize("kind", ["residual", "encoder and decoder", "padded signs"])
def test_a_true_run_passes_and_a_fault_shows_only_in_its_node(kind, cli):
    model = mtop.transform(KINDS[kind](), [])  # with shapes, for qonnx
    onnx.save(model, "m.onnx")
    np.savez("true.npz", **qonnx_run(model) | {"": None, "partition_": None})
    assert "only tested" in cli("verify", "m.onnx", "--expected", "true.npz").output
    conv = [node for node in model.graph.node if node.op_type == "Conv"][1]
    name = next(node for node in model.graph.node if node.output[0] == conv.input[1]).input[0]
    run = qonnx_run(with_weight(model, name, -weight(model, name)))
    np.savez("other.npz", **run)
    text = cli("verify", "m.onnx", "--expected", "other.npz", status=1).output
    assert f"first at   tensor {conv.input[1]}," in text and f"other values for the constant {name!r}" in text
    np.savez("false.npz", **run | {key: qonnx_run(model)[key] for key in (name, conv.input[1])})
    text = cli("verify", "m.onnx", "--expected", "false.npz", "--json", "r.json", "--html", "r.html", status=1).output
    assert f"first at   tensor {conv.output[0]}, from node {conv.name!r}" in text
    with open("r.json") as file:
        (row,) = [row for row in json.load(file)["tensors"] if not row["ok"]]
    gaps = np.abs(run[conv.output[0]] - qonnx_run(model)[conv.output[0]])
    assert row["largest_difference"] == pytest.approx(gaps.max(), rel=1e-4)


def test_a_large_sum_that_is_off_by_one_differs():
    assert mtop.verify(CHAIN, expected=chain_run()).verdict == "identical"
    report = mtop.verify(CHAIN, expected=chain_run(a=lambda a: a + F([1, 0, 0])))
    assert (report.verdict, failing(report)) == ("different", ["a"])
    assert "element (0, 0): 150002 is saved, and the model gives 150001" in report.first.detail
    assert mtop.verify(CHAIN, expected=chain_run(a=lambda a: a + F([1, 0, 0])), atol=2).verdict == "close"


def test_two_faults_are_both_named_even_if_they_cancel():
    report = mtop.verify(CHAIN, expected=chain_run(a=lambda a: a + 1, c=lambda c: c - 1))
    assert (report.verdict, failing(report), report.outputs[0].ok) == ("different", ["a", "c"], True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda b: b[:, ::-1], "another order"),
        (lambda b: b * 0, "all zeros"),
        (lambda b: b * np.nan, "does not follow"),
    ],
)
def test_causes(change, cause):
    report = mtop.verify(CHAIN, expected=chain_run(b=change))
    assert failing(report) == ["b"] and cause in report.first.cause
    json.loads(report.to_json())


def test_a_wrong_shape_does_not_stop_later_nodes():
    report = mtop.verify(CHAIN, expected=chain_run() | {"b": np.ones((2, 2), F)})
    assert (failing(report), report.first.kind) == (["b"], "shape")


def test_missing_and_unfilled_tensors_are_bridged():
    zeros = {name: np.zeros((1, 3), F) for name in "abc"}
    report = mtop.verify(CHAIN, expected=chain_run() | zeros)
    assert report.ok and "only zeros" in report.notes[0]
    assert failing(mtop.verify(CHAIN, expected=chain_run(b=lambda b: b + 1) | zeros)) == ["y"]
    run = chain_run(b=lambda b: b + 1)
    del run["b"]
    report = mtop.verify(CHAIN, expected=run)
    assert failing(report) == ["c"] and "1 of 4 tensors" in report.notes[0]


def test_stacked_samples_with_inputs_apart():
    run = chain_run(np.arange(12).reshape(4, 3), c=lambda c: c + F([[0], [0], [1], [0]]))
    report = mtop.verify(CHAIN, inputs=run.pop("x"), expected=run)
    assert (failing(report), report.first.sample, report.differing_samples) == (["c"], 2, 1)


def test_rounding_that_flips_a_level_is_no_fault():
    model = graph("(float[1,2] x) => (y) { a = Mul(x, g) y = q.MultiThreshold(a, t) }", g=0.5, t=[[0.25]])
    run = {"x": F([[0.5, 3]]), "a": F([[0.24999999, 1.5]]), "y": F([[0, 1]])}
    assert mtop.verify(model, expected=run).verdict == "rounding"


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({k: v for k, v in chain_run().items() if k != "x"}, "not the input 'x'"),
        ({k: v for k, v in chain_run().items() if k != "y"}, "not the output 'y'"),
        (chain_run() | {"b": np.array(["text"])}, "tensor 'b'"),
        (chain_run() | {"x": np.ones((1, 4))}, "input 'x'"),
    ],
)
def test_bad_runs(run, message):
    with pytest.raises(mtop.MtopError, match=message):
        mtop.verify(CHAIN, expected=run)


def test_wrongly_quantized_weights_are_found_in_their_quantizer():
    model = graph(
        "(float[1,3] x) => (y) { q = q.Quant(w, one, zero, four) y = MatMul(x, q) }", w=W, one=1, zero=0, four=4
    )
    for q, wrong in ((W.clip(-8, 7), []), (W.clip(-8, 6), ["q"])):
        report = mtop.verify(model, expected={"x": F([[1, 2, 3]]), "q": q, "y": F([[1, 2, 3]]) @ q})
        assert (failing(report), len(report.tensors)) == (wrong, 2)
