"""Put a model in front of another, and recognise arithmetic that a step put in front of its integer input."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.scaled import Scaled
from mtop.graph import partitions
from mtop.graph.edit import Editor
from mtop.graph.load import QONNX
from mtop.graph.part import Part
from mtop.graph.values import dims, dtype_of, is_numeric, origin, show_shape, sole_reader
from mtop.kernels.base import Array, MtopError
from mtop.ops.kinds import Elementwise, Move, kind_of
from mtop.runtime.network import Network
from mtop.verification.binding import integer_label

_NODE = "pre"


def _inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in weights]


def prepend(pre: onnx.ModelProto, model: onnx.ModelProto, position: int = 0) -> None:
    """Make a model's input the output of `pre`, in place. That is inlined as if it were a partition."""
    sources, fed = _inputs(pre.graph), _inputs(model.graph)
    if (len(sources), len(pre.graph.output)) != (1, 1) or not fed:
        raise MtopError("preprocessing must have one input and one output, and goes before the first input")
    old, source = fed[position], sources[0]
    made, wanted = (ir.serde.deserialize_type_proto_for_shape(info.type) for info in (pre.graph.output[0], old))
    if made and wanted and made.is_static() and wanted.is_static() and made != wanted:
        raise MtopError(f"it gives the shape {show_shape(made)}, but the original takes {show_shape(wanted)}")
    name, inner = old.name, f"{old.name} (preprocessed)"
    partitions.rename(model.graph, {name: inner})
    old.CopyFrom(source)
    old.name = name
    for note in pre.graph.quantization_annotation:
        if note.tensor_name == source.name:
            model.graph.quantization_annotation.append(note)
            model.graph.quantization_annotation[-1].tensor_name = name
    node = onnx.helper.make_node(partitions.PARTITIONS[1], [name], [inner], _NODE, domain=QONNX)
    model.graph.node.insert(0, node)
    partitions.inline(model, None, lambda _: pre, {_NODE: Path(_NODE)})


def _leading(value: ir.Value) -> Iterator[ir.Value]:
    """An input, and each tensor that only straight lines and moves make of it."""
    yield value
    while (node := sole_reader(value)) is not None and len(node.outputs) == 1:
        kind = kind_of(node)
        is_move = isinstance(kind, Move) and (kind.keeps_order or kind.perm is not None)
        if not is_move and not (isinstance(kind, Elementwise) and kind.line is not None):
            return
        yield (value := node.outputs[0])


def _line(start: ir.Value, end: ir.Value) -> Array:
    """The distinct pairs of gain and offset from one tensor to the other."""
    held = Facts({start: Scaled()})[end]
    return np.unique(np.stack(np.broadcast_arrays(held.scale, held.bias), axis=-1).reshape(-1, 2), axis=0)


def newly_integer(ours: ir.Value, theirs: ir.Value) -> bool:
    def holds_integers(value: ir.Value) -> bool:
        return integer_label(value) is not None or (is_numeric(value) and dtype_of(value).kind != "f")

    return holds_integers(theirs) and not holds_integers(ours)


def added_arithmetic(original: Network, step: Network, position: int) -> tuple[onnx.ModelProto, list[str]] | None:
    """The step's leading nodes, and their names, if what follows them is the original's own leading arithmetic."""
    ours, theirs = list(_leading(original.inputs[position])), list(_leading(step.inputs[position]))
    wanted, everything = _line(ours[0], ours[-1]), _line(theirs[0], theirs[-1])

    def is_wanted(line: Array) -> bool:
        return line.shape == wanted.shape and np.allclose(line, wanted, 1e-6, 0)

    for k, value in enumerate(theirs[1:] if not is_wanted(everything) else (), 1):
        if value.dtype == ours[0].dtype and is_wanted(_line(value, theirs[-1])):
            sizes = (np.prod([n or 1 for n in dims(tensor) or ()]) for tensor in (value, ours[0]))
            if dims(value) == dims(ours[0]) or len(set(sizes)) == 1:
                names = [origin(tensor.producer())[0] for tensor in theirs[1 : k + 1]]  # type: ignore[arg-type]
                return _as_model(step, theirs[0], value, ours[0]), names
    return None


def _as_model(step: Network, start: ir.Value, end: ir.Value, like: ir.Value) -> onnx.ModelProto:
    """From the step's input to a tensor of the shape that the original takes."""
    if dims(end) != dims(like):
        end = Editor(step.model).at(None).reshape(end, [n or -1 for n in dims(like) or ()])
    return Part(step.model, [start], [end]).proto(keep_names=True)
