"""A type that is too narrow only for sums that no sample reaches."""

import numpy as np
import pytest

import mtop
from tests.helpers import graph, run, set_label

WEIGHTS = np.float32(np.random.default_rng(0).choice([-5, -3, 3, 5], (256, 2)))
WORST = 127 * np.sign(WEIGHTS[:, :1].T)
NARROWINGS = {
    "float16": "narrow = Cast <to = 10> (sum) y = Cast <to = 1> (narrow)",
    "int16": "whole = Cast <to = 6> (sum) narrow = Cast <to = 5> (whole) y = Cast <to = 1> (narrow)",
}


def network(tail, label):
    model = graph(f"(float[1, 256] x) => (y) {{ sum = MatMul(x, w) {tail} }}", w=WEIGHTS)
    for node in model.graph.node:
        node.name = node.output[0]
    return set_label(model, "x", label)


@pytest.mark.parametrize("dtype", NARROWINGS)
def test_a_type_that_may_overflow_in_one_graph_does_not_pass(dtype):
    wide, narrow = (network(tail, "INT8") for tail in ("y = Identity(sum)", NARROWINGS[dtype]))
    assert not np.isclose(run(wide, x=WORST)[0][0, 0], run(narrow, x=WORST)[0][0, 0], rtol=0.1)
    report = mtop.verify(wide, narrow, np.eye(1, 256, dtype=np.float32))
    assert (report.verdict, report.proved, report.unpaired["transformed"]) == ("inconclusive", False, ["narrow"])


@pytest.mark.parametrize("dtype", NARROWINGS)
def test_a_type_that_holds_every_sum_is_proved(dtype):
    assert mtop.verify(*(network(tail, "BINARY") for tail in ("y = Identity(sum)", NARROWINGS[dtype]))).proved


def test_float16_that_may_overflow_in_both_graphs_is_only_tested():
    model = network(NARROWINGS["float16"], "INT8")
    report = mtop.verify(model, model)
    assert (report.ok, report.proved, report.tested) == (True, False, ["narrow"])


@pytest.mark.parametrize(("classes", "passes"), [(256, True), (257, False)])
def test_a_label_in_a_byte(classes, passes):
    plain, narrowed = (
        graph(f"(float[1, {classes}] x) => (y) {{ label = ArgMax <axis = 1> (x) y = Cast <to = {to}> (label) }}")
        for to in (7, 2)
    )
    report = mtop.verify(plain, narrowed, np.eye(2, classes, dtype=np.float32))
    assert (report.ok, report.proved) == (passes, passes), str(report)


def test_float16_behind_a_float_input_of_one_graph_is_only_tested():
    tail = "y = q.MultiThreshold(same, t)"
    wide, narrow = (
        graph(f"(float[1, 4] x) => (y) {{ h = Cast <to = {to}> (x) same = Cast <to = 1> (h) {tail} }}", t=[[0, 1e5]])
        for to in (1, 10)
    )
    large = np.full((1, 4), 8e4, np.float32)
    assert (run(wide, x=large)[0] != run(narrow, x=large)[0]).all()
    assert not mtop.verify(wide, narrow, np.ones((1, 4), np.float32)).proved


def test_a_channel_that_meets_only_zeros_may_not_turn_into_nan():
    def net(activation):
        text = f"(float[1, 2] x) => (y) {{ a = {activation}(x) b = Concat <axis = 1> (x, a) y = MatMul(b, w) }}"
        return set_label(graph(text, w=[[1], [2], [0], [0]]), "x", "INT4")

    assert np.isnan(run(net("Sqrt"), x=np.float32([[-1, 1]]))[0]).all()
    assert not mtop.verify(net("Relu"), net("Sqrt"), np.ones((1, 2), np.float32)).proved
    assert mtop.verify(net("Relu"), net("Abs")).proved
    assert mtop.verify(net("Sqrt"), net("Sqrt"), np.ones((1, 2), np.float32)).proved
