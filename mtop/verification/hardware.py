"""Check the types that hardware layers declare against the values that can reach them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.scaled import Scaled
from mtop.graph.datatypes import fixed_point, holds, integer_range, label, smallest_datatype
from mtop.graph.values import constant, is_numeric, origin
from mtop.kernels.base import Array, about
from mtop.ops.finn.declared import declared, unsorted_row
from mtop.runtime.network import Network
from mtop.verification.binding import integer_label
from mtop.verification.report import Difference, Report
from mtop.verification.subject import assumption

_SHOWN_NOTES = 3  # of one kind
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
    span = f"{float(values.min()):.10g} to {float(values.max()):.10g}"
    if limits := fixed_point(datatype):  # only the range: the bits of a fraction are for the user to choose
        return None if limits[0] <= values.min() and values.max() <= limits[1] else span
    if holds(datatype, values):
        return None
    needed = smallest_datatype(values)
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
        stated = [one for one in declared(value) if integer_range(one.datatype) or fixed_point(one.datatype)]
        values = _extremes(value, facts) if stated else None
        if values is None or not values.size or (value.const_value is None and _is_any_integer(facts[value], value)):
            continue
        for one in stated:
            if misfit := _misfit(values, one.datatype):
                text = f"{one.attribute} is {one.datatype}, but {_SUBJECTS[one.role]} can be {misfit}"
                faults.append(TypeFault(one.node, one.op, "type", text))
    return list(dict.fromkeys(faults))


def _false_labels(model: ir.Model, facts: Facts) -> Iterator[str]:
    """Integer labels that do not hold their tensor's range. No hardware is built from those yet."""
    for value in _tensors(model):
        datatype = label(value)
        if datatype and integer_range(datatype) and not value.is_graph_input():
            values = _extremes(value, facts)
            if values is not None and values.size and (misfit := _misfit(values, datatype)):
                yield f"tensor {value.name!r} is labelled {datatype}, but can be {misfit}"


class DeclaredTypes(NamedTuple):
    """What is wrong with the types of one graph."""

    faults: list[TypeFault]
    false_labels: list[str]

    @classmethod
    def of(cls, network: Network, assumed: Sequence[Scaled] | None = None) -> "DeclaredTypes":
        """Hardware is built for its own input's label, where what is `assumed` says nothing narrower."""
        held = {value: assumption(value, integer_label(value)) for value in network.inputs}
        for value, given in zip(network.inputs, assumed or (), strict=False):
            if not integer_label(value) or (given.whole and given.span[1] <= 2**31):
                held[value] = given
        facts = network.facts.assuming(held)
        with about(network.name):
            return cls(type_faults(network.model, facts), list(_false_labels(network.model, facts)))

    def add_to(self, report: Report) -> None:
        self.add_faults_to(report)
        report.notes += _first_few(self.false_labels)

    def add_faults_to(self, report: Report, of_original: bool = False) -> None:
        """One becomes the cause, unless the report has a difference elsewhere. The others become notes."""
        if not self.faults:
            return
        side, whose = ("original", " of the original") if of_original else ("transformed", "")
        rows = {getattr(layer, side): k for k, layer in reversed(list(enumerate(report.layers)))}
        for layer in (report.layers[rows[fault.node]] for fault in self.faults if fault.node in rows):
            layer.proved, layer.status = False, "different"
        blamed = getattr(report.first, side, None)
        first, others = next((fault for fault in self.faults if fault.node == blamed), self.faults[0]), self.faults
        if report.verdict != "different" or first.node == blamed:
            k, others = rows.get(first.node), [fault for fault in self.faults if fault is not first]
            names = (first.node,) * 2 if k is None else (report.layers[k].original, report.layers[k].transformed)
            report.fail(Difference(*names, f"a hardware {first.op}{whose}", first.kind, first.text, k))
        report.proved = False
        report.notes += _first_few([f"{'in the original, ' * of_original}{fault}" for fault in others])


def _first_few(notes: Sequence[str]) -> list[str]:
    more = len(notes) - _SHOWN_NOTES
    return [*notes[:_SHOWN_NOTES], *[f"and {more} more of that kind"] * (more > 0)]
