"""`mtop inspect`."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
import numpy as np
import onnx_ir as ir
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mtop.analysis.activations import Activation, activations
from mtop.analysis.facts import Facts
from mtop.analysis.summary import LayerSummary, layer_summaries
from mtop.cli.progress import progress_bars
from mtop.graph.datatypes import bit_width, holds, label
from mtop.graph.load import load
from mtop.graph.values import attribute, constant, describe, name_of, origin, show_shape
from mtop.kernels.base import Array, MtopError, about, printable, replacing
from mtop.ops.axis import AmbiguousAxis
from mtop.ops.multithreshold import ThresholdNode
from mtop.ops.table import unsupported_ops
from mtop.runtime.files import files_name, read_arrays
from mtop.runtime.lowering import lower
from mtop.runtime.network import Network
from mtop.runtime.reach import reach
from mtop.runtime.samples import Samples
from mtop.runtime.session import TensorInfo
from mtop.verification.binding import belied_labels
from mtop.verification.hardware import type_faults
from mtop.verification.report import FORMAT_VERSION, as_plain_data
from mtop.verification.subject import assumption

Record = dict[str, Any]  # a row of a table, as the JSON has it


def inspect(model: str, inputs: Sequence[str], json_file: str | None, default_axis: int | None) -> None:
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
                rows.append(_threshold(threshold, ambiguous=problem is not None))
                flags += (f"{describe(node)}: {flag}" for flag in _flags(threshold, stated.get(origin(node)[0])))
        _make_opaque(loaded, problems)
        facts = Facts({x: assumption(x, label(x)) for x in loaded.graph.inputs})
        flags += map(str, type_faults(loaded, facts))
        quantizers = activations(loaded, facts)
        flags += (f"node {q.node!r} ({q.op}): no input changes its level" for q in quantizers if q.is_stuck)
        layers = [layer for layer in layer_summaries(loaded, facts) if layer.node not in problems]
        found: Record = {
            "version": FORMAT_VERSION,
            "model": model,
            "samples": 0,
            "inputs": [*map(_end, loaded.graph.inputs)],
            "outputs": [*map(_end, loaded.graph.outputs)],
            "layers": [*map(_layer, layers)],
            "thresholds": rows,
            "activations": [],
            "flags": flags,
        }
    if inputs:
        network = Network.of(model, default_axis)  # first, since it refuses what cannot run
        _add_reach(found, network, inputs, layers, quantizers)
    if json_file:
        with replacing(json_file) as scratch:
            scratch.write_text(json.dumps(as_plain_data(found), indent=2, allow_nan=False) + "\n", "utf-8")
    _show(found)
    if faults := [error for error in problems.values() if not isinstance(error, AmbiguousAxis)]:
        with about(model):
            raise faults[0]


def _add_reach(
    found: Record,
    network: Network,
    inputs: Sequence[str],
    layers: Sequence[LayerSummary],
    quantizers: Sequence[Activation],
) -> None:
    arrays = read_arrays(inputs, [name_of(value) for value in network.inputs])
    samples = Samples(network.inputs, arrays, files_name(inputs) or network.name)
    found["flags"] += belied_labels(network.model, samples)
    with progress_bars() as advance:
        reached = reach(network, samples, [layer.gauge for layer in layers], quantizers, advance)
    found["samples"] = reached.samples
    for record, sums in zip(found["layers"], reached.sums, strict=True):
        record["reached"] = sums and list(sums)
    for one, usage in zip(quantizers, reached.usages, strict=True):
        found["activations"].append({"node": one.node, "op": one.op, "levels": one.levels, **usage._asdict()})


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


def _layer(layer: LayerSummary) -> Record:
    return {
        "node": layer.node,
        "op": layer.op,
        "weight_bits": layer.weight_bits,
        "whole": layer.whole,
        "sums": [layer.low, layer.high],
        "reached": None,
        "needs": layer.needed,
        "declares": layer.declared,
    }


def _end(value: ir.Value) -> Record:
    return {
        "name": value.name,
        "type": value.dtype.name.lower() if value.dtype else None,
        "shape": None if value.shape is None else TensorInfo.of(value).shape,
        "label": label(value),
    }


def _true_levels(threshold: ThresholdNode) -> Array | None:
    """The outputs that some finite input gives in some channel."""
    levels, table = None if threshold.node.outputs[0].type is None else threshold.levels(), threshold.table
    if levels is None or table is None:
        return levels
    return levels[(table == -np.inf).sum(axis=1).min() : (table < np.inf).sum(axis=1).max() + 1]


def _span(values: Array) -> str:
    return f"{float(values.min()):g} to {float(values.max()):g}"


def _threshold(threshold: ThresholdNode, ambiguous: bool) -> Record:
    axis, levels = None if ambiguous else threshold.axis(), _true_levels(threshold)
    name, op = origin(threshold.node)
    source = "ambiguous" if ambiguous else "the shape at run time" if axis is None else axis.source
    source = source if op == "MultiThreshold" else "hardware layers are channels-last"
    channels, steps = threshold.table_shape
    return {
        "node": name,
        "op": op,
        "axis": None if channels == 1 or axis is None else axis.number,
        "axis_from": source,
        "channels": channels,
        "steps": steps,
        "range": None if levels is None else [float(levels.min()), float(levels.max())],
    }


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


def _show(found: Record) -> None:
    _print([_end_row(role, end) for role in ("input", "output") for end in found[f"{role}s"]])
    _print([_layer_row(layer, bool(found["samples"])) for layer in found["layers"]])
    _print([*map(_threshold_row, found["thresholds"])])
    _print([*map(_activation_row, found["activations"])])
    if found["samples"]:
        click.echo(f"ran {found['samples']:,} sample{'s' * (found['samples'] > 1)}")
    click.echo("\n".join(f"! {printable(flag)}" for flag in found["flags"]) or "nothing to flag")


def _end_row(role: str, end: Record) -> Record:
    shape = show_shape(end["shape"])
    return {"": role, "name": end["name"], "type": end["type"], "shape": shape, "label": end["label"] or ""}


def _layer_row(layer: Record, has_run: bool) -> Record:
    row = {"layer": layer["node"], "op": layer["op"], "weight bits": layer["weight_bits"] or "-"}
    row["sums"] = _sums(layer["sums"], layer["whole"])
    if has_run:
        row["reached"] = _sums(layer["reached"], layer["whole"]) if layer["reached"] else "-"
    return row | {"needs": _bits(layer["needs"]), "declares": _bits(layer["declares"])}


def _sums(ends: Sequence[float], whole: bool) -> str:
    low, high = ends
    if not math.isfinite(high - low):
        return "unbounded"
    return f"{low:.0f} to {high:.0f}" if whole else f"real, {low:g} to {high:g}"


def _bits(datatype: str | None) -> str:
    bits = bit_width(datatype)
    return f"{bits} bit{'s' * (bits > 1)} ({datatype})" if bits else datatype or "-"


def _threshold_row(node: Record) -> Record:
    return {
        "threshold node": node["node"],
        "op": node["op"],
        "axis": "any" if node["channels"] == 1 else node["axis"],
        "from": node["axis_from"],
        "channels": node["channels"],
        "steps": node["steps"],
        "range": node["range"] and _span(np.array(node["range"])),
    }


def _activation_row(node: Record) -> Record:
    return {
        "activation": node["node"],
        "op": node["op"],
        "levels used": f"{len(node['used'])} of {node['levels']}",
        "at top": f"{node['at_top']:.1%}",
        "channels": node["channels"],
        **{key: None if node[key] is None else len(node[key]) for key in ("dead", "saturated")},
    }


def _print(rows: Sequence[Record]) -> None:
    if not rows:
        return
    table = Table(*rows[0], box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("?" if cell is None else printable(str(cell))) for cell in row.values()))
    Console(width=10_000).print(table, end="\n\n")  # never cut a name short
    click.echo()
