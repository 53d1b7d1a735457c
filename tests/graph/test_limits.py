"""Small files that ask for much, and large files."""

import os
import pickle
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import mtop
from bench import memory
from mtop.runtime import folding
from tests.helpers import assert_same, graph, ops, python, run

F = np.float32
X = np.ones(1, F)
CAPPED = """
    import resource, pytest, mtop
    from tests.graph.test_limits import *
    resource.setrlimit(resource.RLIMIT_AS, (5 << 29, 5 << 29))
"""


def doubling(step, count, chains="a", start="c"):
    """Each chain applies a step, from `{0}` to `{1}`, many times over."""
    nodes = [f"{chain}0 = Identity({start})" for chain in chains]
    nodes += [step.format(f"{chain}{k}", f"{chain}{k + 1}") for chain in chains for k in range(count)]
    nodes += [f"{chain} = ReduceSum <keepdims = 0> ({chain}{count})" for chain in chains]
    return graph(f"(float[1] x) => (y) {{ {' '.join(nodes)} y = Sum(x, {', '.join(chains)}) }}", c=[1], one=1)


TWICE = "{1} = Concat <axis = 0> ({0}, {0})"
STEPS = [
    TWICE,
    "{0}n = Neg({0}) {1} = Concat <axis = 0> ({0}, {0}n)",
    "{0}m = Mul({0}, one) " + TWICE.replace("{0}", "{0}m"),
]


def stored(model):
    return sum(int(np.prod(tensor.dims)) for tensor in model.graph.initializer)


def test_doubling_constants_are_declined_and_refused():
    python(
        CAPPED
        + """
    for step in STEPS:
        model = doubling(step, 40, "ab")
        assert stored(mtop.transform(model)) <= 4 * folding.LARGEST_EXPANSION + 1
        with pytest.raises(mtop.MtopError, match=r"Concat.*shape \\(1073741824\\).*limit of 2 GiB"):
            mtop.Session(model)
    with pytest.raises(mtop.MtopError, match="Concat.*this machine's memory"):
        mtop.Session(doubling(TWICE, 50, start="x"))
    with pytest.raises(mtop.MtopError, match=r"Concat_62.*(overflow|its output would have the shape)"):
        mtop.Session(doubling(TWICE, 70))
    indices = "{0}i = NonZero({0}) {0}f = Cast <to = 1> ({0}i) {1} = Add({0}f, one)"
    assert stored(mtop.transform(doubling(indices, 40))) < 1 << 27
    """,
        MALLOC_ARENA_MAX="1",
    )


def test_what_is_not_folded_still_runs():
    model = doubling(TWICE, 22)
    assert ops(mtop.transform(model)).count("Concat") == 2
    assert run(model, x=X)[0].tolist() == run(mtop.transform(model), x=X)[0].tolist() == [2**22 + 1]


def test_a_files_own_large_constants_are_joined():
    half = np.ones(1 << 20, F)
    model = graph("(float[1] x) => (y) { c = Concat <axis = 0> (a, b) y = Add(x, c) }", a=half, b=half)
    assert ops(mtop.transform(model)) == ["Add"]


def test_many_constants_share_one_limit(monkeypatch):
    monkeypatch.setattr(folding, "_ALLOWANCE", 10_000)
    nodes = (f"c{k} = Expand(one, n) m{k} = Mul(x{k}, one) x{k + 1} = Max(m{k}, c{k})" for k in range(30))
    model = graph(f"(float[1] x0) => (x30) {{ {' '.join(nodes)} }}", one=1, n=np.int64([1000]))
    assert 9000 < stored(mtop.transform(model)) < 10_100


def nested_functions(depth, body, call="y = f.F{}(x)"):
    functions = ['<domain: "f", opset_import: ["" : 13]> F0 (x) => (y) { y = Neg(x) }']
    header = '<domain: "f", opset_import: ["" : 13, "f" : 1]>'
    functions += [f"{header} F{k + 1} (x) => (y) {{ {body.replace('#', f'f.F{k}')} }}" for k in range(depth)]
    model = graph(f"(float[1] x) => (float[1] y) {{ {call.format(depth)} }} {' '.join(functions)}")
    model.opset_import.append(helper.make_opsetid("f", 1))
    return model


def test_functions_that_multiply_are_refused():
    twice = "a = #(x) y = #(a)"
    assert run(nested_functions(5, twice), x=X)[0].tolist() == [1]
    branches = """c = IsNaN(x) y = If(c) <then_branch = t () => (float[1] a) { a = #(x) },
        else_branch = e () => (float[1] b) { b = #(x) }>"""
    heavy = nested_functions(12, twice)
    megabyte = onnx.numpy_helper.from_array(X.repeat(1 << 18))
    heavy.functions[0].node.append(helper.make_node("Constant", [], ["k"], value=megabyte))
    for model in (nested_functions(18, twice), nested_functions(30, branches), heavy):
        with pytest.raises(mtop.MtopError, match="would add more than the limit of 100,000 nodes"):
            mtop.Session(model)
    for model in (nested_functions(2000, "y = #(x)"), nested_functions(1, "y = f.F1(x)")):
        with pytest.raises(mtop.MtopError, match="calls itself, or is past the limit of 64 nested calls"):
            mtop.Session(model)


