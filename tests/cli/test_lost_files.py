"""No command destroys a file that it reads, or leaves one unwritten or half written."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.helpers import ROOT, assert_same, graph, python, run

X = np.random.default_rng(0).integers(-9, 9, (3, 512)).astype(np.float32)


def parent_of(child):
    node = f'finn.custom_op.fpgadataflow.StreamingDataflowPartition <model = "/elsewhere/{child}">'
    return graph(f"(float[1,512] x) => (float[1,512] y) {{ y = {node} (x) }}")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def files(cli):
    def adding(w):
        return graph("(float[1,512] x) => (float[1,512] y) { y = Add(x, w) }", w=w)

    Path("steps").mkdir()
    for name in ("a.onnx", "b.onnx", "steps/1.onnx"):
        onnx.save(adding(X[0]), name)
    onnx.save(adding(X[1]), "other.onnx")
    onnx.save(adding(X[0]), "split.onnx", save_as_external_data=True, location="weights.bin")
    onnx.save(adding(X[0]), "steps/2.onnx", save_as_external_data=True, location="2.bin")
    onnx.save(parent_of("split.onnx"), "middle.onnx")
    onnx.save(parent_of("middle.onnx"), "parent.onnx")
    shutil.copy("a.onnx", "model.bak")
    np.savez("d.npz", x=X)
    np.savez("e.npz", y=X + X[0])
    np.savez("labels.npz", [0, 1, 2])
    Path("soft.npz").symlink_to("d.npz")
    os.link("d.npz", "hard.npz")
    Path("here").symlink_to(".")


REFUSED = {
    "run a.onnx -i d.npz -o d.npz": "the input d.npz",
    "run a.onnx -i d.npz -o soft.npz": "the input d.npz",
    "run a.onnx -i soft.npz -o here/d.npz": "the input soft.npz",
    "run a.onnx -i d.npz -o hard.npz": "the input d.npz",
    "run a.onnx -i d.npz --labels labels.npz -o labels.npz": "the input labels.npz",
    "run a.onnx -o a.onnx": "the input a.onnx",
    "run a.onnx -o b.onnx": "overwrite a model",
    "run a.onnx -o model.bak": "overwrite a model",
    "run split.onnx -o weights.bin": "part of the model split.onnx",
    "run parent.onnx -o weights.bin": "part of the model parent.onnx",
    "verify a.onnx b.onnx -i d.npz --save-input d.npz": "the input d.npz",
    "verify a.onnx -i d.npz --expected e.npz --html e.npz": "the input e.npz",
    "verify --json other.onnx a.onnx b.onnx": "overwrite a model",
    "verify a.onnx b.onnx --pre split.onnx --json weights.bin": "part of the model split.onnx",
    "verify steps --json steps/1.onnx": "overwrite a model",
    "verify steps --json steps/2.bin": "part of the model steps/2.onnx",
    "verify a.onnx b.onnx --json r --html here/r": "another output",
    "verify a.onnx b.onnx --json hard.npz --save-input d.npz": "another output",
    "verify a.onnx b.onnx --json r.json --html missing/r.html": "folder does not exist",
    "verify a.onnx b.onnx --json steps": "not a regular file",
    "transform a.onnx -i d.npz -o d.npz": "the input d.npz",
    "transform split.onnx -o weights.bin": "part of the model split.onnx",
    "transform parent.onnx -o split.onnx": "part of the model parent.onnx",
}


@pytest.mark.parametrize("command", REFUSED)
def test_an_output_that_would_lose_a_file_is_refused(cli, files, command):
    before, result = contents(), cli(*command.split(), status=2)
    assert REFUSED[command] in result.stderr
    assert (result.stdout, contents()) == ("", before)


def test_earlier_results_may_be_replaced(cli, files):
    for _ in range(2):
        cli("run", "parent.onnx", "-i", "d.npz", "-o", "out.npz")
        cli("verify", "steps", "--json", "steps/r.json", "--html", "r.html")
        cli("transform", "other.onnx", "-o", "b.onnx")
    assert_same(run("b.onnx", x=X)[0], X + X[1])


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_a_model_that_is_transformed_in_place_keeps_its_permissions(cli, files, mode):
    Path("split.onnx").chmod(mode)
    cli("transform", "split.onnx", "-o", "split.onnx")
    assert [path.stat().st_mode & 0o777 for path in Path().glob("split.onnx*")] == [mode, mode]


def test_external_data_goes_beside_the_target_of_a_link(cli, files):
    Path("link.onnx").symlink_to("steps/target.onnx")
    cli("transform", "split.onnx", "-o", "link.onnx")
    assert Path("link.onnx").is_symlink()
    assert_same(run("steps/target.onnx", x=X)[0], X + X[0])


@pytest.mark.parametrize(
    ("command", "status", "written"),
    [
        ("transform a.onnx -o t.onnx", 0, ["t.onnx"]),
        ("verify a.onnx other.onnx --json r.json --save-input f.npz", 1, ["f.npz", "r.json"]),
        ("inspect a.onnx", 0, []),
        ("inspect missing.onnx", 2, []),
        ("--help", 0, []),
    ],
)
def test_a_closed_pipe_changes_neither_files_nor_status(files, command, status, written):
    before, (reader, writer) = contents(), os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        arguments, environment = [sys.executable, "-m", "mtop", *command.split()], {"PYTHONPATH": str(ROOT)}
        assert subprocess.run(arguments, stdout=pipe, stderr=pipe, env=os.environ | environment).returncode == status
    assert sorted(map(str, contents().keys() - before.keys())) == written
    assert "r.json" not in written or json.loads(Path("r.json").read_text())["verdict"] == "different"


@pytest.mark.parametrize(
    ("number", "before", "status"),
    [(signal.SIGTERM, "SIG_DFL", 143), (signal.SIGHUP, "SIG_DFL", 129), (signal.SIGHUP, "SIG_IGN", 0)],
)
def test_a_signal_leaves_no_unfinished_file(files, tmp_path, number, before, status):
    code = f"""
        import glob, os, signal, sys
        from mtop.cli import main
        from mtop.runtime.session import Session

        def stream(*arguments, original=Session.stream):
            assert glob.glob(".*.part")
            signal.raise_signal({number:d})
            return original(*arguments)

        Session.stream = stream
        signal.signal({number:d}, signal.{before})
        os.chdir(sys.argv[1])
        main(["run", "a.onnx", "-i", "d.npz", "-o", "out.npz"])
    """
    assert python(code, tmp_path, check=False).returncode == status
    assert (list(Path().glob(".*.part")), Path("out.npz").exists()) == ([], status == 0)
