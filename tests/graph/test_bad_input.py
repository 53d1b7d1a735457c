"""Bad models and bad arrays get a message that names the cause. Arrays as users save them just work."""

import pickle
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import mtop
from tests.helpers import assert_same, definition, graph, python

F = np.float32
TABLE = F([[0, 1], [1, 2], [2, 3]])


def layer(body="y = q.MultiThreshold(x, t)", t=TABLE):
    return graph(f"(float[1,3,2,4] x) => (float[1,3,2,4] y) {{ {body} }}", t=t, one=1)


def external(location, **entries):
    model = layer()
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location, **entries)
    tensor.ClearField("raw_data")
    return model


def short_data():
    model = layer()
    model.graph.initializer[0].raw_data = b"1234"
    return model


def without(field):
    model = layer()
    model.ClearField(field)
    return model


BAD_MODELS = {
    "missing": (None, "cannot read the file"),
    "empty": (b"", "holds no graph"),
    "cut": (layer().SerializeToString()[:60], "cut short"),
    "cut between fields": (without("opset_import"), "cut short"),
    "text": (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
    "missing data": (external("gone.bin"), "tensor 't': its external data 'gone.bin' is missing"),
    "escaping data": (external("../outside.bin"), "outside the model's folder"),
    "linked data": (external("link.bin"), "outside the model's folder"),
    "cut data": (external("short.bin"), "tensor 't'"),
    "short tensor": (short_data(), "tensor 't': its data does not fit"),
    "cycle": (layer("a = Add(x, b) b = Relu(a) y = Relu(b)"), r"cycle through node '(Add|Relu)_0'"),
    "dangling": (layer("y = Add(x, ghost)"), "'ghost', which nothing defines"),
    "no output": (layer("z = Relu(x)"), "nothing defines the output 'y'"),
    "defined twice": (layer("y = Relu(x) y = Neg(x)"), "'y' is defined twice"),
    "attribute type": (layer('y = q.MultiThreshold <axis = "1"> (x, t)'), "'axis' must be an integer, not STRING"),
    "standard attribute": (layer("y = Transpose <perm = 1.5> (x)"), "node 'Transpose_0'.*perm"),
    "missing attribute": (layer("y = q.Im2Col(x)"), "'kernel_size' is missing"),
    "input count": (layer("y = q.MultiThreshold(x)"), "takes 2 inputs, not 1"),
    "rank": (layer(t=TABLE[0]), r"must have shape \(C, T\)"),
    "dtype": (layer(t=TABLE.astype(np.complex64)), "thresholds must hold integers or floats"),
    "channels": (layer(t=TABLE[:2]), "have 2 rows.*has length 3"),
    "axis": (layer("y = q.MultiThreshold <axis = 4> (x, t)"), "axis 4 .* is out of range"),
    "rounding mode": (layer('y = q.Quant <rounding_mode = "NEAR"> (x, one, one, one)'), "'NEAR' is not one of"),
    "window": (layer("y = q.Im2Col <kernel_size = [9, 9], stride = [1, 1]> (x)"), "does not fit"),
    "weight rank": (layer("y = Conv(x, one)"), r"node 'Conv_0'.*\(1, 3, 2, 4\), \(\), do not fit"),
    "shapes": (layer("y = MatMul(x, t)"), "node 'MatMul_0'"),
}


@pytest.mark.parametrize("name", BAD_MODELS)
def test_bad_model(name, cli):
    content, message = BAD_MODELS[name]
    Path("in").mkdir()
    Path("outside.bin").write_bytes(TABLE.tobytes())
    Path("in/short.bin").write_bytes(b"1234")
    Path("in/link.bin").symlink_to("../outside.bin")
    onnx.save(layer(), "good.onnx")
    if content is not None:
        Path("in/bad.onnx").write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    message = f"in/bad.onnx: .*{message}"
    for function in (mtop.Session, mtop.prepare, mtop.transform, lambda path: mtop.execute_onnx(path, {})):
        with pytest.raises(mtop.MtopError, match=message):
            function("in/bad.onnx")
    for command in (
        ["run"],
        ["inspect"],
        ["transform", "-o", "out.onnx"],
        ["verify", "good.onnx"],
        ["verify", "in/bad.onnx"],
    ):
        assert re.search(message, cli(*command, "in/bad.onnx", status=2).stderr)
    assert not Path("out.onnx").exists()


X = np.arange(48).reshape(2, 3, 2, 4) % 5
SAVERS = {
    "float64": lambda: np.save("données 1.npy", X.astype(np.float64)),
    "integer": lambda: np.save("données 1.npy", X.astype(np.uint8)),
    "fortran": lambda: np.save("données 1.npy", np.asfortranarray(X, F)),
    "big-endian": lambda: np.save("données 1.npy", X.astype(">f4")),
    "batch axis kept": lambda: np.save("données 1.npy", X[:, None]),
    "by name": lambda: np.savez_compressed("données 1.npz", x=X),
    "by position": lambda: np.savez("données 1.npz", **{"0": X}),
    "arr_0": lambda: np.savez("données 1.npz", X),
    "pb": lambda: onnx.save_tensor(onnx.numpy_helper.from_array(X), "données 1.pb"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_arrays_as_users_save_them(name, cli):
    onnx.save(layer(), "mön model.onnx")
    SAVERS[name]()
    (path,) = Path().glob("données*")
    cli("run", "mön model.onnx", "-i", path, "-o", "résultat.npz")
    assert_same(np.load("résultat.npz")["y"], definition(X, TABLE))
    assert mtop.verify("mön model.onnx", layer(), path).samples == 2


def test_a_sample_without_its_batch_axis_and_several_files(cli):
    assert_same(mtop.Session(layer()).run(None, {"x": X[0]})[0], definition(X[:1], TABLE))
    onnx.save(graph("(float[1,2] a, float[1,2] b) => (y) { y = Sub(a, b) }"), "m.onnx")
    np.save("a.npy", [5, 6])
    np.save("b.npy", [1, 1])
    np.savez("both.npz", b=[1, 1], a=[5, 6])
    for inputs in (["-i", "a.npy", "-i", "b.npy"], ["-i", "both.npz"]):
        assert "[4. 5.]" in cli("run", "m.onnx", *inputs).stdout
    assert "has 2 inputs: 'a', 'b'" in cli("run", "m.onnx", "-i", "a.npy", status=2).stderr


def cut(save, size):
    save()
    (path,) = Path().glob("x.*")
    path.write_bytes(path.read_bytes()[:size])


BAD_ARRAYS = {
    "no samples": (lambda: np.save("x.npy", X[:0]), "no samples"),
    "overflow": (lambda: np.save("x.npy", X * 1e300), "float32, cannot hold the value 1e"),
    "lost integer": (lambda: np.save("x.npy", X + 2**24), "cannot hold the value 16777217"),
    "text": (lambda: np.save("x.npy", X.astype(str)), "must hold integers or floats"),
    "objects": (lambda: np.save("x.npy", X.astype(object)), "pickles are never loaded"),
    "pickle": (lambda: Path("x.npy").write_bytes(pickle.dumps(X)), "pickles are never loaded"),
    "pickle in npz": (lambda: np.savez("x.npz", x=X.astype(object)), "pickles are never loaded"),
    "shape": (lambda: np.save("x.npy", X[..., :3, :1]), r"expected the shape \(1, 3, 2, 4\).*not \(2, 3, 2, 1\)$"),
    "NHWC": (lambda: np.save("x.npy", X.transpose(0, 2, 3, 1)), r"looks channels-last \(NHWC\)"),
    "key": (lambda: np.savez("x.npz", z=X, w=X), "called 'z', 'w', but the model has 1 input: 'x'"),
    "empty": (lambda: Path("x.npy").touch(), "not a whole"),
    "cut npy": (lambda: cut(lambda: np.save("x.npy", X), 200), "not a whole"),
    "cut npz": (lambda: cut(lambda: np.savez("x.npz", X), 200), "not a whole"),
    "empty pb": (lambda: Path("x.pb").touch(), "not a whole"),
}


@pytest.mark.parametrize("name", BAD_ARRAYS)
def test_bad_arrays(name, cli):
    save, message = BAD_ARRAYS[name]
    onnx.save(layer(), "m.onnx")
    save()
    (path,) = Path().glob("x.*")
    for command in (["run", "-o", "out.npz"], ["verify", "m.onnx"]):
        assert re.search(f"{path}: .*{message}", cli(*command, "m.onnx", "-i", path, status=2).stderr)
    assert not Path("out.npz").exists()


@pytest.mark.parametrize("value", [0.5, -1, 256, np.nan])
def test_values_that_an_integer_input_cannot_hold(value):
    with pytest.raises(mtop.MtopError, match="uint8, cannot hold"):
        mtop.Session(graph("(uint8[1] x) => (y) { y = Identity(x) }")).run(None, {"x": [value]})


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on data size")
def test_limits_refuse_under_a_memory_cap():
    python("""
        import resource, numpy as np, pytest, mtop
        from tests.helpers import graph, ops
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        wide = graph("(float[1,4] x) => (y) { y = q.Quant(x, s, z, n) }", s=1, z=0, n=32)
        assert ops(mtop.transform(wide)) == ["Quant"]
        assert mtop.verify(wide, wide, threads=2).proved
        huge = graph("(float[1] x) => (y) { c = ConstantOfShape(n) y = Add(x, c) }", n=np.int64([1 << 40]))
        assert "ConstantOfShape" in ops(mtop.transform(huge))
        with pytest.raises(mtop.MtopError, match="(?i)alloc"):
            mtop.Session(huge, threads=1).run(None, {"x": [1]})
        large = graph("(float[1,99999,99999] x) => (y) { y = q.MultiThreshold <axis = 1> (x, t) }", t=[[0]])
        with pytest.raises(mtop.MtopError, match="cannot generate input 'x': the limit is"):
            mtop.verify(large, large)
    """)
