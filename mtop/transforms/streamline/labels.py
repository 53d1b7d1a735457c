"""The narrowest true datatype for each tensor of the result."""

import numpy as np
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.scaled import Scaled
from mtop.graph.datatypes import ANNOTATIONS, integer_range, label, set_label, smallest_datatype
from mtop.graph.values import constant, is_numeric
from mtop.kernels.base import Array
from mtop.ops.kinds import Move, Pool

FLOAT, BINARY, BIPOLAR = "FLOAT32", "BINARY", "BIPOLAR"
# FINN's products take one bit only as BIPOLAR, or in a count of equal bits.
_WIDER_FOR_PRODUCTS = {BINARY: "UINT2", "INT1": "INT2"}


def is_integer(value: ir.Value | None) -> bool:
    return value is not None and integer_range(label(value)) is not None


def annotate(value: ir.Value, key: str, text: object) -> None:
    value.meta[ANNOTATIONS] = {**value.meta.get(ANNOTATIONS, {}), key: str(text)}


def of_range(low: float, high: float) -> str:
    """For all the integers from one to the other."""
    return smallest_datatype(np.array([low, 0, high]))


def of_integers(data: Array) -> str:
    datatype = of_range(data.min(), data.max())
    return BIPOLAR if datatype == "INT2" and (np.abs(data) == 1).all() else datatype


def for_products(datatype: str) -> str:
    return _WIDER_FOR_PRODUCTS.get(datatype, datatype)


def of_held(held: Scaled) -> str:
    if not held.whole or (held.scale % 1).any() or (held.bias % 1).any():
        return FLOAT
    low, high = float(held.ideal[0].min()), float(held.ideal[1].max())
    is_odd = not (held.scale % 2).any() and (held.bias % 2).all()
    return BIPOLAR if is_odd and (low, high) == (-1, 1) else of_range(low, high)


def forget(model: ir.Model) -> None:
    """Drop what the file says of all but its inputs, since it may be false."""
    for value in (*model.graph.initializers.values(), *(y for node in model.graph for y in node.outputs)):
        value.meta.pop(ANNOTATIONS, None)


def label_rest(model: ir.Model, facts: Facts, written: set[ir.Node]) -> None:
    """Label the integers that have no label yet. The `written` nodes are integer arithmetic, however large."""
    for node in model.graph:
        kind = facts.kind(node)
        keeps_values = (isinstance(kind, Move) and kind.fill is None) or (isinstance(kind, Pool) and kind.picks_one)
        for y in node.outputs:
            if label(y) is not None or y.const_value is not None or not is_numeric(y):
                continue
            if keeps_values and node.inputs[0] is not None and is_integer(node.inputs[0]):
                set_label(y, label(node.inputs[0]))
            elif (node in written or facts[y].exact) and (datatype := of_held(facts[y])) != FLOAT:
                set_label(y, datatype)
        if node in written and not isinstance(kind, Move | Pool) and is_integer(node.outputs[0]):
            for x in node.inputs:
                if x is not None and label(x) is None and (data := constant(x)) is not None:
                    set_label(x, smallest_datatype(data))
