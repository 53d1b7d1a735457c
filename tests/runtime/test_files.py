"""Large files are read and written in bounded memory."""

import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import mtop
from bench import networks
from mtop.graph.save import save
from mtop.runtime.files import read_arrays
from mtop.runtime.network import Network
from mtop.runtime.samples import Samples
from tests.helpers import assert_same, graph, python

F = np.float32
X = np.random.default_rng(0).integers(0, 9, (600, 512)).astype(F)  # large enough to be mapped
PEAK = 'int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])'
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory accounting")
savers = pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])


@savers
def test_any_range_of_an_npz_from_several_threads(tmp_path, savez):
    savez(tmp_path / "d.npz", b=np.asfortranarray(-X, ">f8"), a=X)
    network = Network.of(graph("(float[1,512] a, float[1,512] b) => (y) { y = Add(a, b) }"))
    samples = Samples(network.inputs, read_arrays(tmp_path / "d.npz", ["a", "b"]), "test")
    starts = np.random.default_rng(0).permutation(600).tolist()
    with ThreadPoolExecutor(4) as pool:
        for k, (a, b) in zip(starts, pool.map(lambda k: samples.take(k, k + 9), starts), strict=True):
            assert_same(a[:, 0], X[k : k + 9])
            assert_same(b[:, 0], -X[k : k + 9])


@savers
def test_a_large_npz_with_damage_or_objects_is_refused(tmp_path, savez):
    path = tmp_path / "d.npz"
    savez(path, x=X)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(mtop.MtopError, match=r"d\.npz: not a whole"):
        read_arrays(path, ["x"])
    savez(path, x=X.astype(object))
    with pytest.raises(mtop.MtopError, match="pickles are never loaded"):
        read_arrays(path, ["x"])


def test_an_array_that_is_shorter_than_its_header_says(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        archive.writestr("x.npy", (tmp_path / "x.npy").read_bytes()[:-4])
    with pytest.raises(mtop.MtopError, match=r"'x\.npy' is cut short"):
        read_arrays(tmp_path / "d.npz", ["x"])


@on_linux
@savers
def test_run_streams_an_npz_in_constant_memory(tmp_path, savez):
    onnx.save(graph("(float[1,4096] x) => (y) { y = ReduceMax(x) }"), tmp_path / "m.onnx")
    code = f"""
        import os, re, sys
        from mtop.cli import main
        os.chdir(sys.argv[1])
        main(["run", "m.onnx", "-i", "x.npz", "-o", "y.npz", "--threads", "1"], standalone_mode=False)
        print({PEAK})
    """
    peaks = []
    for count in (2_000, 14_000):  # the last reads 230 MB
        numbers = np.arange(count, dtype=F)[:, None]
        savez(tmp_path / "x.npz", x=np.broadcast_to(numbers, (count, 4096)))
        peaks.append(int(python(code, tmp_path).stdout.split()[-1]))
    assert peaks[1] - peaks[0] < 50_000
    assert_same(np.load(tmp_path / "y.npz")["y"], numbers)


@pytest.mark.parametrize("external", [False, True])
def test_a_saved_model_reads_back_equal(tmp_path, external):
    model = networks.small("streamlined")
    model.graph.initializer.append(onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [2], [1, 2]))
    for size in (0, 127, 128, 20_000):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(size, np.uint8), f"bytes {size}"))
    onnx.helper.set_model_props(model, {"key": "value"})
    save(model, tmp_path / "m.onnx", external_data=external)
    found = onnx.load(tmp_path / "m.onnx")
    for tensor in found.graph.initializer:
        tensor.ClearField("data_location")
    assert found == model
    assert len(list(tmp_path.iterdir())) == 1 + external


@on_linux
def test_saving_makes_no_copy_of_the_model(tmp_path):
    code = f"""
        import re, sys, onnx
        from mtop.graph.save import save
        model = onnx.ModelProto()
        for k in range(32):
            model.graph.initializer.add(name=str(k)).raw_data = bytes([k]) * (4 << 20)
        before = {PEAK}
        for external in (False, True):
            save(model, sys.argv[1], external_data=external)
        print({PEAK} - before)
    """
    assert int(python(code, tmp_path / "m.onnx").stdout) < 32_000  # a quarter of the model
