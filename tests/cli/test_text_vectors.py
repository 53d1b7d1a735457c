"""Inputs, labels and expected outputs as text, and other flat rows."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import mtop
from mtop.runtime.files import read_one_array
from tests.helpers import assert_same, graph

X = np.random.default_rng(0).standard_normal((4, 2, 3), np.float32)
ROWS = X.reshape(4, 6)


@pytest.fixture
def model(cli):
    onnx.save(graph("(float[1,2,3] x) => (y) { f = Flatten(x) y = Neg(f) }"), "m.onnx")


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("dat", " "), ("TXT", "\t")])
def test_inputs_labels_and_expected_outputs(cli, model, suffix, delimiter, count):
    for name, array in {"x": ROWS, "y": -ROWS, "labels": ROWS.argmin(axis=1)}.items():
        np.savetxt(f"{name}.{suffix}", array[:count], delimiter=delimiter)
    assert "100.00%" in cli("run", "m.onnx", "-i", f"x.{suffix}", "--labels", f"labels.{suffix}", "-o", "y.npz").stdout
    assert_same(np.load("y.npz")["y"], -ROWS[:count])
    assert "IDENTICAL" in cli("verify", "m.onnx", "-i", f"x.{suffix}", "--expected", f"y.{suffix}").stdout
    cli("verify", "m.onnx", "m.onnx", "-i", f"x.{suffix}")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("x.csv", b'\xef\xbb\xbf"1", 2.5\r\n\r\n-3,+4E0'),
        ("x.csv", b"1,2.5\r-3,4\r"),
        ("x.dat", b" 1  2.5 \n-3\t4 \n\n"),
    ],
)
def test_other_spellings(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_one_array(tmp_path / name).tolist() == [[1, 2.5], [-3, 4]]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.csv", b"a,b\n1,2\n", "line 1: could not convert string 'a' to float64, column 1; a .csv file must"),
        ("x.csv", b" \n\n1,2\n3,\n5,6\n", "line 4: could not convert string '' to float64, column 2;"),
        ("x.csv", b"1,2\n#N/A,4\n", "line 2: could not convert string '#N/A'"),
        ("x.csv", b"0,1,2,3,4,5\n.5,.5,.5,.5,.5,.5\n", "like the header that pandas writes"),
        ("x.csv", b"1,5;2,5\n", "line 1: could not convert string '5;2'"),
        ("x.dat", b"1 2\n\n3\n4 5\n", "line 3: the number of columns changed from 2 to 1; a .dat file"),
        ("x.txt", b"1,2\n", "spaces between numbers"),
        ("x.txt", "1 2".encode("utf-16"), "must be UTF-8"),
        ("x.txt", b"\n", "it holds no numbers"),
        ("x.dat", b"1 2 3 4 5\n", "a flat row must hold 6 numbers"),
        ("x.tsv", b"1\t2\t3\t4\t5\t6\n", "text must be named .csv, .dat or .txt"),
    ],
)
def test_bad_text_is_placed(cli, model, name, data, message):
    Path(name).write_bytes(data)
    error = cli("run", "m.onnx", "-i", name, status=2).stderr
    assert error.startswith(f"mtop: error: {name}: ")
    assert message in error


@pytest.mark.parametrize(
    ("declared", "rows"), [("1,2,3", (4, 6)), ("N,2,3", (4, 6)), ("2,2,3", (4, 6)), ("2,2,3", (2, 12)), ("4,2,3", 24)]
)
def test_flat_rows_fill_an_input(declared, rows):
    session = mtop.Session(graph(f"(float[{declared}] x) => (y) {{ y = Neg(x) }}"))
    assert_same(session.run(None, {"x": X.reshape(rows)})[0], -X)


def test_the_only_array_of_an_npz_has_any_key(cli, model):
    np.savez("x.npz", images=ROWS)
    np.savez("y.npz", scores=-ROWS)
    cli("verify", "m.onnx", "-i", "x.npz", "--expected", "y.npz")
