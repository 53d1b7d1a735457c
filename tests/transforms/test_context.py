"""The analyses that passes see."""

import numpy as np
import pytest

import mtop
from mtop.transforms import expanded, pipeline
from mtop.transforms.context import Guarantee, Pass
from tests.helpers import graph, ops

T = [[0, 1, 2]]
PATCHES = "q.Im2Col <kernel_size = [2, 2], stride = [1, 1]>"


@pytest.mark.parametrize(("op", "copies"), [(PATCHES, 1), ("Relu", 0)])
def test_passes_see_custom_ops_through_one_lowered_copy(op, copies, monkeypatch):
    made, lowered_copy = [], expanded.lowered_copy
    monkeypatch.setattr(expanded, "lowered_copy", lambda model: made.append(model) or lowered_copy(model))
    text = f"""(float[1,2,2,1] x) => (y, z) {{
        m = q.MultiThreshold(x, t) a = {op} (m) y = Sub(a, a) b = {op} (x) z = Sub(b, b) }}"""
    result = mtop.transform(graph(text, t=T), ["simplify-arithmetic"])
    assert [node.output[0] for node in result.graph.node if node.op_type == "Sub"] == ["z"]
    assert len(made) == copies


def test_thresholds_that_arrive_at_run_time_still_give_finite_levels():
    text = "(float[1,2] x, float[1,3] t) => (y) { m = q.MultiThreshold(x, t) y = Sub(m, m) }"
    assert ops(mtop.transform(graph(text), ["simplify-arithmetic"])) == ["Expand"]


@pytest.mark.parametrize(("guarantee", "at_once"), [(Guarantee.SAME_LAYERS, 6), (Guarantee.IDENTICAL_VALUES, 3)])
def test_analyses_are_renewed_as_the_guarantee_requires(guarantee, at_once, monkeypatch):
    seen = []

    def look(context):
        seen.append(context.facts[context.editor.model.graph.outputs[0]].span[1])

    def double(context):
        look(context)
        first = next(context.nodes())
        first.replace_input_with(1, context.editor.constant(T[0] * 2 * np.ones((1, 1)), np.float32))
        context.changed()
        look(context)

    monkeypatch.setitem(pipeline.PASSES, "double", Pass(double, guarantee))
    monkeypatch.setitem(pipeline.PASSES, "look", Pass(look, guarantee))
    mtop.transform(graph("(float[1,2] x) => (y) { m = q.MultiThreshold(x, t) y = Relu(m) }", t=T), ["double", "look"])
    assert seen == [3, at_once, 6]
