import numpy as np
import onnx
import pytest

import mtop
from mtop.transforms.pipeline import PASSES
from tests.helpers import assert_same, ops
from tests.random_graphs import RandomGraph


def results(model, x):
    stacks = mtop.Session(model, threads=1).run(None, {"x": x})
    return [stack.reshape(len(x), -1) for stack in stacks]


@pytest.mark.parametrize("seed", range(150))
def test_no_pass_changes_a_value(seed):
    graph = RandomGraph(seed)
    wanted = results(graph.model, graph.x)
    for found, name in zip(wanted, graph.outputs, strict=True):
        by_numpy = graph.values[name].reshape(found.shape)
        finite = np.isfinite(by_numpy)  # the sign of an infinity may hang on that of a zero
        assert_same(found[finite], by_numpy[finite])
    for passes in (None, *([name] for name in PASSES)):
        model = mtop.transform(graph.model, passes)
        onnx.checker.check_model(model, full_check=True)
        assert ops(model).count("Transpose") <= ops(graph.model).count("Transpose")
        for found, expected in zip(results(model, graph.x), wanted, strict=True):
            assert_same(found, expected)


@pytest.mark.parametrize("seed", range(60))
def test_the_verifier_raises_no_false_alarm(seed):
    graph = RandomGraph(seed)
    report = mtop.verify(graph.model, mtop.transform(graph.model), graph.x)
    assert report.first is None, str(report)
