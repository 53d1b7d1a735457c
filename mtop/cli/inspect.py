"""`mtop inspect`."""

import math
from collections.abc import Iterator, Mapping, Sequence

import click
import numpy as np
import onnx_ir as ir
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mtop.analysis.facts import Facts
from mtop.analysis.summary import LayerSummary, labelled_inputs, layer_summaries
from mtop.graph.datatypes import bit_width, holds, label
from mtop.graph.load import load
from mtop.graph.values import attribute, constant, describe, origin, show_shape
from mtop.kernels.base import Array, MtopError, about, printable
from mtop.ops.axis import AmbiguousAxis
from mtop.ops.multithreshold import ThresholdNode
from mtop.ops.table import unsupported_ops
from mtop.runtime.lowering import lower
from mtop.verification.hardware import type_faults


def inspect(model: str, default_axis: int | None) -> None:
    loaded, problems = load(model, default_axis), dict[str | None, MtopError]()
    stated = {
        node.name: attribute(node, "out_dtype") or attribute(node, "outputDataType")
        for node in loaded.graph.all_nodes()
    }
    with about(model):
        flags = list(_flags_of_file(loaded))
        lower(loaded, problems)
        flags += map(str, problems.values())
        rows = []
        for node in loaded.graph.all_nodes():
            problem = problems.get(node.name)
            if (problem is None or isinstance(problem, AmbiguousAxis)) and (threshold := ThresholdNode.of(node)):
                rows.append(_row(threshold, ambiguous=problem is not None))
                flags += (f"{describe(node)}: {flag}" for flag in _flags(threshold, stated.get(origin(node)[0])))
        _make_opaque(loaded, problems)
        facts = Facts(labelled_inputs(loaded))
        flags += map(str, type_faults(loaded, facts))
        layers = [_layer_row(layer) for layer in layer_summaries(loaded, facts) if layer.node not in problems]
        ends = [_end("input", x) for x in loaded.graph.inputs] + [_end("output", y) for y in loaded.graph.outputs]
        _print(["", "name", "type", "shape", "label"], ends)
        if layers:
            _print(["layer", "op", "weight bits", "sums", "needs", "declares"], layers)
        if rows:
            _print(["threshold node", "op", "axis", "from", "channels", "steps", "range"], rows)
        click.echo("\n".join(f"! {printable(flag)}" for flag in flags) or "nothing to flag")
        if faults := [error for error in problems.values() if not isinstance(error, AmbiguousAxis)]:
            raise faults[0]


def _flags_of_file(model: ir.Model) -> Iterator[str]:
    yield from (f"unsupported op {text}" for text in unsupported_ops(model))
    for value in model.graph.inputs:
        if not value.uses() and not value.is_graph_output():
            yield f"input {value.name!r}: nothing reads it"
    for value in model.graph.initializers.values():
        if (data := constant(value)) is not None and not holds(label(value), data):
            yield f"tensor {value.name!r}: labelled {label(value)}, but it holds {_span(data)}"


def _make_opaque(model: ir.Model, problems: Mapping[str | None, MtopError]) -> None:
    """Keep the analysis from reading malformed nodes. Thresholds give the same levels on either axis."""
    for node in model.graph.all_nodes():
        if node.name in problems and not isinstance(problems[node.name], AmbiguousAxis):
            node.domain = "malformed"


def _layer_row(layer: LayerSummary) -> list[object]:
    if not math.isfinite(layer.high - layer.low):
        sums = "unbounded"
    else:
        sums = f"{layer.low:.0f} to {layer.high:.0f}" if layer.whole else f"real, {layer.low:g} to {layer.high:g}"
    return [layer.node, layer.op, layer.weight_bits or "-", sums, _bits(layer.needed), _bits(layer.declared)]


def _bits(datatype: str | None) -> str:
    bits = bit_width(datatype)
    return f"{bits} bit{'s' * (bits > 1)} ({datatype})" if bits else datatype or "-"


def _end(role: str, value: ir.Value) -> list[object]:
    return [
        role,
        value.name,
        value.dtype.name.lower() if value.dtype else "?",
        show_shape(value.shape),
        label(value) or "",
    ]


def _true_levels(threshold: ThresholdNode) -> Array | None:
    """The outputs that some finite input gives in some channel."""
    levels, table = None if threshold.node.outputs[0].type is None else threshold.levels(), threshold.table
    if levels is None or table is None:
        return levels
    return levels[(table == -np.inf).sum(axis=1).min() : (table < np.inf).sum(axis=1).max() + 1]


def _span(values: Array) -> str:
    return f"{float(values.min()):g} to {float(values.max()):g}"


def _row(threshold: ThresholdNode, ambiguous: bool) -> list[object]:
    axis, levels = None if ambiguous else threshold.axis(), _true_levels(threshold)
    name, op = origin(threshold.node)
    source = "ambiguous" if ambiguous else "the shape at run time" if axis is None else axis.source
    source = source if op == "MultiThreshold" else "hardware layers are channels-last"
    number = "any" if threshold.table_shape[0] == 1 else "?" if axis is None else axis.number
    return [
        name,
        op,
        number,
        source,
        *("?" if n is None else n for n in threshold.table_shape),
        "?" if levels is None else _span(levels),
    ]


def _flags(threshold: ThresholdNode, stated: str | None) -> Iterator[str]:
    table, levels = threshold.table, _true_levels(threshold)
    if table is not None:
        kinds = {
            "unsorted": table[:, 1:] < table[:, :-1],
            "infinite": np.isinf(table),
            "NaN": np.isnan(table),
        }
        for kind, found in kinds.items():
            if len(rows := np.flatnonzero(found.any(axis=1))):
                yield f"{kind} thresholds in {len(rows)} of {len(table)} rows, first in row {rows[0]}"
    for text in dict.fromkeys([stated, label(threshold.node.outputs[0])]):
        if levels is not None and not holds(text, levels):
            yield f"false datatype label: it says {text}, but the output runs from {_span(levels)}"


def _print(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=10_000).print(table, end="\n\n")  # never cut a name short
    click.echo()