def test_a_model_over_2_gib_is_refused_unread(tmp_path):
    model = graph("(float[1] x) => (y) { y = Sum(x, a, b, c) }", a=[0], b=[0], c=[0])
    for tensor in model.graph.initializer:  # each fits, and only the sum does not
        onnx.external_data_helper.set_external_data(tensor, "data")
        tensor.ClearField("raw_data")
    (tmp_path / "split.onnx").write_bytes(model.SerializeToString())
    for name, size in (("data", 3 << 28), ("whole.onnx", 3 << 30)):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size)
    python(
        CAPPED
        + """
    for path in sys.argv[1:]:
        for use in (mtop.Session, mtop.transform):
            with pytest.raises(mtop.MtopError, match=r"\\.onnx: the model is larger than the limit of 2 GiB"):
                use(path)
    """,
        tmp_path / "split.onnx",
        tmp_path / "whole.onnx",
    )


@pytest.mark.parametrize("first", ["x", "m"])
@pytest.mark.parametrize("spelling", ["raw", "floats", "node"])
def test_shared_weights_give_the_same_values(spelling, first, monkeypatch):
    monkeypatch.setattr("mtop.graph.part._MOST_COPIED_BYTES", 0)
    rng = np.random.default_rng(0)
    w, x = (rng.integers(-3, 4, shape).astype(F) for shape in ((300, 300), (40, 300)))
    table = np.sort(rng.integers(-99, 99, (300, 255))).astype(F)
    text = f"m = q.MultiThreshold(x, zero) p = MatMul({first}, w) y = q.MultiThreshold(p, t)"
    model = graph(f"(float[1,300] x) => (y) {{ {text} }}", zero=[[0]], t=table)
    tensor = helper.make_tensor("w", 1, w.shape, w) if spelling == "floats" else onnx.numpy_helper.from_array(w, "w")
    if spelling == "node":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model.graph.initializer.append(tensor)
    before = model.SerializeToString()
    wanted = (((x if first == "x" else x >= 0) @ w)[..., None] >= table).sum(axis=2, dtype=F)
    session = mtop.Session(model)
    for one in (session, pickle.loads(pickle.dumps(session)), mtop.Session(mtop.transform(model))):
        for count in (1, 40):
            found, weights = one.run(["y", "w"] if count == 1 else ["y", "p"], {"x": x[:count]})
            assert_same(found, wanted[:count])
            weights[...] = 0  # a result is the caller's own
    assert model.SerializeToString() == before


@pytest.mark.skipif(sys.platform != "linux", reason="the allocator decides when memory goes back")
def test_peak_memory(tmp_path):
    model, x = tmp_path / "m.onnx", tmp_path / "x.npy"
    onnx.save(memory.dense("Quant weights", 3000, 3), model)
    np.save(x, np.ones((5, 3000), F))
    size = model.stat().st_size / 1e6
    for arguments, copies in ((("run", model, "-i", x), 3), (("transform", model, "-o", tmp_path / "t.onnx"), 4)):
        target = memory.BASE_MB + copies * size
        assert any(memory.peak_mb(*arguments) < target for _ in range(2))  # the first may have to compile kernels


def test_the_largest_quantizer_is_converted_under_a_cap(tmp_path):
    onnx.save(memory.wide_quantizer(), tmp_path / "m.onnx")
    code = CAPPED + "\n    from mtop.cli import main\n    main()"
    result = python(code, "transform", tmp_path / "m.onnx", "-o", tmp_path / "t.onnx", MALLOC_ARENA_MAX="1")
    assert "outputs identical" in result.stdout and ops(onnx.load(tmp_path / "t.onnx"))[0] == "MultiThreshold"


@pytest.mark.parametrize("op", ["MaxPool <kernel_shape = [500, 500]> (big)", "Conv(big, half)"])
def test_small_constants_that_ask_for_much_work_are_not_folded(op):
    text = f"""(float[1] x) => (y) {{ big = ConstantOfShape(all) half = ConstantOfShape(some) slow = {op}
        y = Add(x, slow) }}"""
    model = graph(text, all=np.int64([1, 1, 1000, 1000]), some=np.int64([1, 1, 500, 500]))
    assert ops(mtop.transform(model, ["fold-constants"])) == [op.split()[0].split("(")[0], "Add"]
