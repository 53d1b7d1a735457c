"""The default pipeline ends only when no pass has anything left to do."""

import numpy as np
import pytest

import mtop
from mtop.transforms import pipeline
from tests.helpers import assert_same, graph, ops, run


def test_there_is_no_cap_on_rounds(monkeypatch):
    def one_at_a_time(context):
        if node := next((node for node in context.nodes() if node.op_type == "Floor"), None):
            node.op_type = "Ceil"
            context.changed()

    monkeypatch.setitem(pipeline.PASSES, "absorb-bias", pipeline.PASSES["absorb-bias"]._replace(run=one_at_a_time))
    body = " ".join(f"x{k + 1} = Floor(x{k})" for k in range(30))
    assert ops(mtop.transform(graph(f"(float[1] x0) => (x30) {{ {body} }}"))) == ["Ceil"] * 30


# Each link can go only once the one before it has.
LINKS = [
    "z{k} = Mul(m, c{k}) o{k} = Add(z{k}, two) c{n} = Sub(o{k}, two)",
    "z{k} = Mul(m, c{k}) o{k} = Exp(z{k}) d{k} = Mul(m, o{k}) c{n} = Sub(d{k}, m)",
    "z{k} = Mul(m, c{k}) t{k} = Transpose(z{k}) o{k} = Sin(t{k}) c{n} = Transpose(o{k})",
]


@pytest.mark.parametrize("link", LINKS)
def test_a_chain_of_rewrites_takes_no_more_rounds_for_being_long(link):
    def steps(count):
        body = " ".join(link.format(k=k, n=k + 1) for k in range(count))
        text = f"(float[2,2] x) => (y) {{ m = q.MultiThreshold(x, t) {body} y = Add(m, c{count}) }}"
        model, x = graph(text, t=[[0]], c0=0, two=2), np.float32([[-1, 1], [2, -2]])
        passes = pipeline.Pipeline(model)
        names = list(passes.steps())
        assert ops(passes.result()) == ["MultiThreshold"]
        assert_same(run(passes.result(), x=x)[0], run(model, x=x)[0])
        return names

    assert steps(40) == steps(4)
