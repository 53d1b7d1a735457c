"""The types that layers state are noted on the tensors that must fit them."""

import numpy as np
import pytest

from mtop.graph.edit import Editor
from mtop.graph.load import load
from mtop.graph.values import values_by_name
from mtop.ops.finn.declared import Declared, declared, unsorted_row
from mtop.runtime.lowering import lower
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from tests.helpers import assert_same, one_node
from tests.ops.finn.cases import CASES, FINN, TAPS, T, W, X


def lowered(model):
    result = load(model)
    lower(result)
    return result


def notes(model):
    return {note: name for name, value in values_by_name(model).items() for note in declared(value)}


def test_each_type_of_a_product_is_on_its_tensor():
    found = notes(lowered(CASES["mvau"].model("hls", accDataType="INT9")[0]))
    assert found.pop(Declared("n", "MVAU_hls", "accumulator", "accDataType", "INT9"))
    assert found == {
        Declared("n", "MVAU_hls", "input", "inputDataType", "UINT4"): "x",
        Declared("n", "MVAU_hls", "weights", "weightDataType", "INT3"): "p0",
        Declared("n", "MVAU_hls", "output", "outputDataType", "INT2"): "y0",
    }


@pytest.mark.parametrize(
    ("name", "stated", "datatype", "sums"),
    [
        ("mvau", {"accDataType": "INT9"}, "INT9", X @ W),
        ("bipolar mvau", {"accDataType": "UINT3"}, "UINT3", CASES["xnor mvau"].wanted[0]),
        ("vvau", {"accDataType": "INT8"}, "INT8", CASES["interleaved vvau"].wanted[0]),
        ("shifting pool", {"AccumBits": 6}, "UINT6", TAPS.sum(axis=3)),
        ("average pool", {"AccumBits": 6}, "INT6", TAPS.sum(axis=3) - 32),
    ],
)
def test_the_accumulator_is_in_the_hardwares_units(name, stated, datatype, sums):
    model, feeds = CASES[name].model(**stated)
    network = Network.of(model)
    ((note, tensor),) = ((note, name) for note, name in notes(network.model).items() if note.role == "accumulator")
    assert note.datatype == datatype
    assert_same(Program(network, ["x"], [tensor]).run(feeds)[0], sums)


@pytest.mark.parametrize(("name", "stated"), [("mvau", {}), ("bare mvau", {"accDataType": "INT2"})])
def test_no_accumulator_is_noted_unless_stated_and_used(name, stated):
    assert {note.role for note in notes(lowered(CASES[name].model(**stated)[0]))} == {"input", "weights", "output"}


def test_each_iteration_of_a_loop_keeps_its_notes():
    values = values_by_name(lowered(CASES["loop"].model()[0])).values()
    assert sum(note.role == "thresholds" for value in values for note in declared(value)) == 3


def test_notes_survive_replacement():
    model = lowered(CASES["mvau"].model()[0])
    old, editor = model.graph.outputs[0], Editor(model).at(None)
    new = editor.replace(old, editor.op("Neg", model.graph.inputs[0]))
    assert declared(new) == [Declared("n", "MVAU", "output", "outputDataType", "INT2")]


@pytest.mark.parametrize(("form", "rows", "wanted"), [("rtl", [], None), ("rtl", [2, 4], 2), ("hls", [2], None)])
def test_the_first_unsorted_row_of_an_rtl_layer_is_known(form, rows, wanted):
    table = T.copy()
    table[rows] = np.float32([3, 2, 1])
    model = lowered(one_node(f"Thresholding_{form}", X, table, domain=f"{FINN}.{form}")[0])
    assert unsorted_row(model.graph.outputs[0].producer()) == wanted
