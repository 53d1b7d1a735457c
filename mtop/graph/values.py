"""Questions about values and nodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.kernels.base import Array, DType, MtopError

Dims = tuple[int | None, ...]
NUMBER_TYPES = "?bBhHiIlLqQefd"  # numpy's letters for the types that it shares with ONNX
NUMBER_DTYPES = {ir.DataType.from_numpy(np.dtype(char)) for char in NUMBER_TYPES}
ORIGIN = "mtop.origin"  # a key in `node.meta`: the name and op of the user's node that this one stands for


def origin(node: ir.Node) -> tuple[str, str]:
    name, op_type = node.meta.get(ORIGIN, (node.name, node.op_type))
    return name, op_type


def describe(node: ir.Node) -> str:
    return "node {!r} ({})".format(*origin(node))


def name_of(value: ir.Value) -> str:
    return value.name or ""


def constant(value: ir.Value | None) -> Array | None:
    """The data of a value that is known before the graph runs."""
    if value is None or value.const_value is None:
        return None
    try:
        return value.const_value.numpy()
    except (ValueError, TypeError, AssertionError) as error:
        raise MtopError(f"tensor {value.name!r}: its data does not fit its type and shape ({error})") from error


def dims(value: ir.Value) -> Dims | None:
    """The shape, with None for each unknown length; None if even the rank is unknown."""
    return None if value.shape is None else tuple(n if isinstance(n, int) else None for n in value.shape.dims)


def static_shape(value: ir.Value) -> tuple[int, ...] | None:
    shape: Any = dims(value)
    return None if shape is None or None in shape else shape


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else value.shape.rank()


def dtype_of(value: ir.Value) -> DType:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        raise MtopError(f"the type of tensor {value.name!r} is unknown")
    return value.type.dtype.numpy()


def is_numeric(value: ir.Value) -> bool:
    """Whether this is a tensor of a number type that numpy has."""
    return isinstance(value.type, ir.TensorType) and value.type.dtype in NUMBER_DTYPES


def show_shape(shape: Sequence[object] | ir.Shape | None) -> str:
    if shape is None:
        return "(unknown rank)"
    return "(" + ", ".join("?" if str(n) == "None" else str(n) for n in shape) + ")"


def operand(node: ir.Node, index: int) -> ir.Value:
    value = optional_operand(node, index)
    if value is None:
        raise MtopError(f"input {index} is missing")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def standard_op(node: ir.Node | None) -> str:
    """The op type of a node in the standard domain, else the empty string."""
    return node.op_type if node is not None and node.domain == "" else ""


def is_identity(node: ir.Node | None) -> bool:
    return standard_op(node) == "Identity"


def is_loop(node: ir.Node | None) -> bool:
    return standard_op(node) == "Loop"


def reads_only_shape(node: ir.Node | None) -> bool:
    return standard_op(node) in ("Shape", "Size")


def permutation(node: ir.Node | None) -> list[int] | None:
    """The `perm` of a Transpose. None for any other node, or if it is implicit and the rank is unknown."""
    if node is None or standard_op(node) != "Transpose":
        return None
    size = rank(operand(node, 0))
    perm = attribute(node, "perm", None if size is None else range(size)[::-1])
    return None if perm is None else list(perm)


def inverse(perm: Sequence[int]) -> list[int]:
    return [int(k) for k in np.argsort(perm)]


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads a value, unless it forks or is a graph output."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.data.values() if a.type == ir.AttributeType.GRAPH]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    yield graph
    for node in graph:
        for body in subgraphs(node):
            yield from all_graphs(body)


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the outer values that its subgraphs use."""
    values = [value for value in node.inputs if value is not None]
    for body in subgraphs(node):
        used = [*(value for inner in body for value in reads(inner)), *body.outputs]
        values += [value for value in used if value.graph is not body]
    return values


def values_by_name(model: ir.Model) -> dict[str, ir.Value]:
    """Every value, those of subgraphs too."""
    return {
        value.name: value
        for graph in all_graphs(model.graph)
        for value in (*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs))
        if value.name
    }
