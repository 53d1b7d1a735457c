"""Where the sign of a zero could be seen."""

import enum

import onnx_ir as ir

from mtop.graph.values import is_numeric, reads_only_shape, standard_op, subgraphs
from mtop.ops import table
from mtop.ops.kinds import Elementwise, Rowwise, elementwise, kind_of
from mtop.ops.multithreshold import MULTITHRESHOLD
from mtop.ops.quantizers import BIPOLAR_QUANT


class Reach(enum.IntEnum):
    NOWHERE = 0
    OUTPUT = 1  # as the sign of a zero
    DIVISOR = 2  # as the sign of an infinity


def zero_sign_reach(graph: ir.Graph) -> dict[str | None, Reach]:
    """By tensor name, since rewrites keep names. A tensor that is not listed may reach anything."""
    reach: dict[str | None, Reach] = {}
    for node in reversed(list(graph.all_nodes())):
        for value in node.outputs:
            if value.const_value is not None:
                continue
            own = Reach.NOWHERE
            if value.is_graph_output():
                own = Reach.OUTPUT if value.graph is graph else Reach.DIVISOR
            reach[value.name] = max([own, *(_through(reader, index, reach) for reader, index in value.uses())])
    return reach


def _through(node: ir.Node, index: int, reach: dict[str | None, Reach]) -> Reach:
    settled = _at_standard_op(node, index) if standard_op(node) else _at_custom_op(node, index)
    if settled is not None:
        return settled
    return max(reach.get(value.name, Reach.DIVISOR) for value in node.outputs)


def _at_standard_op(node: ir.Node, index: int) -> Reach | None:
    """None if the node only passes the sign on."""
    if reads_only_shape(node):
        return Reach.NOWHERE
    if subgraphs(node) or node.op_type == "BitCast" or _is_quantizer_operand(node, index):
        return Reach.DIVISOR
    kind = kind_of(node)
    if isinstance(kind, Elementwise):
        if index in kind.function.poles:
            return Reach.DIVISOR
        return Reach.NOWHERE if kind.function.ignores_zero_sign else None
    if isinstance(kind, Rowwise):
        gives_only_indices = kind.does == "ranking" and len(node.outputs) == 1
        return Reach.NOWHERE if kind.does == "softmax" or gives_only_indices else None
    of_unknown_types = not all(value is None or is_numeric(value) for value in (*node.inputs, *node.outputs))
    return Reach.DIVISOR if of_unknown_types and node.op_type in elementwise.READERS else None


def _at_custom_op(node: ir.Node, index: int) -> Reach | None:
    if MULTITHRESHOLD.defines(node) or (BIPOLAR_QUANT.defines(node) and index == 0):
        return Reach.NOWHERE
    divides = _is_quantizer_operand(node, index) or node.op_type.startswith("ElementwiseDiv")
    return Reach.DIVISOR if divides or subgraphs(node) or table.definition(node) is None else None


def _is_quantizer_operand(node: ir.Node, index: int) -> bool:
    return index > 0 and "Quant" in node.op_type
