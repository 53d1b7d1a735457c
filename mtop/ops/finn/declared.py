"""What the hardware is built for, noted on a lowered graph.

Expansions compute as if every type were wide enough. Each type that a layer states is kept on the tensor that must
fit it, for a check against the values that can reach that tensor.
"""

from typing import Literal, NamedTuple

import onnx_ir as ir

from mtop.graph.datatypes import DECLARED
from mtop.graph.values import origin
from mtop.ops.definition import Maybe, read_attributes

Role = Literal["input", "weights", "thresholds", "accumulator", "output"]
UNSORTED_ROW = "mtop.unsorted_row"  # a key in `node.meta`


class Declared(NamedTuple):
    """The layer `node` of type `op` holds a tensor as `datatype`, because its `attribute` says so."""

    node: str
    op: str
    role: Role
    attribute: str
    datatype: str


def declared(value: ir.Value) -> list[Declared]:
    """The types that a value of a lowered graph must fit."""
    return list(value.meta.get(DECLARED, ()))


def declare(value: ir.Value, layer: ir.Node, role: Role, attribute: str, datatype: str | None = None) -> ir.Value:
    """Note a type, if the layer states it. `datatype` is for an attribute that is not itself a type's name."""
    datatype = datatype or read_attributes(layer, {attribute: Maybe(str)})[attribute]
    if datatype:
        # A new list, because clones share the old one.
        value.meta[DECLARED] = [*declared(value), Declared(*origin(layer), role, attribute, datatype)]
    return value


def unsorted_row(node: ir.Node) -> int | None:
    """For a threshold node made from an RTL layer: the first row of that layer that does not ascend, if any."""
    row: int | None = node.meta.get(UNSORTED_ROW)
    return row
