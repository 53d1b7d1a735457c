import sys
import types

import numpy as np
import pytest
import qonnx.custom_op.general.multithreshold as qonnx_module
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.custom_op.registry import getCustomOp
from qonnx.transformation.infer_shapes import InferShapes

import mtop
from bench import networks
from tests.helpers import assert_same, definition, graph, python

F = np.float32
X = np.random.default_rng(0).standard_normal((1, 3, 10, 10), F)


def wrapped(form):
    return ModelWrapper(networks.small(form)).transform(InferShapes())


def assert_same_results(*arguments, **options):
    found, wanted = (execute(*arguments, **options) for execute in (mtop.execute_onnx, execute_onnx))
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert_same(found[name], wanted[name])
    return found


@pytest.mark.parametrize("form", ["export", "streamlined"])
def test_outputs_full_context_and_start_and_end_nodes(form):
    model = wrapped(form)
    start, end = model.graph.node[-9], model.graph.node[-4]
    assert len(assert_same_results(model, {"x": X})) == 1
    context = assert_same_results(model, {"x": X}, True)
    assert_same_results(model, {"x": X}, True, end_node=end)
    earlier = list(model.graph.node)[:-9]
    inner = {name: context[name] * F(2) for node in earlier for name in node.output}
    assert_same_results(model, inner, True, start, end)
    assert_same_results(model, inner, start_node=start)
    table = model.graph.node[0].input[1]
    assert_same_results(model, {"x": X, table: context[table] * F(2)})


def test_debug_markers_are_in_the_context():
    model = graph('(float[2] x) => (float[2] y) { y = q.DebugMarker <export_debug_name = "seen"> (x) }')
    assert "seen" in assert_same_results(ModelWrapper(model), {"x": F([1, 2])}, True)


def test_an_unchanged_model_is_not_rebuilt_and_a_changed_one_is(monkeypatch):
    model = wrapped("streamlined")
    (before,) = mtop.execute_onnx(model, {"x": X}).values()
    with monkeypatch.context() as patch:
        patch.setattr("mtop.runtime.execute.Session", None)
        assert_same(*mtop.execute_onnx(model, {"x": X}).values(), before)
    bias = model.graph.node[-1].input[1]
    model.set_initializer(bias, model.get_initializer(bias) + 1)
    assert_same_results(model, {"x": X})
    model.graph.node[-1].op_type = "Sub"
    assert_same_results(model, {"x": X})


@pytest.mark.parametrize(
    ("feeds", "message"), [({"X": X}, "no tensor is called 'X'"), ({}, "no value was given for the input 'x'")]
)
def test_a_wrong_name_does_not_run_on_zeros(feeds, message):
    with pytest.raises(mtop.MtopError, match=message):
        mtop.execute_onnx(wrapped("export"), feeds)


def test_patch_and_undo(monkeypatch):
    x, table, stock = X[:, :, :3, :3].copy(), F([[-1], [0], [1]]), qonnx_module.multithreshold
    text = '(float[1,3,3,3] x) => (float[1,3,3,3] y) { y = q.MultiThreshold <axis = 2, out_dtype = "UINT2"> (x, t) }'
    model, early, late = ModelWrapper(graph(text, t=table)), types.ModuleType("early"), types.ModuleType("late")
    early.multithreshold = stock  # as FINN's layers import it
    monkeypatch.setitem(sys.modules, "early", early)
    with mtop.patch_qonnx() as patch:
        with mtop.patch_qonnx() as inner:
            assert inner is patch
        late.multithreshold = qonnx_module.multithreshold
        monkeypatch.setitem(sys.modules, "late", late)
        assert early.multithreshold is late.multithreshold is not stock
        assert_same(early.multithreshold(x, table, out_bias=-1, channels_last=True), definition(x, table, -1, 1, -1))
        assert_same(execute_onnx(model, {"x": x})["y"], definition(x, table, 2))
        assert getCustomOp(model.graph.node[0]).get_nodeattr("axis") == 2
    assert early.multithreshold is late.multithreshold is stock
    assert_same(execute_onnx(model, {"x": x})["y"], definition(x, table, 1))


def test_nothing_else_imports_qonnx_or_torch():
    python("""
        import sys, mtop
        from mtop.cli.demo import demo
        [getattr(mtop, name) for name in mtop.__all__]
        demo(None)
        assert not {"qonnx", "torch", "finn"} & set(sys.modules)
    """)
