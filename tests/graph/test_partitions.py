"""Partitions are found beside their parent and inlined, wherever the build was made."""

import pickle
import shutil

import numpy as np
import onnx
import pytest
from qonnx.core.modelwrapper import ModelWrapper

import mtop
from mtop.graph.load import private_proto
from tests.helpers import assert_same, graph, labels, ops, run, set_label

X = np.float32([[1, -2, 3, -4]])
PARTITION = "finn.custom_op.fpgadataflow.StreamingDataflowPartition"


def saved(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def child(factor=3):
    """It uses the same names as its parent, for other tensors."""
    return graph("(float[1,4] x) => (float[1,4] y) { a = Mul(x, k) y = Relu(a) }", k=factor)


def parent(stored, op=PARTITION):
    """The child, with an Add in front and a shortcut around both."""
    model = graph(f"(float[1,4] x) => (float[1,4] y) {{ a = Add(x, k) b = {op}(a) y = Sub(b, x) }}", k=1)
    model.graph.node[1].name = "part"
    model.graph.node[1].attribute.append(onnx.helper.make_attribute("model", str(stored)))
    return model


def wanted(factor=3, x=X):
    return np.maximum((x + 1) * factor, 0) - x


@pytest.mark.parametrize("op", [PARTITION, "q.GenericPartition"])
@pytest.mark.parametrize(
    "stored",
    ["/no/such/build/parts/p.onnx", "out/build/parts/p.onnx", "../parts/p.onnx", r"C:\build\parts\p.onnx"],
)
def test_a_moved_folder_is_searched_by_the_tail_of_the_path(tmp_path, stored, op):
    saved(child(), tmp_path / "parts/p.onnx")
    saved(child(5), tmp_path / "p.onnx")  # a shorter tail
    assert_same(*run(saved(parent(stored, op), tmp_path / "parent.onnx"), x=X), wanted())


def test_a_copy_uses_its_own_files_while_the_first_build_exists(tmp_path):
    saved(parent(saved(child(), tmp_path / "first/parts/p.onnx")), tmp_path / "first/parent.onnx")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    saved(child(5), tmp_path / "copy/parts/p.onnx")
    assert_same(*run(tmp_path / "copy/parent.onnx", x=X), wanted(5))
    assert_same(*run(tmp_path / "first/parent.onnx", x=X), wanted(3))


def test_a_path_that_exists_as_stored_is_read(tmp_path, monkeypatch):
    elsewhere = saved(child(), tmp_path / "elsewhere/p.onnx")
    monkeypatch.chdir(tmp_path)
    for stored in (elsewhere, "elsewhere/p.onnx"):
        assert_same(*run(parent(stored), x=X), wanted())
        assert_same(*run(saved(parent(stored), tmp_path / "build/parent.onnx"), x=X), wanted())


@pytest.mark.parametrize("stored", ["../secret/p.onnx", "/no/such/../secret/p.onnx", "link/p.onnx", "linked.onnx"])
def test_no_tail_leads_out_of_the_folder(tmp_path, monkeypatch, stored):
    outside, path = saved(child(), tmp_path / "secret/p.onnx"), saved(parent(stored), tmp_path / "build/parent.onnx")
    (path.parent / "link").symlink_to(outside.parent)
    (path.parent / "linked.onnx").symlink_to(outside)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mtop.MtopError, match="is missing"):
        mtop.Session(path)


@pytest.mark.parametrize("inner", ["kernels/p.onnx", "parts/kernels/p.onnx"])
def test_nested_partitions_of_one_name(tmp_path, inner):
    saved(child(), tmp_path / inner)
    saved(parent("/no/such/kernels/p.onnx"), tmp_path / "parts/p.onnx")
    path = saved(parent("/no/such/parts/p.onnx"), tmp_path / "parent.onnx")
    assert_same(*run(path, x=X), wanted(x=X + 1) - X)


@pytest.mark.parametrize("length", [1, 3])
def test_a_cycle(tmp_path, length):
    for k in range(length):
        saved(parent(f"/no/such/{(k + 1) % length}.onnx"), tmp_path / f"{k}.onnx")
    with pytest.raises(mtop.MtopError, match=r"node 'part'.*form a cycle"):
        mtop.Session(tmp_path / "0.onnx")


def test_the_depth_is_limited(tmp_path):
    for k in range(40):
        saved(parent(f"{k + 1}.onnx"), tmp_path / f"{k}.onnx")
    with pytest.raises(mtop.MtopError, match="nested 32 deep"):
        mtop.Session(tmp_path / "0.onnx")


def test_a_missing_file_is_named(cli, tmp_path):
    path = saved(parent("/no/such/p.onnx"), tmp_path / "parent.onnx")
    with pytest.raises(mtop.MtopError, match=r"parent\.onnx: node 'part'.*'/no/such/p\.onnx' is missing"):
        mtop.Session(path)
    with pytest.raises(mtop.MtopError, match="pass the parent's path"):
        mtop.Session(onnx.load(path))
    assert "is missing" in cli("inspect", path, status=2).output


