import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import mtop
from bench import networks
from mtop.transforms import pipeline
from tests.helpers import assert_same, graph, ops, python, set_label, weight, with_weight

F = np.float32
X = np.random.default_rng(0).standard_normal((6, 3, 10, 10), F)


@pytest.fixture
def files(cli):
    good = networks.small("streamlined")
    table = good.graph.node[4].input[1]
    for name, model in {
        "a": networks.small("export"),
        "b": good,
        "bad": with_weight(good, table, weight(good, table) + 3),
    }.items():
        onnx.save(model, f"{name}.onnx")
    np.save("x.npy", X)
    return mtop.Session("a.onnx").run(None, {"x": X})[0]


def test_demo(cli):
    assert re.search("IDENTICAL.*DIFFERENT.*threshold 9 of channel 5", cli("demo").stdout, re.DOTALL)


def test_demo_overwrites_nothing(cli):
    Path("labels.npy").write_text("mine")
    assert "labels.npy: it exists already" in cli("demo", "--save", ".", status=2).stderr
    assert "cannot make the folder labels.npy" in cli("demo", "--save", "labels.npy", status=2).stderr
    assert os.listdir() == ["labels.npy"]


def test_windows_gets_one_sentence():
    as_windows = "import sys, click, mtop.cli; sys.platform = 'win32'; "
    command = python(as_windows + "mtop.cli.main(['demo'])", check=False)
    assert (command.returncode, command.stderr.count("\n"), "WSL" in command.stderr) == (2, 1, True)
    assert "ImportError: mtop does not run on Windows" in python(as_windows + "mtop.Thresholds", check=False).stderr


def test_help_imports_nothing_heavy():
    code = "import sys; from mtop.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    words = python(code).stdout.split()
    assert ("verify" in words, "numpy" in words) == (True, False)


def test_run_saves_outputs_and_inner_tensors_and_scores(cli, files):
    classes = files.argmax(axis=1)
    classes[0] += 1
    np.save("labels.npy", classes)
    result = cli("run", "a.onnx", "-i", "x.npy", "-o", "out.npz", "--tensor", "Quant_0_out", "--labels", "labels.npy")
    assert "83.33% (5 of 6)" in result.stdout
    output, inner = np.load("out.npz").values()
    assert_same(output, files)
    assert_same(inner, np.clip(np.rint(X * 32), -128, 127) / 32)
    np.save("labels.npy", classes[:5])
    assert (
        "5 labels, but there are 6"
        in cli("run", "a.onnx", "-i", "x.npy", "-o", "no.npz", "--labels", "labels.npy", status=2).stderr
    )
    assert not Path("no.npz").exists()


@pytest.mark.parametrize(
    ("body", "classes", "status", "wanted"),
    [
        ("v, y = TopK(x, two)", [2, 0, 0], 0, "2 of 3"),
        ("y = Identity(x)", np.eye(3)[[2, 0, 0]], 0, "2 of 3"),
        ("s = ReduceMax <axes = [1]> (x) y = q.BipolarQuant(s, one)", [[1, 0, 0]], 0, "2 of 3"),
        ("y = Identity(x)", [2, 0, 3], 2, "not classes from 0 to 2"),
        ("y = Identity(x)", [2, 0, 0.5], 2, "whole numbers"),
        ("y = ReduceMax <axes = [1]> (x)", [1, 0, 0], 2, "names no class"),
    ],
)
def test_accuracy(cli, body, classes, status, wanted):
    onnx.save(graph(f"(float[1,3] x) => (y) {{ {body} }}", two=np.int64([2]), one=1), "m.onnx")
    np.save("x.npy", [[0, 1, 2], [-1, -2, -3], [0, 0.5, 0]])
    np.save("labels.npy", classes)
    assert wanted in cli("run", "m.onnx", "-i", "x.npy", "--labels", "labels.npy", status=status).output


def test_run_without_inputs_says_so(cli, files):
    result = cli("run", "a.onnx")
    assert ("generated" in result.stderr, "float32 (1, 5)" in result.stdout) == (True, True)


