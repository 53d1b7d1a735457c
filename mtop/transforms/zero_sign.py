"""Where the sign of a zero could be seen."""

import enum

import onnx_ir as ir

from mtop.graph.values import standard_op, subgraphs
from mtop.ops import table
from mtop.ops.multithreshold import MULTITHRESHOLD
from mtop.ops.quantizers import BIPOLAR_QUANT

_BLIND = ("Abs", "Shape", "Size", "Equal", "Less", "Greater", "Exp", "Sigmoid", "Softmax", "ArgMax", "ArgMin")
_TELLING = ("Reciprocal", "Pow", "BitCast")


class Reach(enum.IntEnum):
    NOWHERE = 0
    OUTPUT = 1  # as the sign of a zero
    DIVISOR = 2  # as the sign of an infinity


def zero_sign_reach(graph: ir.Graph) -> dict[str | None, Reach]:
    """By tensor name, since rewrites keep names. A tensor that is not listed may reach anything."""
    reach: dict[str | None, Reach] = {}
    for node in reversed(list(graph.all_nodes())):
        for value in node.outputs:
            own = (
                Reach.NOWHERE
                if not value.is_graph_output()
                else Reach.OUTPUT
                if value.graph is graph
                else Reach.DIVISOR
            )
            reach[value.name] = max([own, *(_through(reader, index, reach) for reader, index in value.uses())])
    return reach


def _through(node: ir.Node, index: int, reach: dict[str | None, Reach]) -> Reach:
    op = standard_op(node)
    if op in _BLIND or MULTITHRESHOLD.defines(node) or (BIPOLAR_QUANT.defines(node) and index == 0):
        return Reach.NOWHERE
    if op in _TELLING or subgraphs(node) or (index > 0 and (op == "Div" or "Quant" in node.op_type)):
        return Reach.DIVISOR
    if not op and table.definition(node) is None:
        return Reach.DIVISOR
    return max(reach.get(value.name, Reach.DIVISOR) for value in node.outputs)
