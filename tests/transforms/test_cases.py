"""The graphs in `cases/`, which other tools get wrong, keep their right values through every pass."""

import json
import re

import numpy as np
import onnx
import pytest

import mtop
from mtop.transforms.pipeline import PASSES
from tests.helpers import ROOT, assert_same

CASES = sorted((ROOT / "tests" / "cases").glob("*.onnxtxt"))


@pytest.mark.parametrize("passes", [[], None, *([name] for name in PASSES)], ids=str)
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, passes):
    values, axis = json.loads(path.with_suffix(".json").read_text()), 1 if path.stem == "mt-rank3-no-layout" else None
    model = path if passes == [] else mtop.transform(path, passes, default_axis=axis)
    if passes != []:
        onnx.checker.check_model(model, full_check=True)
    session = mtop.Session(model, default_axis=axis)
    assert [info.name for info in session.get_outputs()] == list(values["expected"])
    for found, wanted in zip(session.run(None, values["inputs"]), values["expected"].values(), strict=True):
        assert_same(found, np.float32(wanted))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_command_verifies_and_writes(path, cli):
    found = cli("transform", path, "-o", "out.onnx", "--default-axis", 1).stdout
    changed = re.search(r"\d changes?\n", found)
    assert ("outputs identical" if changed else "nothing was checked") in found
