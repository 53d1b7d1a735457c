"""The cache of compiled kernels, each test in new processes with a folder of its own."""

import os
import pty
import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.helpers import ROOT, python

CALL = """
    import sys, numpy as np, mtop
    x = np.arange(300).astype(sys.argv[1])
    assert (mtop.multithreshold(x, np.float32([9, 99])) == (x >= 9) * 1 + (x >= 99)).all()
"""


def ages(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.iterdir()}


def test_parallel_first_runs_compile_only_what_they_need_and_only_once(tmp_path):
    def call(dtype):
        python(CALL, dtype, MTOP_CACHE_DIR=str(tmp_path))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, ["float32", "float64"] * 2))
    before = ages(tmp_path)
    assert len(before) == 4  # a search and a preparation for each dtype
    call("float32")
    assert ages(tmp_path) == before


def test_a_damaged_file_is_rebuilt(tmp_path):
    python(CALL, "float32", MTOP_CACHE_DIR=str(tmp_path))
    first, second = tmp_path.iterdir()
    first.write_bytes(first.read_bytes()[:-9])
    second.write_bytes(b"")
    python(CALL, "float32", MTOP_CACHE_DIR=str(tmp_path))
    assert second.stat().st_size > 0


def test_an_unwritable_folder_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert python(CALL, "float32", MTOP_CACHE_DIR=str(tmp_path / "file" / "cache")).stderr == ""


def test_a_terminal_shows_compiling_and_only_that(tmp_path):
    ours, theirs = pty.openpty()
    terminal = f"os.open({os.ttyname(theirs)!r}, os.O_WRONLY | os.O_NOCTTY)"
    code = f"\n    import os; os.dup2({terminal}, 2){CALL}    os.write(2, b'|')"
    for _ in range(2):
        python(code, "float32", MTOP_CACHE_DIR=str(tmp_path))
    shown = b""
    while shown.count(b"|") < 2:
        shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"compiling kernel 2" in shown
    assert shown.endswith(b"\r\x1b[K||")


def test_an_edit_to_a_helper_is_noticed(tmp_path):
    shutil.copytree(ROOT / "mtop", tmp_path / "mtop")
    code = f"\n    import sys; sys.path.insert(0, {str(tmp_path)!r}){CALL}"
    python(code, "float32", MTOP_CACHE_DIR=str(tmp_path / "cache"))
    helper = tmp_path / "mtop" / "kernels" / "jit" / "vectors.py"
    helper.write_text(helper.read_text().replace('fcmp_ordered(">="', 'fcmp_ordered(">"'))
    assert "AssertionError" in python(code, "float32", check=False, MTOP_CACHE_DIR=str(tmp_path / "cache")).stderr
