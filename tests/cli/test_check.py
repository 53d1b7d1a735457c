"""What `mtop transform` checks, and what it says of that."""

import gc
import re
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

from mtop.cli import check
from mtop.transforms import pipeline
from tests.helpers import graph

F = np.float32
QUANT = {"s": 0.5, "z": 0, "n": 3}
TRANSFORM = "transform", "m.onnx", "-o", "t.onnx"


def write(body, shape="1,4", **weights):
    onnx.save(graph(f"(float[{shape}] x) => (y) {{ {body} }}", **weights), "m.onnx")


def plant(monkeypatch, old, new):
    def sabotage(context):
        for node in context.nodes():
            if node.op_type == old:
                node.op_type = new
                context.changed()

    monkeypatch.setitem(pipeline.PASSES, "absorb-bias", pipeline.PASSES["absorb-bias"]._replace(run=sabotage))


@pytest.mark.parametrize("shape", ["1,4", "N,4"])
@pytest.mark.parametrize(("body", "bad"), [("r = Identity(x)", np.nan), ("r = Sqrt(x)", -1)])
def test_nan_from_given_inputs_is_a_changed_value(cli, body, bad, shape):
    write(f"{body} y = q.Quant(r, s, z, n)", shape, **QUANT)
    x = np.ones((70, 4), F)
    np.save("good.npy", x)
    x[66, 1] = bad
    np.save("bad.npy", x)
    found = cli(*TRANSFORM, "-i", "bad.npy", status=1).stdout
    assert re.search("quant-to-thresholds changed a value.*'y' differs on sample 66, because NaN", found)
    assert sorted(path.name for path in Path().iterdir()) == ["bad.npy", "good.npy", "m.onnx"]
    assert "outputs identical on 70 samples" in cli(*TRANSFORM, "-i", "good.npy").stdout
    cli("verify", "m.onnx", "t.onnx", "-i", "bad.npy", status=1)


def test_nan_that_both_graphs_keep_and_the_sign_of_zero_are_no_change(cli):
    write("a = Mul(x, one) q = q.Quant(w, s, z, n) y = Add(a, q)", one=1, w=[1], **QUANT)
    np.save("x.npy", F([[np.nan, -np.nan, np.inf, 0]]))
    assert "outputs identical" in cli(*TRANSFORM, "-i", "x.npy").stdout
    write("y = q.Quant(x, s, z, n)", **QUANT)
    np.save("x.npy", F([[-0.1, -0.0, 0, 1]]))
    assert "outputs identical" in cli(*TRANSFORM, "-i", "x.npy").stdout


def test_nan_hides_no_fault(cli, monkeypatch):
    write("r = Sqrt(x) a = q.Quant(r, s, z, n) y = Floor(a)", **QUANT)
    plant(monkeypatch, "Floor", "Ceil")
    found = cli(*TRANSFORM, status=1).stdout
    assert re.search(r"absorb-bias changed a value, so nothing was written: tensor 'y' differs on sample \d+\n", found)


def test_an_activation_counts_though_the_outputs_hide_it(cli, monkeypatch):
    write("f = Floor(x) a = q.Quant(f, s, z, n) y = Less(a, big)", big=99, **QUANT)
    np.save("x.npy", F([[1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 0.5, 0]]))
    plant(monkeypatch, "Floor", "Ceil")
    assert "tensor 'a' differs on sample 2\n" in cli(*TRANSFORM, "-i", "x.npy", status=1).stdout


def test_nothing_is_run_or_claimed_if_nothing_changed(cli, monkeypatch):
    write("y = Relu(x)", "100000,100000")
    monkeypatch.setattr(check, "Program", None)
    found = cli(*TRANSFORM).stdout
    assert "nothing was checked" in found and "identical" not in found
    assert Path("t.onnx").exists()


def test_work_bounds_the_samples_unless_they_are_asked_for(cli, monkeypatch):
    write("a = Mul(x, one) y = Relu(a)", "64,64", one=1)
    assert "identical on 100 samples" in cli(*TRANSFORM).stdout
    monkeypatch.setattr(check, "_MOST_WORK", 1 << 19)
    assert "identical on 3 samples" in cli(*TRANSFORM).stdout
    assert "identical on 130 samples" in cli(*TRANSFORM, "--samples", 130).stdout


def test_outputs_that_never_vary_are_pointed_out(cli):
    write("a = Mul(x, one) y = Less(a, big)", one=1, big=1e9)
    assert "though they never varied" in cli(*TRANSFORM).stdout


@pytest.mark.parametrize("node", ["RandomNormalLike(x)", "RandomUniform <shape = [1, 4], seed = 1.0> ()"])
def test_random_ops_hide_no_fault(cli, monkeypatch, node):
    write(f"r = {node} a = Mul(x, one) f = Floor(a) y = Add(f, r)", one=1)
    assert "outputs identical" in cli(*TRANSFORM).stdout
    plant(monkeypatch, "Floor", "Ceil")
    assert "absorb-bias changed a value" in cli(*TRANSFORM, status=1).stdout


@pytest.mark.parametrize("inputs", [(), ("-i", "x.npy")])
def test_one_graph_is_in_memory_at_a_time(cli, monkeypatch, inputs):
    write("a = Mul(x, one) y = MatMul(a, w)", "1,256", one=1, w=np.ones((256, 256), F))
    np.save("x.npy", np.ones((3, 256), F))
    load, earlier = check.Network.__init__, []

    def watched(self, model, name):
        assert not any(weights() is not None for weights in earlier)
        earlier.append(weakref.ref(model.graph.initializers["w"].const_value.numpy()))
        load(self, model, name)

    monkeypatch.setattr(check.Network, "__init__", watched)
    cli(*TRANSFORM, *inputs)
    assert len(earlier) == 3 and not gc.get_freeze_count()