@pytest.mark.parametrize(
    ("stored", "message"), [("", "names no file"), ("n" * 5000, "is missing"), (".", "is missing")]
)
def test_a_path_that_can_name_no_file(tmp_path, stored, message):
    with pytest.raises(mtop.MtopError, match=message):
        mtop.Session(saved(parent(stored), tmp_path / "parent.onnx"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no graph"),
        (child().SerializeToString()[:40], "cut short"),
        (graph("(float[1,4] x, float[1,4] z) => (y) { y = Add(x, z) }").SerializeToString(), "2 inputs"),
        (graph("(float[1,4] x) => (y) { y = Add(x, k) }").SerializeToString(), "'k', which nothing defines"),
    ],
    ids=["empty", "cut", "two inputs", "a name of the parent"],
)
def test_a_bad_child_is_named(tmp_path, data, message):
    (tmp_path / "p.onnx").write_bytes(data)
    with pytest.raises(mtop.MtopError, match=rf"node 'part'.*p\.onnx: .*{message}"):
        mtop.Session(saved(parent("p.onnx"), tmp_path / "parent.onnx"))


def test_inputs_and_outputs_bind_by_position_and_a_file_serves_twice(tmp_path):
    saved(graph("(float[1,4] z, float[1,4] x) => (d, z) { d = Sub(z, x) }"), tmp_path / "p.onnx")
    call = f'{PARTITION} <model = "p.onnx">'
    text = f"""(float[1,4] x, float[1,4] z) => (y) {{
        a, b = {call} (x, z) c, d = {call} (b, a) y = Concat <axis = 1> (a, b, c, d) }}"""
    z = X * X
    assert_same(*run(saved(graph(text), tmp_path / "parent.onnx"), x=X, z=z), np.hstack([X - z, X, z, X]))


def test_tensors_get_finns_names_and_keep_their_labels(tmp_path):
    saved(set_label(set_label(child(), "a", "INT8"), "y", "UINT7"), tmp_path / "p.onnx")
    path = saved(set_label(set_label(parent("p.onnx"), "a", "INT4"), "b", "FLOAT32"), tmp_path / "parent.onnx")
    assert labels(private_proto(path)) == {"a": "INT4", "part_a": "INT8", "b": "UINT7"}


def test_a_child_of_another_opset_keeps_its_meaning(tmp_path):
    saved(graph("(float[1,4] x) => (y) { y = Clip <min = -1.0, max = 2.0> (x) }", opset=9), tmp_path / "p.onnx")
    assert_same(*run(saved(parent("p.onnx"), tmp_path / "parent.onnx"), x=X), (X + 1).clip(-1, 2) - X)


def test_a_pickled_session_needs_no_file(tmp_path):
    saved(child(), tmp_path / "build/p.onnx")
    session = mtop.Session(saved(parent("p.onnx"), tmp_path / "build/parent.onnx"))
    shutil.rmtree(tmp_path / "build")
    assert_same(*pickle.loads(pickle.dumps(session)).run(None, {"x": X}), wanted())


def test_execute_onnx_follows_the_childs_file_and_leaves_the_model_alone(tmp_path):
    model = ModelWrapper(parent(saved(child(), tmp_path / "p.onnx")))
    before = model.model.SerializeToString()
    assert_same(mtop.execute_onnx(model, {"x": X})["y"], wanted())
    context = mtop.execute_onnx(model, {"x": X}, True)
    assert_same(context["part_a"], (X + 1) * 3)
    assert_same(context["a"], X + 1)
    saved(child(5), tmp_path / "p.onnx")
    assert_same(mtop.execute_onnx(model, {"x": X})["y"], wanted(5))
    assert model.model.SerializeToString() == before


def test_every_command_takes_a_parent(cli, tmp_path):
    saved(child(), tmp_path / "build/p.onnx")
    path = saved(parent("/no/such/p.onnx"), tmp_path / "build/parent.onnx")
    np.save("x.npy", X)
    cli("inspect", path)
    cli("run", path, "-i", "x.npy", "-o", "y.npz")
    assert_same(np.load("y.npz")["y"], wanted())
    cli("transform", path, "-o", "flat.onnx")
    assert "StreamingDataflowPartition" not in ops(onnx.load("flat.onnx"))
    cli("verify", path, "flat.onnx")


def test_a_childs_stated_shapes_do_not_bind_a_parent_with_a_free_batch(tmp_path):
    saved(onnx.shape_inference.infer_shapes(child()), tmp_path / "p.onnx")
    call = f'{PARTITION} <model = "p.onnx">'
    text = f"(float[N,4] x) => (y) {{ a = Add(x, k) b = {call} (a) c = Sub(b, x) y = Transpose(c) }}"
    rows = np.vstack([X, -X, 2 * X])
    assert_same(*run(saved(graph(text, k=1), tmp_path / "parent.onnx"), x=rows), wanted(x=rows).T)


def test_a_partition_in_a_branch(tmp_path):
    saved(child(), tmp_path / "p.onnx")
    text = f"""(float[1,4] x, bool c) => (float[1,4] y) {{ y = If (c) <
        then_branch = t () => (float[1,4] a) {{ a = {PARTITION} <model = "p.onnx"> (x) }},
        else_branch = e () => (float[1,4] b) {{ b = Neg(x) }}> }}"""
    path = saved(graph(text), tmp_path / "parent.onnx")
    assert_same(*run(path, x=X, c=np.array(True)), np.maximum(3 * X, 0))
    assert_same(*run(path, x=X, c=np.array(False)), -X)


def test_a_child_with_external_data(tmp_path):
    (tmp_path / "parts").mkdir()
    onnx.save(child(), tmp_path / "parts/p.onnx", save_as_external_data=True, location="data", size_threshold=0)
    assert_same(*run(saved(parent("/no/such/parts/p.onnx"), tmp_path / "parent.onnx"), x=X), wanted())
