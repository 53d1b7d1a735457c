"""Check the types that hardware layers declare against the values that can reach them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.scaled import Scaled
from mtop.graph.datatypes import holds, integer_range, label, smallest_datatype
from mtop.graph.values import constant, is_numeric, origin
from mtop.kernels.base import Array
from mtop.ops.finn.declared import declared, unsorted_row

_SUBJECTS = {
    "input": "its input",
    "weights": "its weights",
    "thresholds": "its thresholds",
    "accumulator": "its sums",
    "output": "its output",
}


class TypeFault(NamedTuple):
    node: str
    op: str
    kind: str  # type or unsorted
    text: str

    def __str__(self) -> str:
        return f"node {self.node!r} ({self.op}): {self.text}"


def _extremes(value: ir.Value, facts: Facts) -> Array | None:
    """Values that a tensor can hold, among them its least, its greatest and a fraction if any. None if unknown."""
    if (data := constant(value)) is not None:
        return data
    held = facts[value]
    if not np.isfinite(held.high - held.low).all():
        return None
    low, high = held.ideal
    if not held.whole:
        return np.array([low.min(), high.max(), low.min() + 0.5])
    found = np.concatenate([array.ravel() for array in (low, high, np.minimum(low + np.abs(held.scale), high))])
    # Scales that cancel leave whole numbers, up to rounding.
    return np.where(np.abs(found - np.rint(found)) <= 1e-6 * np.abs(found), np.rint(found), found)


def _misfit(values: Array, datatype: str) -> str | None:
    if holds(datatype, values):
        return None
    span, needed = f"{float(values.min()):.10g} to {float(values.max()):.10g}", smallest_datatype(values)
    return f"{span}, not all whole numbers" if needed == "FLOAT32" else f"{span}, which needs {needed}"


def _tensors(model: ir.Model) -> Iterator[ir.Value]:
    """In running order, with each constant in front of its first reader."""
    used = (value for node in model.graph.all_nodes() for value in (*node.inputs, *node.outputs))
    return (value for value in dict.fromkeys(used) if value is not None and is_numeric(value))


def _is_any_integer(held: Scaled, value: ir.Value) -> bool:
    """Whether nothing but its tensor's type limits it, as for an index that has no label."""
    return held.span == Scaled.of_dtype(value.dtype.numpy()).span and value.dtype.itemsize > 2  # type: ignore[union-attr]


def type_faults(model: ir.Model, facts: Facts) -> list[TypeFault]:
    """For a lowered model. A tensor that nothing bounds, such as an input without a label, proves no fault."""
    faults = []
    for value in _tensors(model):
        node = value.producer()
        if node is not None and (row := unsorted_row(node)) is not None:
            text = f"row {row} of its thresholds does not ascend, and the RTL layer does a binary search"
            faults.append(TypeFault(*origin(node), "unsorted", text))
        stated = [one for one in declared(value) if integer_range(one.datatype)]
        values = _extremes(value, facts) if stated else None
        if values is None or (value.const_value is None and _is_any_integer(facts[value], value)):
            continue
        for one in stated:
            if misfit := _misfit(values, one.datatype):
                text = f"{one.attribute} is {one.datatype}, but {_SUBJECTS[one.role]} can be {misfit}"
                faults.append(TypeFault(one.node, one.op, "type", text))
    return list(dict.fromkeys(faults))


def false_labels(model: ir.Model, facts: Facts) -> Iterator[str]:
    """Integer labels that do not hold their tensor's range. No hardware is built from those yet."""
    for value in _tensors(model):
        datatype = label(value)
        if datatype and integer_range(datatype) and not value.is_graph_input():
            values = _extremes(value, facts)
            if values is not None and values.size and (misfit := _misfit(values, datatype)):
                yield f"tensor {value.name!r} is labelled {datatype}, but can be {misfit}"