def test_run_streams_in_constant_memory(tmp_path):
    onnx.save(graph("(float[1,4096] x) => (y) { y = q.MultiThreshold(x, t) }", t=[[0]]), tmp_path / "m.onnx")
    code = """
        import os, re, sys
        from mtop.cli import main
        os.chdir(sys.argv[1])
        main(["run", "m.onnx", "-i", "x.npy", "-o", "y.npz", "--threads", "2"], standalone_mode=False)
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    if not Path("/proc/self/status").exists():
        pytest.skip("needs Linux's memory accounting")
    peaks = []
    for count in (2_000, 2_000, 20_000):  # the first run compiles; the last reads and writes 330 MB
        np.lib.format.open_memmap(tmp_path / "x.npy", "w+", F, (count, 4096)).flush()
        peaks.append(int(python(code, tmp_path).stdout.split()[-1]))
    assert peaks[2] - peaks[1] < 50_000
    assert np.load(tmp_path / "y.npz")["y"].sum(dtype=np.float64) == 20_000 * 4096


def test_verify_exit_status_reports_and_replay(cli, files):
    assert cli("verify", "a.onnx", "b.onnx").stderr == ""
    result = cli("verify", "a.onnx", "bad.onnx", "--json", "r.json", "--html", "r.html", status=1)
    assert re.match(
        r"DIFFERENT  \d+ of 100 samples, top-1 .*\nfirst at   Quant_\d+ ↔ MultiThreshold_4, sample", result.stdout
    )
    assert "<svg" in Path("r.html").read_text("utf-8")
    saved = json.loads(Path("r.json").read_text())["saved_input"]
    assert saved in result.stdout
    assert "1 of 1 sample" in cli("verify", "a.onnx", "bad.onnx", "-i", saved, status=1).stdout
    assert "nothing to compare" in cli("verify", "a.onnx", status=2).stderr
    onnx.save(graph("(float[1,4] x) => (y) { y = Sub(x, x) }"), "flat.onnx")
    onnx.save(graph("(float[1,4] x) => (y) { s = Sin(x) t = Cos(s) u = Floor(t) y = Mul(u, u) }"), "other.onnx")
    assert "INCONCLUSIVE" in cli("verify", "flat.onnx", "other.onnx", status=2).stdout


@pytest.mark.parametrize(
    "names",
    [
        ["2_a", "9_b", "10_c", "11_d"],
        ["step_tidy_up", "step_streamline", "step_convert_to_hw", "step_specialize_layers"],
        ["z", "y", "x", "w"],
    ],
)
def test_a_chain_names_the_first_step_that_breaks(cli, files, names):
    Path("steps").mkdir()
    for age, (source, name) in enumerate(zip(["a", "b", "bad", "b"], names, strict=True)):
        shutil.copy(f"{source}.onnx", f"steps/{name}.onnx")
        os.utime(f"steps/{name}.onnx", (0, age if names[0] == "z" else 9 - age))
    for models in (["steps"], [f"steps/{name}.onnx" for name in names]):
        assert re.search(f"breaks at +steps/{names[2]}.onnx", cli("verify", *models, status=1).stdout)


def test_saved_outputs(cli, files):
    np.save("y.npy", files)
    assert "IDENTICAL" in cli("verify", "a.onnx", "-i", "x.npy", "--expected", "y.npy").stdout
    files[4, 2] += 1
    np.save("y.npy", files)
    assert "sample 4, element 2" in cli("verify", "a.onnx", "-i", "x.npy", "--expected", "y.npy", status=1).stdout
    np.save("y.npy", files[:3])
    assert "outputs of 6 samples" in cli("verify", "a.onnx", "-i", "x.npy", "--expected", "y.npy", status=2).stderr
    assert "need the inputs" in cli("verify", "a.onnx", "--expected", "y.npy", status=2).stderr


def test_transform_prints_each_pass_and_its_reasons(cli, files):
    assert re.search("quant-to-thresholds +5 changes", cli("transform", "a.onnx", "-o", "t.onnx").stdout)
    assert "Quant" not in ops(onnx.load("t.onnx"))
    onnx.save(
        graph("(float[1,4] x) => (float[1,4] y) { m = q.MultiThreshold(x, t) y = Add(m, b) }", t=[[0]], b=99), "m.onnx"
    )
    result = cli("transform", "m.onnx", "-o", "t.onnx", "-p", "absorb-bias", "--max-bit-growth", 1)
    assert "left node 'MultiThreshold_0' (MultiThreshold): cannot absorb" in result.stdout


def test_transform_names_a_guilty_pass_and_writes_nothing(cli, files, monkeypatch):
    def sabotage(context):
        for node in context.nodes():
            if node.op_type == "Add":
                node.op_type = "Sub"
                context.changed()

    monkeypatch.setitem(pipeline.PASSES, "absorb-bias", pipeline.PASSES["absorb-bias"]._replace(run=sabotage))
    assert "absorb-bias changed a value" in cli("transform", "a.onnx", "-o", "t.onnx", status=1).stdout
    assert not Path("t.onnx").exists()


def test_transform_allows_for_nan_entering_a_quantizer(cli):
    onnx.save(
        graph("(float[1,4] x) => (float[1,4] y) { r = Sqrt(x) y = q.Quant(r, s, z, n) }", s=0.5, z=0, n=3), "m.onnx"
    )
    found = cli("transform", "m.onnx", "-o", "t.onnx").stdout
    assert "not identical" in found and "NaN enters a quantizer" in found and "outputs identical" not in found
    cli("verify", "m.onnx", "t.onnx", status=1)


def test_transform_with_a_random_op(cli):
    onnx.save(
        graph("(float[1,4] x) => (float[1,4] y) { r = RandomNormalLike(x) s = Add(x, r) y = Mul(s, one) }", one=1),
        "m.onnx",
    )
    cli("transform", "m.onnx", "-o", "m.onnx")
    assert ops(onnx.load("m.onnx")) == ["RandomNormalLike", "Add"]


@pytest.mark.parametrize("external", [False, True])
def test_writing_over_the_input_is_all_or_nothing(cli, files, monkeypatch, external):
    onnx.save(onnx.load("a.onnx"), "a.onnx", save_as_external_data=external, location="a.onnx.data")
    with monkeypatch.context() as patch:
        replace = Path.replace
        patch.setattr(
            Path, "replace", lambda old, new: os.stat("no space") if new.name == "a.onnx" else replace(old, new)
        )
        assert "cannot write a.onnx" in cli("transform", "a.onnx", "-o", "a.onnx", status=2).stderr
    assert "Quant" in ops(onnx.load("a.onnx"))
    for _ in range(2):
        assert_same(mtop.Session("a.onnx").run(None, {"x": X})[0], files)
        cli("transform", "a.onnx", "-o", "a.onnx")
    assert (
        any(tensor.external_data for tensor in onnx.load("a.onnx", load_external_data=False).graph.initializer)
        == external
    )
    assert not list(Path().glob(".mtop*"))
    assert "cannot write missing/t.onnx" in cli("transform", "a.onnx", "-o", "missing/t.onnx", status=2).stderr


def test_onnx_text_is_read_but_never_written(cli):
    text = '<ir_version: 8, opset_import: ["" : 13]>\r\ng (float[2] x) => (float[2] y) { y = Neg(x) }'
    Path("M.ONNXTXT").write_text(text, "utf-8-sig")
    cli("run", "M.ONNXTXT")
    assert "would lose" in cli("transform", "M.ONNXTXT", "-o", "out.onnxtxt", status=2).stderr
    Path("M.ONNXTXT").write_text(text[:-9])
    assert "not ONNX text in UTF-8: [ParseError" in cli("run", "M.ONNXTXT", status=2).stderr


def test_inspect(cli):
    text = """(float[1,2,2] x) => (y) {
        a = q.MultiThreshold <data_layout = "NWC", out_dtype = "INT2", out_scale = 3.0> (x, odd)
        b = q.MultiThreshold(a, t) c = q.MultiThreshold <axis = 1> (b, t) y = q.Mystery(c) }"""
    onnx.save(set_label(graph(text, odd=[[1, 0], [0, np.inf]], t=[[0], [9]]), "t", "UINT2"), "m.onnx")
    found = cli("inspect", "m.onnx").stdout
    for wanted in (
        r"input +x +float +\(1, 2, 2\)",
        r"MultiThreshold_0 +MultiThreshold +2 +data_layout 'NWC' +2 +2 +0 to 6",
        r"MultiThreshold_2 +MultiThreshold +1 +the attribute axis",
        "unsorted thresholds in 1 of 2 rows, first in row 0",
        "infinite thresholds in 1 of 2 rows, first in row 1",
        "it says INT2, but the output runs from 0 to 6",
        "'t': labelled UINT2, but it holds 0 to 9",
        "'MultiThreshold_1'.*ambiguous",
        "unsupported op qonnx.custom_op.general.Mystery",
    ):
        assert re.search(wanted, found), wanted


def test_run_explains_a_nodes_name_and_saves_no_archive_as_text(cli, files):
    assert "the node of that name gives 'Quant_0_out'" in cli("run", "a.onnx", "--tensor", "Quant_0", status=2).stderr
    assert "arrays are saved as .npz" in cli("run", "a.onnx", "-i", "x.npy", "-o", "y.csv", status=2).stderr
    assert "arrays are saved as .npz" in cli("verify", "a.onnx", "b.onnx", "--save-input", "y.csv", status=2).stderr
    assert not Path("y.csv").exists()
